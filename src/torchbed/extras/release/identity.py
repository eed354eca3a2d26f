"""Finds what would still tell who made a release."""

import getpass
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchbed.utils.errors import UsageError
from torchbed.utils.nested import join_key, lookup
from torchbed.utils.sources import git
from torchbed.utils.text import printable

# These names identify nobody.
_COMMON = {
    "root",
    "user",
    "admin",
    "ubuntu",
    "runner",
    "test",
    "localhost",
    "main",
    "data",
    "torchbed",
}
_LONG_TEXT = 2000  # characters. A tokenizer's file has every first name among its words.


def known_names(starts: list[dict[str, Any]]) -> dict[str, str]:
    """Returns this machine's names and those of the run's starts, each with what it is."""
    places = [
        str(Path.home()),
        *(str(x.get(key)) for x in starts for key in ("directory", "project")),
    ]
    users = [
        name for each in places for name in re.findall(r"[/\\](?:home|Users)[/\\]([^/\\]+)", each)
    ]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        users.append(getpass.getuser())
    hosts = [platform.node(), *(str(lookup(x, "hardware.host") or "") for x in starts)]
    remotes = re.findall(r"(?m)\.url (.+)$", git("config", "--get-regexp", r"^remote\..*\.url$"))
    kinds = {
        "user name": users,
        "name in git": [git("config", "user.name"), git("config", "user.email")],
        "host name": [*hosts, *(host.partition(".")[0] for host in hosts)],
        "git remote": remotes,
        "git remote's owner": [
            x
            for url in remotes
            for x in re.findall(r"[:/]([\w.-]+)/[\w.-]+/?$", url)
            if not url.startswith(("/", "."))
        ],
    }
    named = {name.strip(): kind for kind, names in kinds.items() for name in names}
    return {name: kind for name, kind in named.items() if name[2:] and name.lower() not in _COMMON}


def refuse_names(parts: dict[str, Any], names: dict[str, str], allowed: Iterable[str]) -> None:
    """`parts` are the release's contents, by file. A name counts as a whole word, in any case."""
    names = {
        name: kind for name, kind in names.items() if name.lower() not in map(str.lower, allowed)
    }
    patterns = {
        x: re.compile(rf"(?<![^\W_]){re.escape(x)}(?![^\W_])", re.IGNORECASE) for x in names
    }
    for file, content in parts.items():
        for key, text in _texts(content):
            for name, pattern in patterns.items():
                if (len(text) < _LONG_TEXT or not name.isalpha()) and pattern.search(text):
                    raise _refusal(f"{file} would hold", name, names[name], key)


def _refusal(start: str, name: str, kind: str, key: str) -> UsageError:
    if kind == "secret":
        return UsageError(f"{start} a secret, at {printable(key)}. Train without it there.")
    return UsageError(
        f"{start} your {kind}, {name}, at {printable(key)}. If that is a file's name, copy the "
        f"file and type its new path. If the word may stay, add \"release_allow=['{name}']\""
    )


def _texts(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each text and each key, with its place."""
    if isinstance(tree, str):
        yield key, tree
    elif isinstance(tree, dict):
        for name, value in tree.items():
            yield from _texts(name, join_key(key, name))
            yield from _texts(value, join_key(key, name))
    elif isinstance(tree, list | tuple | set):
        for value in tree:
            yield from _texts(value, key)
