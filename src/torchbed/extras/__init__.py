"""The recipes and the optional tools. Each is a folder here, and deleting it removes the extra.

The core names no extra. It finds what a folder has by its place:

- `conf/` holds options, which are typed like those of the core.
- `cli.py` has the `main` of the command `torchbed-FOLDER`.
- `after_sweep.py` has a `run`, which gets the folder of each sweep that ends.
"""

import re
import sys
import tomllib
from importlib import import_module
from pathlib import Path

from torchbed.utils.errors import UsageError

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


def after_sweep(folder: Path) -> None:
    for name in present():
        if (FOLDER / name / "after_sweep.py").exists():
            import_module(f"{__name__}.{name}.after_sweep").run(folder)


def command() -> None:
    """The entry point of every extra's command."""
    program = Path(sys.argv[0]).stem
    name = program.removeprefix("torchbed-")
    if name not in present():
        sys.exit(f"Error: {_deleted(program, name)}")
    import_module(f"{__name__}.{name}.cli").main()


def refuse_deleted(asked: str) -> None:
    """Raises if an option like "model=NAME", or a dotted name, belongs to a deleted extra."""
    index = tomllib.loads((FOLDER / "index.toml").read_text(encoding="utf-8"))
    for name in index.keys() - set(present()):
        if asked in index[name].get("options", ()) or f"{asked}.".startswith(f"{__name__}.{name}."):
            raise _deleted(asked, name)


def _deleted(asked: str, name: str) -> UsageError:
    return UsageError(
        f"{asked} belongs to extras/{name}, which has been deleted. To get it back: "
        f"make update UPSTREAM=URL_OR_PATH RESTORE={name}"
    )
