"""Finds the YAML files for Hydra, and reads them as people save them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from torchbed import extras
from torchbed.app import hydra_compat
from torchbed.app.masking import move_url_passwords
from torchbed.utils import snapshot
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import load_yaml
from torchbed.utils.sources import CONF, OWN_CONF

OVERLAYS = ("experiment", "debug", "hparams_search", "local")  # These groups set any key.


@contextmanager
def config_loader(main: Path = CONF, config_dir: Path | None = None) -> Iterator[ConfigLoader]:
    """Of options with one name, the user's wins over the core's, and that over an extra's."""
    with hydra_compat.reading_folders_with(FileConfigSource):
        path = hydra_compat.create_config_search_path(str(main))
        for folder in dict.fromkeys([config_dir, OWN_CONF]):
            if folder and folder != CONF and folder.is_dir():
                path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))
        for folder in extras.conf_folders():
            path.prepend("extra", f"file://{folder}", SearchPathQuery(provider="schema"))
        yield hydra_compat.ConfigLoaderImpl(path)


class FileConfigSource(hydra_compat.FileConfigSource):
    """Keeps its parent's name, under which Hydra registers it again in a launcher's workers."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")
        if not path.is_file():
            return super().load_config(config_path)
        text, content = _read(path)
        try:
            header = self._get_header_dict(text)
        except ValueError:
            raise UsageError(f"{path}: the header must read # @package _global_") from None
        if config_path.partition("/")[0] in OVERLAYS:  # Hydra would ignore their values otherwise.
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, f"file://{self.path}", OmegaConf.create(content), header)


def read_yaml(path: Path) -> Any:
    return copy.deepcopy(_read(path)[1])


@cache  # A sweep reads each file once, so that its jobs agree.
def _read(path: Path) -> tuple[str, Any]:
    loader = hydra_compat.get_yaml_loader()
    loader.add_constructor("tag:yaml.org,2002:int", _construct_whole_number)
    loader.add_constructor("tag:yaml.org,2002:str", lambda _, node: move_url_passwords(node.value))
    try:
        content = load_yaml(path, loader)
    except yaml.reader.ReaderError:
        raise UsageError(f"{path} is not plain text in UTF-8. Save it as that.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        start = error.context_mark
        began = f" (in what began at line {start.line + 1})" if start else ""
        raise UsageError(f"{path}, line {line}: {error.problem}{began}") from None
    if not isinstance(content, dict | list | None):
        raise UsageError(f"{path}, line 1: expected `key: value` lines.")
    snapshot.composed[str(path)] = raw = path.read_bytes()
    text = yaml.reader.Reader(raw).buffer.strip("\ufeff\0")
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
