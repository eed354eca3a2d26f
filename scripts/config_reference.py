"""Writes the tables of keys from the YAML files' comments: python scripts/config_reference.py

They are docs/configuration.md, and the last section, "Keys", of each extra's page that has one.
"""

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

Values follow [Hydra's grammar](https://hydra.cc/docs/advanced/override_grammar/basic/). Plain
text that it rejects, as in `name=lr=0.1`, is quoted for you. Quote text yourself if it has a comma,
looks like a number, or stands in a list or dict: `"name='a,b'"`, `"tags=['été']"`.

`experiment` and `debug` are overlays that set any of these keys. An extra's options and keys are on
[its own page](../README.md#extras). Your option wins over an extra's of the same name.
`scripts/config_reference.py` writes this page from the comments in `conf/`.
"""


def options(conf: Path, group: str) -> list[Path]:
    """The group's files, without those for the user's own classes."""
    own = re.compile(r"_target_: (?!torch|hydra_plugins|optuna)\w")
    paths = sorted((conf / group).glob("*.yaml"))
    return [path for path in paths if not own.search(path.read_text(encoding="utf-8"))]


def entries(path: Path, prefix: str) -> Iterator[tuple[str, str, str]]:
    """The key, default and comment of each line that has a comment."""
    parents: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if match := re.fullmatch(r"( *)(\w+):(.*?)(?: # (.*))?", line):
            indent, name, default, comment = match.groups()
            parents[len(indent) // 2 :] = [name]
            if comment and not name.startswith("_"):
                yield prefix + ".".join(parents), default.strip(), comment


def table(groups: dict[str, list[Path]], says_where: bool) -> str:
    """`groups` has the files under the prefix of their keys."""
    rows: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for prefix, paths in groups.items():
        for path in paths:
            for key, default, comment in entries(path, prefix):
                rows[key, comment][default].append(path.stem)
    lines = ["| key | default | meaning |", "| --- | --- | --- |"]
    for (key, comment), defaults in rows.items():
        shown = "; ".join(
            (f"`{default}`" if default else "") + (f" ({', '.join(names)})" if says_where else "")
            for default, names in defaults.items()
        )
        lines.append(f"| `{key}` | {shown} | {comment} |")
    return "\n".join([*lines, ""])


def prefix_of(group: str) -> str:
    return group.replace("/", ".") + "."


def reference() -> str:
    conf, parts = ROOT / "conf", [INTRODUCTION]
    for name in ("train", "eval"):
        parts += [f"## {name}.py\n", table({"": [conf / f"{name}.yaml"]}, says_where=False)]
    for group in GROUPS:
        paths = options(conf, group)
        parts.append(f"## {group}\n\nOptions: {', '.join(f'`{path.stem}`' for path in paths)}\n")
        parts.append(table({prefix_of(group): paths}, group.startswith(("model", "data", "hydra"))))
    return "\n".join(parts)


def pages() -> dict[Path, str]:
    """Each page's text as it should be."""
    texts = {ROOT / "docs/configuration.md": reference()}
    for page in ROOT.glob("src/torchbed/extras/*/README.md"):
        start, heading, _ = page.read_text(encoding="utf-8").partition("\n## Keys\n")
        if heading:
            groups = {prefix_of(group): options(page.parent / "conf", group) for group in GROUPS}
            texts[page] = f"{start}{heading}\n{table(groups, says_where=False)}"
    return texts


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
