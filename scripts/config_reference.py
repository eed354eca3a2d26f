"""Writes docs/configuration.md from the comments in conf/: python scripts/config_reference.py"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GROUPS = (
    *("paths", "model", "model/optimizer", "model/scheduler", "model/metrics", "data"),
    *("data/transform", "trainer", "callbacks", "logger", "hydra/sweeper", "hydra/launcher"),
)
INTRODUCTION = """# Configuration

Choose an option with `group=option`, and set a value with `key=value`. A constructor argument that
the YAML lacks takes a `+`, except below a `_target_` that you typed. `python train.py --cfg job`
prints the result. `conf/local/default.yaml`, which git ignores, overrides values on one machine.

`experiment`, `debug` and `hparams_search` are overlays that set any of these keys. A recipe's own
options and keys are on its page: [images](images.md), [tables](tables.md),
[language models](language-models.md).
`scripts/config_reference.py` writes this page from the comments in `conf/`.
"""


def recipe_page(path: Path) -> str | None:
    """The page that a recipe's file names. It has the keys, so deleting the file changes none."""
    found = re.search(r"A recipe: (docs/\S+)", path.read_text(encoding="utf-8"))
    return found[1] if found else None


def entries(path: Path, prefix: str) -> Iterator[tuple[str, str, str]]:
    """The key, default and comment of each line that has a comment."""
    parents: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if match := re.fullmatch(r"( *)(\w+):(.*?)(?: # (.*))?", line):
            indent, name, default, comment = match.groups()
            parents[len(indent) // 2 :] = [name]
            if comment and not name.startswith("_"):
                yield prefix + ".".join(parents), default.strip(), comment


def section(title: str, paths: list[Path], prefix: str) -> str:
    rows: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        for key, default, comment in entries(path, prefix):
            rows[key, comment][default].append(path.stem)
    options = ", ".join(f"`{path.stem}`" for path in paths)
    lines = [f"## {title}", "", *([f"Options: {options}", ""] if prefix else [])]
    lines += ["| key | default | meaning |", "| --- | --- | --- |"]
    says_where = title.startswith(("model", "data", "hydra"))
    for (key, comment), defaults in rows.items():
        shown = "; ".join(
            (f"`{default}`" if default else "") + (f" ({', '.join(names)})" if says_where else "")
            for default, names in defaults.items()
        )
        lines.append(f"| `{key}` | {shown} | {comment} |")
    return "\n".join([*lines, ""])


def reference() -> str:
    conf = ROOT / "conf"
    parts = [section(f"{name}.py", [conf / f"{name}.yaml"], "") for name in ("train", "eval")]
    for group in GROUPS:
        paths = [path for path in sorted((conf / group).glob("*.yaml")) if not recipe_page(path)]
        parts.append(section(group, paths, group.replace("/", ".") + "."))
    return "\n".join([INTRODUCTION, *parts])


if __name__ == "__main__":
    (ROOT / "docs/configuration.md").write_text(reference(), encoding="utf-8")
