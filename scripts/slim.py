"""Deletes the extras that you don't name, and the benchmarks: make slim KEEP=report"""

import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = "src/torchbed/extras"
LINK = re.compile(r"\[([^\[\]]*)\]\(([^)#]+)[^)]*\)")


def read_needs(root: Path) -> dict[str, list[str]]:
    return parse_needs((root / EXTRAS / "index.toml").read_text(encoding="utf-8"))


def parse_needs(index: str) -> dict[str, list[str]]:
    """Each of the template's extras, with those that it needs."""
    return {name: entry.get("needs", []) for name, entry in tomllib.loads(index).items()}


def with_needs(names: Iterable[str], needs: dict[str, list[str]]) -> set[str]:
    return {each for name in names for each in (name, *with_needs(needs.get(name, []), needs))}


def has_extra(root: Path, name: str) -> bool:
    return (root / EXTRAS / name / "__init__.py").exists()


def remove_mentions(root: Path) -> None:
    """Removes the dependencies of the folders that are gone, and the links to them."""
    gone = [f"extras/{name}" for name in read_needs(root) if not has_extra(root, name)]
    gone += [] if any(root.glob("benchmarks/*.py")) else ["benchmarks/"]
    for path in filter(Path.exists, [root / "pyproject.toml", root / "constraints.txt"]):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        _rewrite(path, "".join(line for line in lines if not _serves_only(line, gone)))
    folders = [(root / name.replace("extras", EXTRAS)).resolve() for name in gone]
    for path in [*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob(f"{EXTRAS}/*/*.md")]:
        _rewrite(path, _without_links(path, folders))


def _serves_only(line: str, folders: list[str]) -> bool:
    named = line.partition("  # ")[2].split()
    return bool(named) and set(named) <= set(folders)


def _without_links(page: Path, folders: list[Path]) -> str:
    """A table's row goes if it starts with such a link. Any other link leaves its text."""

    def is_dead(link: re.Match[str]) -> bool:
        return any(map((page.parent / link[2]).resolve().is_relative_to, folders))

    lines = []
    for line in page.read_text(encoding="utf-8").splitlines(keepends=True):
        first = LINK.match(line, len("| ")) if line.startswith("| ") else None
        if not (first and is_dead(first)):
            lines.append(LINK.sub(lambda link: link[1] if is_dead(link) else link[0], line))
    table_without_rows = r"(?m)^\|.*\n\|[-| ]+\|\n\n"
    return re.sub(table_without_rows, "", "".join(lines))


def _rewrite(path: Path, text: str) -> None:
    if text != path.read_text(encoding="utf-8"):
        path.write_text(text, encoding="utf-8", newline="\n")


def _unsaved_files(folders: list[str]) -> list[str]:
    """Those that differ from the last commit, ignored ones too, but for caches."""
    options = ["--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignored"]
    command = ["git", "status", *options, "--", *folders]
    status = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if status.returncode:
        sys.exit("This folder is not in git. First: git init && git add -A && git commit")
    names = [entry[3:] for entry in status.stdout.split("\0") if entry and "D" not in entry[:2]]
    return [name for name in names if not re.search(r"__pycache__/|/\.\w+_cache/", name)]


def main() -> None:
    needs, asked = read_needs(ROOT), " ".join(sys.argv[1:]).replace(",", " ").split()
    present = [path.parent.name for path in sorted(ROOT.glob(f"{EXTRAS}/*/__init__.py"))]
    if unknown := [name for name in asked if name not in present]:
        sys.exit(f"There is no extra {unknown[0]} to keep. Choose from: {' '.join(present)}")
    kept = with_needs(asked, needs)
    deleted = [name for name in present if name in needs and name not in kept]
    folders = [f"{EXTRAS}/{name}" for name in deleted]
    if (ROOT / "benchmarks").exists():
        deleted.append("the benchmarks")
        folders.append("benchmarks")
    if folders and (unsaved := _unsaved_files(folders)):
        listed = "\n  ".join(unsaved[:10])
        sys.exit(f"Nothing was deleted, since git doesn't hold:\n  {listed}\nCommit or move these.")
    for folder in folders:
        shutil.rmtree(ROOT / folder)
    remove_mentions(ROOT)
    if needed := sorted(kept - set(asked)):
        print(f"Also kept {', '.join(needed)}, which the extras in KEEP need.")
    print(f"Deleted {', '.join(deleted) or 'nothing'}. To keep it so: git add -A && git commit")


if __name__ == "__main__":
    main()
