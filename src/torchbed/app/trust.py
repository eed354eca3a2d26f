"""A stored config names code to call, and may come from anyone."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from torchbed.app.config import Config
from torchbed.app.signatures import locate
from torchbed.app.yaml_source import CONF, read_yaml
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import nodes
from torchbed.utils.text import printable, show

# The default prefixes also hold helpers that write, download or unpickle files.
_LIBRARIES = ("torch.", "torchvision.", "torchmetrics.")
_FUNCTIONS = re.compile(r"torchvision\.models\.[a-z]|.*\.default_collate$")
_NEVER = re.compile(
    r"torchbed\.(app|utils)\.|torchbed\.engine\.\w+\.(?!Trainer$|Data$)|.*\._\w+$|"
    r"torch\.utils\.data\.(datapipes|graph)|torch\.nn\.parallel"
)


def check_trust(stored: Config, trusted: Sequence[str]) -> None:
    for key, node in nodes(stored):
        for name, value in node.items():
            if "${" in repr(value) and not isinstance(value, dict):
                where = printable(f"{key}.{name}".lstrip("."))
                raise UsageError(
                    f"The stored config has an interpolation in {where}, "
                    "which is never evaluated. Type a value for that key."
                )
    targets = [(key, node) for key, node in nodes(stored) if "_target_" in node]
    refused = [str(n["_target_"]) for key, n in targets if not _is_trusted(key, n, trusted)]
    if refused := list(dict.fromkeys(refused)):
        raise UsageError(
            f"The stored config calls {printable(', '.join(refused))}, which trusted_targets "
            "doesn't cover. If you trust this run, add:\n"
            f"  {printable(_override([*trusted, *refused]))}"
        )


def wider_trust(config: Config, trusted: Sequence[str]) -> str:
    """The override with which the user's own config loads again, if it needs one."""
    names = [node["_target_"] for _, node in nodes(config) if "_target_" in node]
    own = [name for name in dict.fromkeys(names) if not _is_below(name, trusted)]
    default = read_yaml(CONF / "train.yaml")[1]["trusted_targets"]
    return _override([*trusted, *own]) if own or list(trusted) != default else ""


def _override(trusted: Sequence[str]) -> str:
    return shlex.quote(f"trusted_targets={show(trusted)}")


def _is_trusted(key: str, node: Config, trusted: Sequence[str]) -> bool:
    name = node["_target_"]
    if not isinstance(name, str) or not _is_below(name, trusted):
        return False  # before anything is imported
    target = locate(f"{key}._target_", name)
    real = _name_of(target)
    if name in trusted or real in trusted:
        return True
    if not _is_below(real, trusted) or _NEVER.match(real):
        return False
    if real.startswith("torchvision.datasets.") and "_args_" in node:
        return False  # `download` could hide among them
    return (
        isinstance(target, type) or bool(_FUNCTIONS.match(real)) or not real.startswith(_LIBRARIES)
    )


def _name_of(target: Any) -> str:
    """Where it is defined: `torch.nn.functional.torch.load` is `torch.serialization.load`."""
    return f"{getattr(target, '__module__', None)}.{getattr(target, '__qualname__', None)}"


def _is_below(name: str, prefixes: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{prefix.rstrip('.')}.") for prefix in prefixes)
