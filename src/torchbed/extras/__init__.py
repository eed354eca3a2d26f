"""The recipes and the optional tools. Each is a folder here, and deleting it removes the extra.

The core names no extra. It finds what a folder has by its place:

- `conf/` holds options, which are typed like those of the core.
- `cli.py` has the `main` of the command `torchbed-FOLDER`.
- `after_sweep.py` has a `run`, which gets the folder of each sweep that ends.
- `submit.py` has a `run`, which gets a grid and its jobs. It returns the outcome if it has handed
  them over, and None if the grid is to run them and wait.
- `strategy.py` has a `make_strategy`, for the `trainer.strategy` that `STRATEGY` in the folder's
  `__init__.py` names. `ONE_PROCESS` there says that it needs no process for each device.
- `checkpoint_format.py` reads checkpoints that are an index to other files, and looks after those.
- `plugin.py` joins the trainer, by having any of these functions:
  - `before_placing(task, settings, seed)`: the task is set up, and about to move to its device.
  - `after_loading(task, names)`: `names` are the weights that a checkpoint or a file supplies.
  - `before_fit(fit)`: the `Fit` has built its parts. It may add callbacks, or replace parts.
  - `wrap_cursor(cursor)`, `wrap_scheduler(scheduler)` and `wrap_weights(weights, task, path,
    prefix)` return their first argument, or what takes its place.
"""

import re
import sys
import tomllib
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torchbed.utils.errors import UsageError, suggest

FOLDER = Path(__file__).resolve().parent


def present() -> list[str]:
    """Git leaves a deleted folder's `__pycache__` behind, so a bare folder doesn't count."""
    return sorted(path.parent.name for path in FOLDER.glob("*/__init__.py"))


def conf_folders() -> list[Path]:
    return [folder for name in present() if (folder := FOLDER / name / "conf").is_dir()]


def targets() -> set[str]:
    """The classes and functions that the extras' own options name."""
    texts = [path.read_bytes() for each in conf_folders() for path in each.rglob("*.yaml")]
    pattern = re.compile(rb"_target_:\W+([\w.]+)")
    return {name.decode() for text in texts for name in pattern.findall(text)}


def modules(name: str) -> list[ModuleType]:
    """The module of this name, of each extra that has one."""
    return [import_module(f"{__name__}.{each}.{name}") for each in _having(name)]


def after_sweep(folder: Path) -> None:
    for module in modules("after_sweep"):
        module.run(folder)


def submit(sweep: Any, jobs: Any) -> Any:
    return next(filter(None, (module.run(sweep, jobs) for module in modules("submit"))), None)


def notify(name: str, *args: Any) -> None:
    """Calls each plugin's function of this name."""
    for function in _plugin_functions(name):
        function(*args)


def wrap(name: str, part: Any, *args: Any) -> Any:
    """Passes the part through each plugin's function of this name."""
    for function in _plugin_functions(name):
        part = function(part, *args)
    return part


def make_strategy(name: str, *args: Any) -> Any:
    """None for the core's own strategies, and where the extra has nothing to do."""
    extra = with_strategy(name)
    return extra and import_module(f"{extra.__name__}.strategy").make_strategy(*args)


def with_strategy(name: str) -> ModuleType | None:
    """The extra that has this `trainer.strategy`, or None for the core's own."""
    if name == "ddp":
        return None
    packages = [import_module(f"{__name__}.{each}") for each in _having("strategy")]
    by_name = {package.STRATEGY: package for package in packages}
    if name not in by_name:
        refuse_deleted(f"trainer={name}")
        raise UsageError(f"trainer.strategy={name} is unknown. {suggest(name, ['ddp', *by_name])}")
    return by_name[name]


def command() -> None:
    """The entry point of every extra's command."""
    program = Path(sys.argv[0]).stem
    name = program.removeprefix("torchbed-")
    if name not in present():
        sys.exit(f"Error: {_deleted(program, name)}")
    import_module(f"{__name__}.{name}.cli").main()


def refuse_deleted(asked: str) -> None:
    """Raises if an option like "model=NAME", a key or a dotted name belongs to a deleted extra."""
    for name, entry in _index_of_deleted().items():
        is_listed = asked in (*entry.get("options", ()), *entry.get("keys", ()))
        if is_listed or f"{asked}.".startswith(f"{__name__}.{name}."):
            raise _deleted(asked, name)


def refuse_deleted_format(version: int, asked: str) -> None:
    """Raises if only a deleted extra reads checkpoints of this version."""
    for name, entry in _index_of_deleted().items():
        if version in entry.get("formats", ()):
            raise _deleted(asked, name)


def _index_of_deleted() -> dict[str, Any]:
    return {name: _index()[name] for name in _index().keys() - set(present())}


@cache
def _index() -> dict[str, Any]:
    return tomllib.loads((FOLDER / "index.toml").read_text(encoding="utf-8"))


@cache
def _plugin_functions(name: str) -> list[Any]:
    return [getattr(plugin, name) for plugin in modules("plugin") if hasattr(plugin, name)]


def _having(module: str) -> list[str]:
    """Leaves out an extra that needs a deleted one, whose import would stop every command."""
    names = sorted(path.parent.name for path in FOLDER.glob(f"*/{module}.py"))
    return [name for name in names if _has_its_needs(name)]


@cache
def _has_its_needs(name: str) -> bool:
    needs = _index().get(name, {}).get("needs", ())
    return all(each in present() and _has_its_needs(each) for each in needs)


def _deleted(asked: str, name: str) -> UsageError:
    return UsageError(
        f"{asked} belongs to extras/{name}, which has been deleted. To get it back: "
        f"make update UPSTREAM=URL_OR_PATH RESTORE={name}"
    )
