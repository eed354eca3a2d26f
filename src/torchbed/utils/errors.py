"""The ways a run ends early that need a message and no traceback."""

import difflib
import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

from torchbed.utils.text import list_some, printable_lines


class UsageError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())  # It may quote a stranger's config.


class SystemFault(UsageError):
    """The machine or the network was at fault, so the same command may work later."""


class FolderGone(SystemFault):
    """The run's folder was deleted or moved while the run was writing to it."""


class Diverged(Exception):
    """The loss or the weights are no longer finite."""


class Interrupted(Exception):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum


class Pruned(Interrupted):
    """A sweeper's callback stopped the run, after its state was saved."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(0)
        self.entries = entries  # for `result.json`


def nearest(wrong: object, options: Iterable[object]) -> str | None:
    by_case = {str(option).lower(): str(option) for option in options}
    found = difflib.get_close_matches(str(wrong).lower(), by_case, n=1, cutoff=0.55)
    return by_case[found[0]] if found else None


def suggest(wrong: object, options: Iterable[object]) -> str:
    """A sentence that names the nearest option, or the options where none is near."""
    names = [str(option) for option in options]
    if near := nearest(wrong, names):
        return f"Did you mean {near}?"
    shown = list_some(names, 20)
    return f"Choose from: {shown}." if names else ""


def suggest_key(wrong: str, keys: Iterable[str]) -> str:
    """Like `suggest` for dotted keys. It names a key only if `wrong` is a typo for it.

    A key that merely looks alike, as `num_workers` does like `num_nodes`, means something else.
    """
    parent, _, leaf = wrong.rpartition(".")
    known = [key for key in keys if key.startswith("hydra") == wrong.startswith("hydra")]
    typos = [key for key in known if is_typo(leaf, key.rpartition(".")[2])]
    # A key may be in another group, but `a.b.patience` is not the `patience` of another object.
    inner = parent.split(".")[1:]
    typos = [key for key in typos if all(any(is_typo(x, y) for y in key.split(".")) for x in inner)]
    if typos:
        return f"Did you mean {difflib.get_close_matches(wrong, typos, n=1, cutoff=0)[0]}?"
    prefix = f"{parent}." if parent else ""
    siblings = [key[len(prefix) :].partition(".")[0] for key in known if key.startswith(prefix)]
    shown = [name for name in dict.fromkeys(siblings) if not name.startswith("_")]
    return f"{parent or 'The config'} has: {', '.join(shown[:40])}." if shown else ""


def is_typo(wrong: str, right: str) -> bool:
    """Whether the two differ by a letter or two, or not at all."""
    alike = difflib.SequenceMatcher(None, wrong.lower(), right.lower()).ratio()
    return alike >= 0.75 and (1 - alike) * (len(wrong) + len(right)) < 3.5


def missing_packages(group: str) -> UsageError:
    """`group` is one of the optional dependencies in `pyproject.toml`."""
    return UsageError(f"This needs further packages. In the checkout: pip install -e '.[{group}]'")


@cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


@cache
def say_once(message: str) -> None:
    """For a guess that is safe, and decides a number."""
    logging.getLogger(__name__).info("%s", message)


def reset_say_once() -> None:
    """Each fit or evaluation says its own, also when it shares a process with earlier ones."""
    warn_once.cache_clear()
    say_once.cache_clear()
