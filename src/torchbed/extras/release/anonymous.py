"""Takes the author's paths and secrets out of a config and a spec."""

import copy
import os
import re
from pathlib import Path, PurePath
from typing import Any

from torchbed.app.compose import absolute
from torchbed.app.masking import MASK, sounds_secret, stored_form
from torchbed.app.roles import Roles
from torchbed.app.yaml_source import OVERLAYS
from torchbed.utils.leaks import seems_secret
from torchbed.utils.nested import Config, flatten, is_below, join_key, lookup, nodes
from torchbed.utils.roles import Role

DATA_DIR = "data"
# These say who made the run, and where. None of them bears on its scores.
NEUTRAL: Config = {"name": "release", "tags": [], "logger": {}, "ckpt_path": None}

_PATH_IN_TEXT = re.compile(
    r"""(?:(?<=://)|(?<![\w.:/~)<-]))(?:~|[A-Z]:)?(?:[/\\]+[\w.@+-][^/\\\s'",;:=\[\]]*)+"""
)
# A URL with a login, with a query or with an absolute path, and an HTTP header's credentials.
_PRIVATE = re.compile(r"://[^/\s]*@|://\S*\?\S*=|^[\w+]+:///|^(Bearer|Basic) \S{8}")
_USUAL_TOPS = (
    "home",
    "Users",
    "scratch",
    "work",
    "projects",
    "data",
    "mnt",
    "gpfs",
    "lustre",
    "nfs",
)
LONG_TEXT = 2000  # characters. Such a text is a file's content, like a tokenizer's.


class Anonymizer:
    """A path in the data folder or in the project keeps its place there. Others move to `data/`."""

    def __init__(self, config: Config, projects: list[str], allowed: list[str]) -> None:
        """`allowed` may name keys whose values only look like secrets."""
        self.allowed = allowed
        roots = {str(lookup(config, "paths.data_dir")): DATA_DIR} | dict.fromkeys(projects, "")
        self.roots = {root: new for root, new in roots.items() if len(PurePath(root).parts) > 1}
        self.moved: dict[str, str] = {}  # each path that was found, with what stands in its place
        self.secrets: set[str] = set()  # those that the run has stored as plain text
        self.original = stored_form(config)
        self.config = self._clean_config(copy.deepcopy(self.original))

    def replaced(self) -> Config:
        """Returns the original values that the model and the data now lack, by their keys."""
        then, now = flatten(self.original), flatten(self.config)
        keys = [key for key in then if is_below(key, ["model", "data", "callbacks"])]
        return {key: then[key] for key in keys if then[key] != now.get(key)}

    def clean(self, tree: Any) -> Any:
        """Returns a copy in which no text, and no key, has an absolute path."""
        if isinstance(tree, dict):
            return type(tree)({self.clean(key): self.clean(value) for key, value in tree.items()})
        if type(tree) in (list, tuple, set):
            return type(tree)(map(self.clean, tree))
        if not isinstance(tree, str):
            return tree
        for old in sorted(self.moved, key=len, reverse=True):
            tree = re.sub(
                rf"(?<![\w.]){re.escape(old)}(?![\w.-])", self.moved[old].replace("\\", "/"), tree
            )
        if len(tree) > LONG_TEXT:
            return tree
        if self._is_path(tree):
            return self._move(tree)  # It may have spaces, which end a path inside a text.
        return _PATH_IN_TEXT.sub(lambda x: self._move(x[0]) if self._is_path(x[0]) else x[0], tree)

    def _clean_config(self, config: Config) -> Config:
        roles = Roles(self.original)
        config |= copy.deepcopy(NEUTRAL) | {"paths": {"data_dir": DATA_DIR, "log_dir": "logs"}}
        choices, left_out = config.get("choices", {}), ["logger", *OVERLAYS]
        config["choices"] = {key: x for key, x in choices.items() if not is_below(key, left_out)}
        for parent, node in nodes(config):
            for name, value in node.items():
                key = join_key(parent, name)
                if isinstance(value, dict) or is_below(key, ["paths", "choices"]):
                    continue
                is_list = isinstance(value, list)
                items = [self._masked(key, each) for each in (value if is_list else [value])]
                if (masked := items if is_list else items[0]) != value:
                    node[name] = masked
                elif value and roles.has(key, Role.OUTPUT_PATH, Role.LOCAL):
                    node[name] = roles.defaults(parent).get(name)
                elif roles.has(key, Role.INPUT_PATH, Role.PATH):  # These may be gone by now.
                    for path in value if isinstance(value, list) else [value]:
                        if isinstance(path, str) and os.path.isabs(path):
                            self._move(path)
        return self.clean(config)

    def _masked(self, key: str, value: Any) -> Any:
        """The text around a mask may name a user and a host, so all of it goes."""
        if not (value and isinstance(value, str)) or key in self.allowed:
            return value
        if not MASK.search(value):
            is_secret = _PRIVATE.search(value) or sounds_secret(key.rpartition(".")[2], value)
            if not (is_secret or seems_secret("", value.encode(errors="replace"))):
                return value
            self.secrets.add(value)
        return f"<secret:{re.sub(r'[^A-Z0-9]+', '_', key.upper())}>"

    def _is_path(self, text: str) -> bool:
        """A class may be called /m/01g317, so the first folder has to exist, or to be known."""
        if re.match(r"\.\.[/\\]\S", text) and os.path.exists(text):  # It leaves the project.
            return True
        parts = PurePath(path := os.path.expanduser(text)).parts
        if not os.path.isabs(path) or len(parts) < 3 or "\n" in text:
            return False
        is_known = any(PurePath(root).parts[:2] == parts[:2] for root in [*self.roots, *self.moved])
        return is_known or parts[1] in _USUAL_TOPS or os.path.isdir(Path(*parts[:2]))

    def _move(self, path: str) -> str:
        if path not in self.moved:
            whole = PurePath(absolute(path))
            root = next((root for root in self.roots if whole.is_relative_to(root)), None)
            new = PurePath(DATA_DIR, whole.name)
            if root:
                new = PurePath(self.roots[root], whole.relative_to(root))
            number = 1
            while not root and new.as_posix() in self.moved.values():  # Two files may share a name.
                new = PurePath(DATA_DIR, str(number := number + 1), whole.name)
            self.moved[path] = new.as_posix()
        return self.moved[path]
