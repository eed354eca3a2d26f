"""Pieces of the commands that the output suggests."""

import shlex
import sys
from pathlib import Path


def short_path(folder: Path) -> str:
    return str(folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder)


def program(name: str) -> str:
    """How this user starts "train" or "eval": as a script, or as an installed command."""
    script = Path(sys.argv[0]).with_name(f"{name}.py")
    is_script = sys.argv[0].endswith(".py") and script.exists()
    return f"python {shlex.quote(short_path(script))}" if is_script else f"torchbed-{name}"
