"""A stored config names code to call, and may come from anyone."""

import inspect
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbed import extras
from torchbed.app.config.signatures import LIBRARIES, defined_as, locate, parameters_of
from torchbed.app.config.values import Config
from torchbed.app.config.yaml_source import read_yaml
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import is_below, join_key, nodes
from torchbed.utils.sources import CHECKOUT, CONF, OWN_CONF, find_config
from torchbed.utils.text import printable, show

# The default prefixes also hold helpers that write, download or unpickle files.
_CORE = ("torchbed.app", "torchbed.utils", "torchbed.engine", "torchbed.migrate")
_SAFE_IN_CORE = ("torchbed.engine.trainer.Trainer", "torchbed.engine.data.Data")
_UNSAFE_IN_LIBRARIES = ("torch.utils.data.datapipes", "torch.utils.data.graph", "torch.nn.parallel")
_LOCAL = "local/default.yaml"


def check_trust(stored: Config, trusted: Sequence[str]) -> None:
    """Refuses interpolations, remote code and untrusted targets in the given part of a config."""
    for key, node in nodes(stored):
        for name, value in node.items():
            if "${" in repr(value) and not isinstance(value, dict):
                raise UsageError(
                    f"The stored config has an interpolation in {printable(join_key(key, name))}, "
                    "which is never evaluated. Type a value for that key."
                )
    for key in _remote_code_keys(stored):
        raise UsageError(
            f"The stored config sets {printable(key)}, which runs code from a download. If you "
            f"trust that code, type it yourself: {printable(shlex.quote(f'{key}=true'))}"
        )
    targets = [(key, node) for key, node in nodes(stored) if "_target_" in node]
    refused = [str(n["_target_"]) for key, n in targets if not _is_trusted(key, n, trusted)]
    if refused := list(dict.fromkeys(refused)):
        is_covered = any(is_below(name, trusted) for name in refused)
        reason = "admits only by the whole name" if is_covered else "doesn't cover"
        listed = [*trusted, *refused]
        once = f"add those names to trusted_targets in {_trust_file()}"
        if not CHECKOUT and _trust_file().parent == CONF:  # It lies in the installed package.
            once = f"write `trusted_targets: {show(listed)}` into {OWN_CONF / _LOCAL}"
        raise UsageError(
            f"The stored config calls {printable(', '.join(refused))}, which trusted_targets "
            f"{reason}. To trust your own code or library once and for all, {printable(once)}. "
            f"To trust just this run, add:\n  {printable(_override(listed))}"
        )


def trust_override(config: Config) -> str:
    """The override with which the user's own config loads again, if it needs one."""
    trusted = config["trusted_targets"]
    names = [str(node["_target_"]) for _, node in nodes(config) if "_target_" in node]
    own = [name for name in dict.fromkeys(names) if _needs_listing(name, trusted)]
    default = read_yaml(_trust_file())[1].get("trusted_targets")
    return _override([*trusted, *own]) if own or list(trusted) != default else ""


def _trust_file() -> Path:
    """The file that sets `trusted_targets` for every command of this project."""
    local = find_config(_LOCAL)
    is_there = local.exists() and "trusted_targets" in read_yaml(local)[1]
    return local if is_there else find_config("train.yaml")


def remote_code_overrides(config: Config) -> list[str]:
    """These too are needed to load the user's own config again."""
    return [shlex.quote(f"{key}=true") for key in _remote_code_keys(config)]


def _remote_code_keys(config: Config) -> list[str]:
    """Model hubs' libraries share this name for it."""
    name = "trust_remote_code"
    return [join_key(key, name) for key, node in nodes(config) if node.get(name)]


def _needs_listing(name: str, trusted: Sequence[str]) -> bool:
    # A library's function may need listing though its package is trusted. All else goes by name,
    # since the full check imports the target, and the process that starts the ranks must not.
    if is_below(name, LIBRARIES) and name.rpartition(".")[2].islower():
        return not _is_trusted("", {"_target_": name}, trusted)
    return not is_below(name, trusted) or (_is_helper_of_extra(name) and name not in trusted)


def _override(trusted: Sequence[str]) -> str:
    return shlex.quote(f"trusted_targets={show(trusted)}")


def _is_trusted(key: str, node: Config, trusted: Sequence[str]) -> bool:
    written = node["_target_"]
    if not isinstance(written, str) or not is_below(written, trusted):
        return False  # before anything is imported
    if _is_helper_of_extra(written) and written not in trusted:
        extras.refuse_deleted(written)
        return False
    target = locate(f"{key}._target_", written)
    name = defined_as(target)
    if written in trusted or name in trusted:
        return True
    is_private = name.rpartition(".")[2].startswith("_")
    # With an object as its first argument, a method would run: a logger's `start`, say.
    is_method = inspect.isfunction(target) and next(iter(parameters_of(target)[0]), "") == "self"
    if not is_below(name, trusted) or is_private or is_method:
        return False
    if is_below(name, _CORE):
        return name in _SAFE_IN_CORE
    if is_below(name, [extras.__name__]) and not is_below(written, [extras.__name__]):
        return False  # It was reached through another module's imports.
    return not is_below(name, LIBRARIES) or _is_safe_in_library(name, target)


def _is_helper_of_extra(name: str) -> bool:
    """Extras hold file helpers too, so only what their own options name is trusted."""
    return is_below(name, [extras.__name__]) and name not in extras.targets()


def _is_safe_in_library(name: str, target: Any) -> bool:
    if name.startswith(_UNSAFE_IN_LIBRARIES):
        return False
    builds_model = name.startswith("torchvision.models.") and "models._" not in name
    return isinstance(target, type) or builds_model or name.endswith(".default_collate")
