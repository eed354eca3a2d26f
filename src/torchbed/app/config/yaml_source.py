"""Finds the YAML files for Hydra, and reads them as people save them."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from torchbed import extras
from torchbed.app import hydra_compat
from torchbed.utils import imports
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import read_bounded_yaml
from torchbed.utils.sources import CONF, OWN_CONF

OVERLAYS = ("experiment", "debug", "hparams_search", "local")


def install() -> None:
    version.setbase("1.3")
    hydra_compat.replace_file_source(FileConfigSource)


def search_path(main: Path = CONF, config_dir: Path | None = None) -> ConfigSearchPath:
    """Of options with one name, the user's wins over the core's, and that over an extra's."""
    path = hydra_compat.create_config_search_path(str(main))
    for folder in dict.fromkeys([config_dir, OWN_CONF]):
        if folder and folder != CONF and folder.is_dir():
            path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))
    for folder in extras.conf_folders():
        path.prepend("extra", f"file://{folder}", SearchPathQuery(provider="schema"))
    return path


def options_of(group: str) -> dict[str, Path]:
    """The group's files by their names, as a command without `--config-dir` finds them."""
    folders = [*extras.conf_folders(), CONF, OWN_CONF]
    return {path.stem: path for folder in folders for path in folder.glob(f"{group}/*.yaml")}


def read_as_composed(name: str, hydra: DictConfig) -> Any:
    """The content of the file of this name that the job's config was composed from."""
    paths = [Path(source.path, name) for source in hydra.runtime.config_sources]
    return read_yaml(next(filter(Path.is_file, paths), CONF / name))[1]


@contextmanager
def private_loader() -> Iterator[ConfigLoader]:
    """Composes from `conf/`, and leaves alone a Hydra that the caller may be running."""
    with hydra_compat.settings_restored():
        install()
        yield hydra_compat.ConfigLoaderImpl(search_path())


class FileConfigSource(hydra_compat.FileConfigSource):
    """Keeps its parent's name, under which Hydra registers it again in a launcher's workers."""

    def load_config(self, config_path: str) -> ConfigResult:
        name = hydra_compat.file_name_of(config_path)
        path = Path(self.path, name)
        if not path.is_file():
            return super().load_config(config_path)
        text, content = read_yaml(path)
        try:
            header = hydra_compat.read_header(text)
        except ValueError:
            raise UsageError(f"{path}: the header must read # @package _global_") from None
        if name.partition("/")[0] in OVERLAYS:  # without it, Hydra would ignore their values
            header["package"] = header["package"] or "_global_"
        config = OmegaConf.create(content)
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


def read_yaml(path: Path) -> tuple[str, Any]:
    """The file's text and content. A sweep reads each file once, so its jobs agree."""
    text, content = _read_yaml(path)
    return text, copy.deepcopy(content)


@cache
def _read_yaml(path: Path) -> tuple[str, Any]:
    imports.remember(path)
    try:
        text, loader = read_bounded_yaml(path), hydra_compat.get_yaml_loader()
        loader.add_constructor("tag:yaml.org,2002:int", _construct_whole_number)
        content = yaml.load(text, loader)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8. Save it in that encoding.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or re.sub(r"\s+", " ", str(error))
        start = getattr(error, "context_mark", None)
        began = f" (in what began at line {start.line + 1})" if start else ""
        raise UsageError(
            f"{path}, line {mark.line + 1 if mark else '?'}: {problem}{began}"
        ) from None
    if not isinstance(content, dict | list | None):
        raise UsageError(f"{path}, line 1: expected `key: value` lines.")
    return text, {} if content is None else content


def _construct_whole_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    """YAML counts in sixties between colons. Only for HH:MM:SS is that surely what was meant."""
    number = loader.construct_yaml_int(node)
    if node.value.count(":") not in (0, 2):
        problem = (
            f"{node.value} is ambiguous, and YAML reads it as {number}. Write a plain number, or "
            'put it in quotes: a time as "HH:MM:SS" or "DD:HH:MM:SS".'
        )
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return number
