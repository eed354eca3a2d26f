"""A start's config, made fit to run again in another folder."""

import copy
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from torchbed import migrate
from torchbed.app import overrides
from torchbed.app.compose import absolute
from torchbed.app.masking import MASK, as_interpolations
from torchbed.app.paths import rebase
from torchbed.extras.reproduce.history import Start
from torchbed.utils.errors import UsageError, suggest_key
from torchbed.utils.nested import Config, assign, flatten, lookup, map_values
from torchbed.utils.roles import Role

NEVER = 10**9  # seconds


def parse_overrides(typed: Sequence[str], starts: list[Start]) -> dict[str, Any]:
    known = {key for start in starts for key in flatten(start.config)}
    values = {}
    for text in typed:
        override = overrides.parse(text)
        if override.is_sweep_override() or override.is_delete():
            raise UsageError(f"{text} is no override. Write it as KEY=VALUE.")
        key, value = override.key_or_group, override.value()
        if key not in known:
            raise UsageError(f"The run has no {key}. {suggest_key(key, known)}")
        value = getattr(value, "text", value)  # of a quoted string
        is_path = isinstance(value, str) and (os.path.exists(value) or key.startswith("paths."))
        values[key] = absolute(value) if is_path else value
    return values


def config_for(start: Start, output: Path, typed: dict[str, Any], current_code: bool) -> Config:
    """It trains as the start did, and writes neither into the run nor to its trackers."""
    config = copy.deepcopy(start.config)
    config.pop("changes", None)
    config["ckpt_path"] = None  # it continues whatever `output` holds
    loggers = config.get("logger") or {}
    config["logger"] = {name: node for name, node in loggers.items() if _is_csv(node)}
    _take_hardware(config["trainer"], start.record)
    if config["trainer"].get("max_time"):  # `Control` ends the time at the run's last step
        config["trainer"]["max_time"] = NEVER

    stored_dir = config["paths"].get("data_dir")
    data_dir = stored_dir if os.path.isdir(str(stored_dir)) else absolute("data")
    new_dir = typed.get("paths.data_dir", data_dir)
    config = _map_texts(config, lambda text: rebase(text, stored_dir, new_dir))
    config = _moved_out_of_the_run(config, start, output)
    config["paths"]["log_dir"] = str(output)
    for key, roles in start.run.read("keys.yaml").get("roles", {}).items():
        if Role.OUTPUT_PATH in roles and isinstance(path := lookup(config, key), str):
            assign(config, key, str(output / Path(path).name))
    for key, value in typed.items():
        if key in flatten(start.config):
            assign(config, key, value)
    return migrate.config(config) if current_code else config


def as_primary_config(config: Config, chdir: bool) -> str:
    """A file from which Hydra composes exactly these values."""
    if unset := [name for name in MASK.findall(str(config)) if not os.environ.get(name)]:
        raise UsageError(f"The run had a secret from the environment. Set {unset[0]} again.")
    written = _map_texts(config, lambda text: as_interpolations(_escaped(text)))
    # A key of the user's own counts as a typo unless an interpolation reads it. `choices` can
    # hold those, since it is filled in anew.
    keys = [*config, *(f"paths.{name}" for name in config["paths"])]
    written["choices"] = [
        f"${{{k}}}" for k in keys if k != "choices" and re.fullmatch(r"[\w.-]+", k)
    ]
    hydra = {"defaults": [{"hydra": "default"}, "_self_"], "hydra": {"job": {"chdir": chdir}}}
    # With all texts in quotes: OmegaConf would read 1e3 as a number.
    return yaml.safe_dump({**hydra, **written}, sort_keys=False, default_style='"')


def _moved_out_of_the_run(config: Config, start: Start, output: Path) -> Config:
    """Paths into the run's folder, where it is or where it was, lead into `output` instead."""
    run, runtime = start.run, start.hydra.get("runtime") or {}
    folders = [runtime.get("output_dir"), str(run.folder.resolve())]

    def moved(path: str) -> str:
        whole = absolute(path, str(runtime.get("cwd", "")))
        rebased = (rebase(whole, folder, str(output)) for folder in folders)
        return next((each for each in rebased if each != whole), path)

    # A bare word may equal the folder's name by chance, unless Hydra has filled it in.
    for key, written in flatten(run.read(".hydra/config.yaml")).items():
        if "${hydra:run.dir}" in str(written) and isinstance(path := lookup(config, key), str):
            assign(config, key, moved(path))
    return _map_texts(config, lambda text: moved(text) if os.sep in text else text)


def _is_csv(node: Any) -> bool:
    return str(lookup(node, "_target_")).endswith(".CSVLogger")


def _take_hardware(trainer: Config, record: dict[str, Any]) -> None:
    """Whoever started the ranks then, and whatever "auto" found."""
    device = lookup(record, "hardware.device")
    trainer["accelerator"] = device if device in ("cpu", "mps") else "gpu"
    devices, processes = trainer.get("devices"), record["processes"]
    is_named = isinstance(devices, list) and len(devices) == processes and device != "cpu"
    if not (is_named or (trainer.get("strategy") == "dp" and device != "cpu")):
        trainer["devices"] = processes


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)


def _map_texts(tree: Any, function: Callable[[str], str]) -> Any:
    return map_values(lambda leaf: function(leaf) if isinstance(leaf, str) else leaf, tree)
