"""The installed packages, as a requirements file."""

import json
import re
from functools import cache
from importlib import metadata


@cache  # A sweep's jobs are forked from a process that has asked already.
def requirements() -> str:
    """What pip can't fetch stands as a comment: by its name alone it might be a stranger's."""
    lines: dict[str, str] = {}
    for package in metadata.distributions():
        facts = package.metadata
        if facts and facts["Name"]:  # A broken install leaves a folder without these.
            name = re.sub(r"[_.]+", "-", facts["Name"]).lower()
            # Of two with one name, Python imports the first.
            lines.setdefault(name, _line(name, facts["Version"], package))
    return "".join(f"{line}\n" for _, line in sorted(lines.items()))


def versions(text: str) -> dict[str, str]:
    """Returns each package's version or address, from a text that `requirements` wrote."""
    found = re.findall(r"^(?:# )?([\w-]+)(?:==| @ )(\S+)(?:  # build (\S+),)?", text, re.MULTILINE)
    return {name: f"{version}+{build}" if build else version for name, version, build in found}


def _line(name: str, version: str, package: metadata.Distribution) -> str:
    # Conda's packages name the folder in which they were built.
    is_condas = (package.read_text("INSTALLER") or "").startswith("conda")
    origin = {} if is_condas else json.loads(package.read_text("direct_url.json") or "{}")
    url = re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?.*", "", origin.get("url", ""))  # without credentials
    if name == "torchbed":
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
