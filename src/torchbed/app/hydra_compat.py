"""Every use of Hydra's and OmegaConf's internals. Check this file first after an upgrade.

`tests/app/test_hydra_compat.py` says which one broke.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.config_source import ConfigSource
from omegaconf._utils import get_yaml_loader

__all__ = [
    "Callbacks",
    "ConfigLoaderImpl",
    "FileConfigSource",
    "Hydra",
    "create_config_search_path",
    "get_args_parser",
    "get_yaml_loader",
]


@contextmanager
def reading_folders_with(source: type[ConfigSource]) -> Iterator[None]:
    """Sets Hydra's global state for the block: its version base, and how it reads config files."""
    Plugins.instance()  # Its first call registers Hydra's own sources.
    sources = SourcesRegistry.instance().types
    earlier = version.getbase(), sources["file"]
    version.setbase("1.3")
    sources["file"] = source
    try:
        yield
    finally:
        version.VersionBase.instance().version_base, sources["file"] = earlier


def value_of(returned: JobReturn) -> Any:
    """Like `return_value`, but without the line that it prints before it raises."""
    if returned.status == JobStatus.FAILED:
        raise returned._return_value
    return returned.return_value


def failed_key(cause: BaseException) -> str:
    """Returns the key of the object whose constructor raised `cause` inside `instantiate`."""
    return cause.__traceback__.tb_frame.f_locals.get("full_key", "") if cause.__traceback__ else ""
