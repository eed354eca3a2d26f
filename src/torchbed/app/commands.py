"""The commands that the output suggests."""

import shlex
import sys
from pathlib import Path
from typing import Any

from torchbed.app.masking import as_interpolations, is_masked
from torchbed.app.overrides import quote
from torchbed.utils.text import show


def short_path(folder: Path) -> str:
    return str(folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder)


def program(name: str) -> str:
    """Returns how this user starts "train" or "eval": as a script, or as an installed command."""
    script = Path(sys.argv[0]).with_name(f"{name}.py")
    is_script = sys.argv[0].endswith(".py") and script.exists()
    return f"python {shlex.quote(short_path(script))}" if is_script else f"torchbed-{name}"


def retyping(key: str, value: Any) -> str:
    """Returns the override that gives a masked value its secrets again, quoted for a shell."""
    return shlex.quote(as_override(key, value))


def as_override(key: str, value: Any) -> str:
    return f"{key}={as_interpolations(as_typed(value))}"


def as_typed(value: Any) -> str:
    """Returns the value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{name}:{as_typed(x)}' for name, x in value.items())}}}"
    return quote(value) if isinstance(value, str) and not is_masked(value) else show(value)
