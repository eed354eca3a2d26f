"""Runs inside a copy of the project from which some extras have been deleted."""

import importlib
import sys
import tomllib
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from torchbed import extras
from torchbed.app import cli, yaml_source
from torchbed.app.compose import compose
from torchbed.app.targets import locate
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import nodes

INDEX = tomllib.loads((extras.FOLDER / "index.toml").read_text())


def is_working(name):
    return name in extras.present() and all(map(is_working, INDEX[name].get("needs", ())))


def use(option):
    """Composes the option, and imports all that it names."""
    with yaml_source.config_loader() as loader:
        config = compose(loader, "eval", [option], sweep=True)
    for key, node in nodes(OmegaConf.to_container(config)):
        if "_target_" in node:
            locate(key, node["_target_"])


def check(deleted):
    """Ends the process, with the exit status of a short training."""
    assert Path.cwd() in extras.FOLDER.parents and not set(deleted) & set(extras.present())
    for name, entry in INDEX.items():
        options = [each for each in entry.get("options", ()) if "by_model" not in each]
        for option in options if name in deleted else ():
            with pytest.raises(UsageError, match=f"{option} belongs to extras/{name}, .* deleted"):
                use(option)
        if is_working(name):
            for path in (extras.FOLDER / name).glob("[!_]*.py"):
                importlib.import_module(f"torchbed.extras.{name}.{path.stem}")
            # An experiment chooses among other extras' options.
            for option in [each for each in options if each.startswith("experiment=")]:
                use(option)
    sys.argv = ["train.py", "debug=fdr", "logger=csv"]
    cli.train()
