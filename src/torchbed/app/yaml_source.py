"""Reads the YAML files as people save them, for Hydra."""

import copy
import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from torchbed.utils.errors import UsageError
from torchbed.utils.sources import CHECKOUT, PACKAGE
from torchbed.utils.text import decode

CONF = (CHECKOUT or PACKAGE) / "conf"
OVERLAYS = ("experiment", "debug", "hparams_search", "local")


def install() -> None:
    Plugins.instance()
    SourcesRegistry.instance().types["file"] = FileConfigSource


class FileConfigSource(file_config_source.FileConfigSource):
    """Keeps its parent's name, under which Hydra registers it again in a launcher's workers."""

    def load_config(self, config_path: str) -> ConfigResult:
        name = self._normalize_file_name(config_path)
        path = Path(self.path, name)
        if not path.is_file():
            return super().load_config(config_path)
        text, content = read_yaml(path)
        try:
            header = self._get_header_dict(text)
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
    try:
        text = decode(path.read_bytes())
        content = yaml.load(text, get_yaml_loader())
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
