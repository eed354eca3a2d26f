"""The installed packages, as a requirements file."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_PROJECT = __name__.partition(".")[0]


def requirements() -> str:
    """What pip can't fetch stands as a comment: by its name alone it might be a stranger's."""
    lines: dict[str, str] = {}
    # The folders' names say it all. importlib.metadata would parse each README, for half a second.
    for folder in filter(os.path.isdir, sys.path):
        for path in sorted(Path(folder).glob("*-*.*-info")):
            name, version, *_ = path.stem.split("-")
            name = re.sub(r"[_.]+", "-", name).lower()
            lines.setdefault(name, _line(name, version, _origin(path)))  # the one that is imported
    return "".join(f"{line}\n" for _, line in sorted(lines.items()))


def versions(text: str) -> dict[str, str]:
    """Each package's version or address, from a text that `requirements` wrote."""
    found = re.findall(r"^(?:# )?([\w-]+)(?:==| @ )(\S+)(?:  # build (\S+),)?", text, re.MULTILINE)
    return {name: f"{version}+{build}" if build else version for name, version, build in found}


def _line(name: str, version: str, origin: dict[str, Any]) -> str:
    url = re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?.*", "", origin.get("url", ""))  # without credentials
    if name == _PROJECT.replace("_", "-"):
        return f"# {name}=={version} is this project"
    if url.startswith("file:"):
        return f"# {name}=={version} was installed from {url}"
    if url:
        if vcs := origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{name} @ {url}{folder}"
    public, _, build = version.partition("+")
    return f"{name}=={public}" + (f"  # build {build}, from an index of its own" if build else "")


def _origin(path: Path) -> dict[str, Any]:
    """Empty for a package from an index, and for conda's, which name their build's folder."""
    with suppress(OSError, ValueError):
        origin = json.loads((path / "direct_url.json").read_bytes())
        if not (path / "INSTALLER").read_bytes().startswith(b"conda"):
            return origin
    return {}
