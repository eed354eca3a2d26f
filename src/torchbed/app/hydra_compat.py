"""Every use of Hydra's and OmegaConf's internals. Check this file first after an upgrade.

`tests/app/test_hydra_compat.py` says which one broke.
"""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra.utils
from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.errors import InstantiationException
from hydra.plugins.config_source import ConfigSource
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf._utils import get_yaml_loader

__all__ = [
    "BasicSweeper",
    "ConfigLoaderImpl",
    "FileConfigSource",
    "Hydra",
    "create_config_search_path",
    "get_args_parser",
    "get_yaml_loader",
]


def replace_file_source(source: type[ConfigSource]) -> None:
    """Makes Hydra read config folders with `source`."""
    _sources()["file"] = source


@contextmanager
def settings_restored() -> Iterator[None]:
    """Undoes the block's changes to Hydra's version base and its source for folders."""
    base, source = version.getbase(), _sources()["file"]
    try:
        yield
    finally:
        version.VersionBase.instance().version_base = base
        replace_file_source(source)


def _sources() -> dict[str, type[ConfigSource]]:
    Plugins.instance()  # its first call registers Hydra's own sources
    return SourcesRegistry.instance().types


def run_once(app: Hydra, config_name: str, task: TaskFunction, overrides: list[str]) -> Any:
    """`Hydra.run`, which would print a line of its own for a job that raises."""
    config = app.compose_config(config_name, overrides, RunMode.RUN, with_log_configuration=True)
    assert config.hydra.mode != RunMode.MULTIRUN
    config.hydra.mode = RunMode.RUN
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=config_name)
    context = HydraContext(app.config_loader, callbacks)
    returned = run_job(task, config, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=config, config_name=config_name, job_return=returned)
    return value_of(returned)


def print_for(app: Hydra, config_name: str, args: Namespace) -> None:
    """What `@hydra.main` prints for `--help`, `--cfg` and their like."""
    if args.help or args.hydra_help:
        show_help = app.app_help if args.help else app.hydra_help
        show_help(config_name, get_args_parser(), args)
    elif args.cfg:
        app.show_cfg(config_name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.info:
        app.show_info(args.info, config_name, args.overrides)
    else:
        app.shell_completion(config_name, args.overrides)


def value_of(returned: JobReturn) -> Any:
    """`return_value`, without the line that it prints before it raises."""
    if returned.status == JobStatus.FAILED:
        raise returned._return_value
    return returned.return_value


def is_basic_launcher(launcher: object) -> bool:
    """Not by `isinstance`: Hydra's search for plugins executes their modules a second time."""
    return type(launcher).__module__ == BasicLauncher.__module__


def file_name_of(config_path: str) -> str:
    return ConfigSource._normalize_file_name(config_path)


def read_header(text: str) -> dict[str, Any]:
    """The directives in a config file's first comments, such as `package`."""
    return ConfigSource._get_header_dict(text)


def group_options(loader: ConfigLoader, group: str) -> list[str]:
    """Empty for a key that is no group. The loader's own method copies all sources each time."""
    return loader.repository.get_group_options(group)  # type: ignore[attr-defined]


def get_object(path: str) -> Any:
    """Hydra's `get_object`, without the error that it logs before it raises."""
    logger = logging.getLogger("hydra.utils")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return hydra.utils.get_object(path)
    finally:
        logger.disabled = was_disabled


def failed_key(error: InstantiationException) -> str | None:
    """The key of the object that could not be built. Hydra gives it only in the message."""
    keys = re.findall(r"full_key: (\S+)", str(error))
    return keys[-1] if keys else None
