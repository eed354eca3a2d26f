"""The one gate that a stored config passes. It names code to call, and may come from anyone.

`docs/sharing.md` has the promises that `admit` keeps.
"""

import inspect
import logging
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbed import extras
from torchbed.app.compose import GROUPS
from torchbed.app.graph import graph_nodes, graph_of
from torchbed.app.roles import UNDECLARED_PATH, Roles
from torchbed.app.targets import defined_as, locate, signature_of
from torchbed.app.yaml_source import read_yaml
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import check_value
from torchbed.utils.nested import Config, assign, is_below, join_key, lookup, nodes
from torchbed.utils.roles import Role
from torchbed.utils.sources import CHECKOUT, CONF, OWN_CONF, find_config
from torchbed.utils.text import show

log = logging.getLogger(__name__)

LIBRARIES = ("torch", "torchvision", "torchmetrics")
# The default prefixes also hold helpers that write, download or unpickle files.
_CORE = ("torchbed.app", "torchbed.utils", "torchbed.engine", "torchbed.migrate")
_SAFE_IN_CORE = ("torchbed.engine.trainer.Trainer", "torchbed.engine.data.Data")
_UNSAFE_IN_LIBRARIES = ("torch.utils.data.datapipes", "torch.utils.data.graph", "torch.nn.parallel")
# These data sets of torchvision make a folder below their root, even if they don't download.
_MAKE_FOLDER = {"Caltech101": "caltech101", "Caltech256": "caltech256", "INaturalist": ""}
# Each place takes one kind of object, which has one of these base classes.
_KINDS = {
    r"model": ["torchbed.engine.Task"],
    r"data": ["torchbed.engine.Data"],
    r"trainer": ["torchbed.engine.Trainer"],
    r"callbacks\.[^.]+": ["torchbed.engine.Callback"],
    r"logger\.[^.]+": ["torchbed.engine.Logger"],
    r"model\.net|model\.metrics\..+": ["torch.nn.Module"],
    r"model\.optimizer": ["torch.optim.Optimizer"],
    r"model\.scheduler": ["torch.optim.lr_scheduler.LRScheduler"],
    r"data\.(train|val|test)": ["torch.utils.data.Dataset", "torch.utils.data.DataLoader"],
}
_LOCAL = "local/default.yaml"


def admit(config: Config, own_keys: list[str], composed: Config) -> None:
    """Refuses what is unsafe in the config, and takes its output paths out.

    All of it counts as stored but `own_keys`. `composed` is the user's own config.
    """
    check_value("trusted_targets", trusted := config["trusted_targets"], list[str])
    stored = graph_of(config)
    for key in own_keys:
        if lookup(stored, key) is not None:
            assign(stored, key, None)
    check_calls(stored, trusted)
    for key, node in nodes(stored):
        if node.get("_target_") is not None:
            _check_kind(key, node["_target_"])
    roles = Roles(config)  # Only now may the targets be imported.
    for key, node in graph_nodes(config):
        arguments = _Arguments(key, node, own_keys)
        _drop_paths(arguments, roles, composed)
        _forbid_download(arguments, roles, composed["paths"]["data_dir"])


def check_calls(stored: Config, trusted: Sequence[str]) -> None:
    """Refuses interpolations, remote code and untrusted targets."""
    for parent, node in nodes(stored):
        for name, value in node.items():
            key = join_key(parent, name)
            if "${" in repr(value) and not isinstance(value, dict):
                raise UsageError(
                    f"The stored config has an interpolation in {key}, which is never evaluated. "
                    "Type a value for that key."
                )
            if name == "trust_remote_code" and value:
                raise UsageError(
                    f"The stored config sets {key}, which runs code from a download. If you trust "
                    f"that code, type it yourself: {shlex.quote(f'{key}=true')}"
                )
    if refused := [str(name) for name in _targets_in(stored) if not _is_trusted(name, trusted)]:
        is_covered = any(is_below(name, trusted) for name in refused)
        reason = "admits only by the whole name" if is_covered else "doesn't cover"
        listed = show([*trusted, *refused])
        once = f"add those names to trusted_targets in {_trust_file()}"
        if not CHECKOUT and _trust_file().parent == CONF:  # It lies in the installed package.
            once = f"write `trusted_targets: {listed}` into {OWN_CONF / _LOCAL}"
        raise UsageError(
            f"The stored config calls {', '.join(refused)}, which trusted_targets {reason}. To "
            f"trust your own code or library once and for all, {once}. To trust just this run, "
            f"add:\n  {shlex.quote(f'trusted_targets={listed}')}"
        )


def overrides_to_pass(config: Config) -> list[str]:
    """Returns what the user must type for their own config to pass the gate once it is stored."""
    trusted = config["trusted_targets"]
    listed = [*trusted, *(name for name in _targets_in(config) if _needs_listing(name, trusted))]
    is_default = listed == read_yaml(_trust_file()).get("trusted_targets")
    typed = [] if is_default else [f"trusted_targets={show(listed)}"]
    remote = [key for key, node in nodes(config) if node.get("trust_remote_code")]
    return [shlex.quote(x) for x in (*typed, *(f"{key}.trust_remote_code=true" for key in remote))]


def _targets_in(config: Config) -> list[Any]:
    found = [node["_target_"] for _, node in nodes(config) if node.get("_target_") is not None]
    return list({str(each): each for each in found}.values())


def _trust_file() -> Path:
    """Returns the file that sets `trusted_targets` for every command of this project."""
    local = find_config(_LOCAL)
    is_there = local.exists() and "trusted_targets" in read_yaml(local)
    return local if is_there else find_config("train.yaml")


def _needs_listing(name: str, trusted: Sequence[str]) -> bool:
    # The full check imports the target, which the process that starts the ranks should not. Only
    # a library's function can't be judged by its name.
    if is_below(name, LIBRARIES) and name.rpartition(".")[2].islower():
        return not _is_trusted(name, trusted)
    return not _is_trusted_by_name(name, trusted)


def _is_trusted_by_name(written: str, trusted: Sequence[str]) -> bool:
    """Extras hold file helpers too, so only what their own options name is trusted."""
    is_helper = is_below(written, [extras.__name__]) and written not in extras.targets()
    return written in trusted or (is_below(written, trusted) and not is_helper)


def _is_trusted(written: Any, trusted: Sequence[str]) -> bool:
    if not (isinstance(written, str) and _is_trusted_by_name(written, trusted)):
        extras.refuse_deleted(str(written))
        return False
    name = defined_as(target := locate("_target_", written))
    if written in trusted or name in trusted:
        return True
    # With an object as its first argument, a method would run: a logger's `start`, say.
    is_method = inspect.isfunction(target) and "self" in signature_of("", written).positional[:1]
    if not is_below(name, trusted) or name.rpartition(".")[2].startswith("_") or is_method:
        return False
    if is_below(name, _CORE):
        return name in _SAFE_IN_CORE
    if is_below(name, LIBRARIES):
        builds_model = name.startswith("torchvision.models.") and "models._" not in name
        is_safe = isinstance(target, type) or builds_model or name.endswith(".default_collate")
        return is_safe and not name.startswith(_UNSAFE_IN_LIBRARIES)
    # An extra's helper may be reached through another module's imports.
    return is_below(written, [extras.__name__]) or not is_below(name, [extras.__name__])


def _check_kind(key: str, written: str) -> None:
    """A constructor may act, such as by making a folder, before anyone looks at its object."""
    wanted = next((bases for place, bases in _KINDS.items() if re.fullmatch(place, key)), [])
    fits = is_below(key, GROUPS) and key not in ("callbacks", "logger")
    if fits and wanted:
        target = locate(key, written)
        is_librarys = is_below(defined_as(target), LIBRARIES)
        if isinstance(target, type):  # The user's own class may merely act as one of a kind.
            kinds = {
                x for bases in _KINDS.values() for x in bases if issubclass(target, locate(x, x))
            }
            fits = not kinds.isdisjoint(wanted) or not (kinds or is_librarys)
        else:  # torchvision's builders return modules. What the user's function returns is unknown.
            fits = not is_librarys or wanted == ["torch.nn.Module"]
    if not fits:
        kind = wanted[0].rpartition(".")[2] if wanted else "plain value"
        raise UsageError(
            f"The stored config puts {written} at {key}, but that is no {kind}. Type another for "
            "that key."
        )


class _Arguments:
    """A node's arguments by name, whether they are given by name or in `_args_`."""

    def __init__(self, key: str, node: Config, own_keys: list[str]) -> None:
        self.key, self.node, self.own_keys = key, node, own_keys
        args = node.get("_args_") if "_target_" in node else None
        self.by_position = (
            signature_of(key, node["_target_"]).positional[: len(args)] if args else []
        )
        self.values = node | dict(zip(self.by_position, args or (), strict=False))

    def is_typed(self, name: str) -> bool:
        written = "_args_" if name in self.by_position else name
        return is_below(join_key(self.key, written), self.own_keys)

    def replace(self, name: str, value: Any) -> None:
        if name in self.by_position:
            self.node["_args_"][self.by_position.index(name)] = value
        else:
            self.node[name] = value


def _drop_paths(arguments: _Arguments, roles: Roles, composed: Config) -> None:
    """Keeps a stored node from choosing where anything is written, or which files are copied."""
    defaults = roles.defaults(arguments.key)
    for name, value in arguments.values.items():
        key, own = join_key(arguments.key, name), defaults.get(name)
        found = set() if arguments.is_typed(name) else roles[key]
        is_path = not isinstance(value, float | int | None) and value != own
        if Role.LOCAL in found or (is_path and Role.OUTPUT_PATH in found):
            own = (Role.LOCAL in found and lookup(composed, key)) or own
            arguments.replace(name, own)
            if value and value != own:
                log.warning("%s is not taken from a stored config: type it again.", key)
        elif is_path and UNDECLARED_PATH in found:
            log.warning(
                "%s comes from the stored config. If that path is only read, declare it as "
                "Role.INPUT_PATH, and else as Role.OUTPUT_PATH: see docs/roles.md.",
                f"{key}={show(value)}",
            )


def _forbid_download(arguments: _Arguments, roles: Roles, own_data_dir: str) -> None:
    """Allows it only into the user's own data folder. `root` and `download` are torchvision's."""
    given, root = arguments.values, str(arguments.values.get("root"))
    is_own_folder = Path(os.path.normpath(root)).is_relative_to(own_data_dir)
    if is_own_folder or arguments.is_typed("root") or arguments.is_typed("download"):
        return
    if given.get("download", "root" in given and roles.defaults(arguments.key).get("download")):
        arguments.replace("download", False)
    if "root" in given and "_target_" in given:
        for base in getattr(locate(arguments.key, given["_target_"]), "__mro__", ()):
            if base.__name__ in _MAKE_FOLDER and is_below(base.__module__, ["torchvision"]):
                folder = os.path.join(root, _MAKE_FOLDER[base.__name__])
                if not os.path.isdir(folder):
                    key = join_key(arguments.key, "root")
                    raise UsageError(f"{folder} does not exist. Type its place: {key}=...")
