"""Takes the author's paths and secrets out of a config and a spec."""

import copy
import os
import re
from pathlib import Path, PurePath
from typing import Any

from torchbed.app.masking import MASK, sounds_secret, stored_form
from torchbed.app.roles import Roles
from torchbed.utils.leaks import seems_secret
from torchbed.utils.nested import Config, flatten, is_below, join_key, lookup, nodes
from torchbed.utils.roles import Role

DATA_DIR = "data"
# These say who made the run, and where. None of them bears on its scores.
NEUTRAL: Config = {"name": "release", "tags": [], "logger": {}, "ckpt_path": None}

_PATH_IN_TEXT = re.compile(
    r"""(?:(?<=://)|(?<![\w.:/~)<-]))(?:~|[A-Z]:)?(?:[/\\]+[\w.@+-][^/\\\s'",;:=\[\]]*)+"""
)
_LOGIN = re.compile(r"://[^/\s]*@")
_LONG_TEXT = 2000  # characters. Such a text is a file's content, like a tokenizer's.


class Anonymizer:
    """A path in the data folder or in the project keeps its place there. Others move to `data/`."""

    def __init__(self, config: Config, projects: list[str], allowed: list[str]) -> None:
        """`allowed` may name keys whose values only look like secrets."""
        self.allowed = allowed
        self.roots = {
            str(lookup(config, "paths.data_dir")): DATA_DIR,
            **dict.fromkeys(projects, ""),
        }
        self.roots = {
            root: new for root, new in self.roots.items() if len(PurePath(root).parts) > 1
        }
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
        """Returns a copy in which no text, and no key, has an absolute path or a known secret."""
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
        if len(tree) > _LONG_TEXT:
            return tree
        if self._is_path(tree):
            return self._move(tree)  # It may have spaces, which end a path inside a text.
        return _PATH_IN_TEXT.sub(lambda x: self._move(x[0]) if self._is_path(x[0]) else x[0], tree)

    def _clean_config(self, config: Config) -> Config:
        roles = Roles(self.original)
        config |= copy.deepcopy(NEUTRAL) | {"paths": {"data_dir": DATA_DIR, "log_dir": "logs"}}
        config["choices"] = {
            k: x
            for k, x in config.get("choices", {}).items()
            if not is_below(k, ["logger", "local"])
        }
        for parent, node in nodes(config):
            for name, value in node.items():
                key = join_key(parent, name)
                if isinstance(value, dict) or is_below(key, ["paths", "choices"]):
                    continue
                if key not in self.allowed and self._holds_secret(str(name), value):
                    # The text around a mask may name a user and a host, and so may the mask.
                    node[name] = f"<secret:{re.sub(r'[^A-Z0-9]+', '_', key.upper())}>"
                elif value and roles.has(key, Role.OUTPUT_PATH, Role.LOCAL):
                    node[name] = roles.defaults(parent).get(name)
                elif roles.has(key, Role.INPUT_PATH, Role.PATH):  # These may be gone by now.
                    for path in value if isinstance(value, list) else [value]:
                        if isinstance(path, str) and os.path.isabs(path):
                            self._move(path)
        return self.clean(config)

    def _holds_secret(self, name: str, value: Any) -> bool:
        texts = [
            each
            for each in (value if isinstance(value, list) else [value])
            if isinstance(each, str)
        ]
        for text in filter(None, texts):
            if MASK.search(text):
                return True
            if (
                _LOGIN.search(text)
                or sounds_secret(name, text)
                or seems_secret("", text.encode(errors="replace"))
            ):
                self.secrets.add(text)
                return True
        return False

    def _is_path(self, text: str) -> bool:
        """A class may be called /m/01g317, so the first folder has to exist, or be a known one."""
        parts = PurePath(path := os.path.expanduser(text)).parts
        if not os.path.isabs(path) or len(parts) < 3 or "\n" in text:
            return False
        is_known = any(PurePath(root).parts[:2] == parts[:2] for root in [*self.roots, *self.moved])
        return is_known or os.path.isdir(Path(*parts[:2]))

    def _move(self, path: str) -> str:
        if path not in self.moved:
            whole = PurePath(os.path.expanduser(path))
            root = next((root for root in self.roots if whole.is_relative_to(root)), None)
            new = (
                PurePath(self.roots[root], whole.relative_to(root))
                if root
                else PurePath(DATA_DIR, whole.name)
            )
            number = 1
            while not root and new.as_posix() in self.moved.values():  # Two files may share a name.
                new = PurePath(DATA_DIR, str(number := number + 1), whole.name)
            self.moved[path] = new.as_posix()
        return self.moved[path]
