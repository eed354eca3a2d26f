"""The examples in the docs."""

import re
import shlex

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += sorted(ROOT.glob("src/torchbed/extras/*/README.md"))


def blocks_of(page, *kinds):
    found = re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.S)
    return [text for kind, text in found if kind in kinds]


def commands_of(page, kind):
    lines = "".join(blocks_of(page, kind)).replace("\\\n", "").splitlines()
    return [shlex.split(line.removeprefix("$ "), comments=True) for line in lines]


def write_files(page, folder):
    """Those blocks whose first line is a comment with their path."""
    for text in blocks_of(page, "python", "yaml"):
        if name := re.match(r"# (\S+\.(py|yaml))\n", text):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(text)


def run_python(text, replacements):
    """Runs a block in which some words stand for real values, and returns its variables."""
    for word, value in replacements.items():
        text = text.replace(word, str(value))
    exec(text, variables := {})
    return variables
