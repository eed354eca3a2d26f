"""Finds what would still tell who made a release."""

import getpass
import platform
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchbed.app.commands import as_override
from torchbed.extras.release.anonymous import LONG_TEXT
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import join_key, lookup
from torchbed.utils.sources import git
from torchbed.utils.text import printable

SECRET = "secret"
# These names identify nobody.
_COMMON = ("root", "user", "admin", "ubuntu", "runner", "test", "localhost", "data", "torchbed")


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


def refuse_names(parts: dict[str, Any], names: dict[str, str], allowed: list[str]) -> None:
    """`parts` are the release's contents, by file. A name counts as a whole word, in any case."""
    texts = [(f"{key} in {file}", x) for file, part in parts.items() for key, x in _texts(part)]
    found = {}
    for name in [name for name in names if name.lower() not in map(str.lower, allowed)]:
        pattern = re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", re.IGNORECASE)
        # A tokenizer's file has every first name among its words.
        searched = ((place, x) for place, x in texts if len(x) < LONG_TEXT or not name.isalpha())
        if place := next((place for place, text in searched if pattern.search(text)), None):
            if names[name] == SECRET:
                raise UsageError(
                    f"The release would hold a secret at {place}. Train without it there."
                )
            found[name] = f"\n  your {names[name]}, {name}, at {printable(place)}"
    if found:
        typed = shlex.quote(as_override("release_allow", [*allowed, *found]))
        raise UsageError(
            f"The release would hold{''.join(found.values())}\nFor a word in a file's name, copy "
            f"the file and type its new path. If the words may stay, add {typed}"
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
