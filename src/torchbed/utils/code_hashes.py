"""Finds the source files behind some modules, and hashes what their code does.

It imports none of them, so it works on a snapshot too, and on an import inside a function.
"""

import ast
import hashlib
import os
import sys
import zlib
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path

from torchbed.utils import snapshot, sources
from torchbed.utils.nested import is_below

CORE = ("engine", "app", "utils")
# These make no model and no data.
NOT_FOLLOWED = [f"torchbed.{name}" for name in (*CORE, "callbacks", "loggers", "migrate")]
MOST_FILES = 300  # A library that is installed from a folder counts as the user's own.


def hash_code(names: Iterable[str], folders: Sequence[Path] | None = None) -> dict[str, str]:
    """A hash for each file that defines one of these modules or classes, and for its imports.

    Installed libraries are left out. Without `folders`, it reads the code that this process runs.
    """
    found: dict[str, str] = {}
    waiting = sorted(set(names))
    for name in waiting:
        if len(found) < MOST_FILES and (source := _find(name, folders)) and source[0] not in found:
            file, text = source
            found[file], imports = _parse(file, text)
            waiting += imports
    return dict(sorted(found.items()))


def module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@cache
def hash_core() -> str:
    """It changes with about every update of the template."""
    checksum = 0
    for path in sorted(path for name in CORE for path in sources.PACKAGE.glob(f"{name}/**/*.py")):
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return f"{checksum:08x}"


def _find(name: str, folders: Sequence[Path] | None) -> tuple[str, bytes] | None:
    """The file and the text of the module that is, or holds, what has this dotted name."""
    parts = name.split(".")
    is_dotted = all(map(str.isidentifier, parts))
    if not is_dotted or is_below(name, NOT_FOLLOWED) or parts[0] in sys.stdlib_module_names:
        return None
    searched = _own_folders(*sys.path) if folders is None else folders
    while parts and parts not in (["torchbed"], ["torchbed", "extras"]):
        files = [f"{'/'.join(parts)}/__init__.py", f"{'/'.join(parts)}.py"]
        if folders is None and (imported := snapshot.imported.get(".".join(parts))):
            return files[imported[0].name != "__init__.py"], imported[1]
        for folder in searched:
            for file in files:
                if os.path.isfile(path := f"{folder}/{file}"):
                    return file, Path(path).read_bytes()
        parts.pop()
    return None


@lru_cache(maxsize=1)
def _own_folders(*import_path: str) -> list[Path]:
    folders = map(os.path.abspath, import_path)
    return [Path(each) for each in dict.fromkeys(folders) if sources.is_own(each + os.sep)]


@lru_cache(maxsize=1024)
def _parse(file: str, text: bytes) -> tuple[str, list[str]]:
    """The hash, which no comment, docstring or layout changes, and the names that it imports."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return hashlib.sha256(text).hexdigest()[:12], []
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [each for each in body if not _is_docstring(each)]
    # `ast.dump` differs between versions of Python, which add fields that are mostly empty.
    outline: list[object] = []
    imports, package = [], file.split("/")[:-1]
    for node in ast.walk(tree):
        outline.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            values = value if isinstance(value, list) else [] if value is None else [value]
            outline += [field if isinstance(x, ast.AST) else (field, x) for x in values]
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            start += [node.module] if node.module else []
            imports += [".".join([*start, x.name]).removesuffix(".*") for x in node.names]
    return hashlib.sha256(ascii(outline).encode()).hexdigest()[:12], imports


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
