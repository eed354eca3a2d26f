"""Renames your package and the project's title: make rename NAME=my_lab"""

import keyword
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RENAMED = "conf/renamed.yaml"
HEADER = "# Each line is `old.name: new.name`. The targets of stored runs follow these moves.\n"
FIRST_NAME = "project"

SUFFIXES = (".py", ".yaml", ".yml", ".md", ".ipynb", ".sh", ".sbatch")
KEPT = ("src/torchbed", "tests/template", "tests/fixtures", "data", "logs", "CHANGELOG.md")
# A folder with one of these holds a run, a sweep or an environment.
NOT_SOURCE = {"result.json", "provenance.json", "multirun.yaml", "pyvenv.cfg"}
TAKEN = {
    *("benchmarks", "conf", "conftest", "eval", "harness", "parts", "tests", "torchbed", "train"),
    *("hydra", "hydra_plugins", "numpy", "omegaconf", "rich", "torch", "torchvision", "yaml"),
}


def package_of(root: Path) -> str:
    """The present name of the user's package."""
    found = re.search(rf"^{FIRST_NAME}: *(\w+)", _read(root / RENAMED), re.MULTILINE)
    return found[1] if found else FIRST_NAME


def rename(root: Path, new: str) -> list[Path]:
    """Returns the files whose text has changed."""
    old = package_of(root)
    package = (root / "src" / old).rename(root / "src" / new)
    defined = re.findall(r"(?m)(?:^|def |class |import )(\w+)", _read(package / "__init__.py"))
    members = {*defined, *(path.stem for path in package.iterdir())}
    changed = []
    for path in _source_files(root):
        if (renamed := _rename_in(text := _read(path), old, new, members)) != text:
            _write(path, renamed)
            changed.append(path)

    title = tomllib.loads(_read(root / "pyproject.toml"))["project"]["name"]
    for name, line in {"pyproject.toml": 'name = "{}"', "README.md": "# {}"}.items():
        if text := _read(root / name):
            pattern = rf"(?m)^{re.escape(line.format(title))}(?=\r?$)"
            _write(root / name, re.sub(pattern, line.format(new), text, count=1))
    moves = re.sub(rf"(?<=: ){old}\b", new, _read(root / RENAMED) or HEADER).rstrip()
    _write(root / RENAMED, re.sub(rf"(?m)^{new}:.*\n", "", f"{moves}\n{old}: {new}\n"))
    return changed


def _rename_in(text: str, old: str, new: str, members: set[str]) -> str:
    """Only where the word names the package: it may also be a variable, or stand in a sentence."""
    members = {*members, *re.findall(rf"src/{old}/(\w+)\.py", text)}  # A page's examples add some.
    places = [
        rf"(?<=src/){old}(?![\w-])",
        rf"(?<![\w./-]){old}(?=\.({'|'.join(map(re.escape, members))})\b)",
        rf"(?<=from ){old}(?=[\w.]* import )\b",
        rf"(?<=import ){old}\b(?=\.\w| as |\\n|\r?$)",
    ]
    if "trusted_targets:" in text:
        places.append(rf"(?<=^  - ){old}(?=\r?$)")
    text = re.sub("|".join(places), new, text, flags=re.MULTILINE)
    return re.sub(rf"(trusted_targets[:=] ?\[(?:[^]]*[, ])?){old}(?=[],])", rf"\g<1>{new}", text)


def _source_files(root: Path) -> Iterator[Path]:
    kept = {root / name for name in (*KEPT, RENAMED)}
    for folder, folders, files in os.walk(root):
        if NOT_SOURCE & set(files) and Path(folder) != root:
            folders.clear()
            continue
        folders[:] = [x for x in folders if x[0] != "." and Path(folder, x) not in kept]
        paths = [Path(folder, name) for name in files if name.endswith(SUFFIXES)]
        yield from (path for path in paths if path not in kept and not path.is_symlink())


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""


def _write(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="surrogateescape"))


def main() -> None:
    old, new = package_of(ROOT), " ".join(sys.argv[1:])
    if not re.fullmatch(r"[a-z][a-z0-9_]*[a-z0-9]", new):
        sys.exit("Give a name of lower-case letters, digits and _: make rename NAME=my_lab")
    is_there = (ROOT / "src" / new).exists() or any(ROOT.glob(f".venv/lib/*/site-packages/{new}"))
    if is_there or keyword.iskeyword(new) or new in {*TAKEN, *sys.stdlib_module_names}:
        sys.exit(f"{new} is taken. Choose another name.")
    if not (ROOT / "src" / old).is_dir():
        sys.exit(f"src/{old} is not there. Write `{FIRST_NAME}: YOUR_PACKAGE` into {RENAMED}.")
    changed = [path for path in rename(ROOT, new) if path.suffix == ".py"]
    if changed and (ruff := ROOT / ".venv/bin/ruff").exists():  # The name moves imports' places.
        subprocess.run([ruff, "check", "-q", "--fix-only", "--select=I", *changed], check=False)
    print(f"Renamed src/{old} to src/{new}. To keep it: git add -A && git commit")


if __name__ == "__main__":
    main()
