"""Renames the package everywhere: python scripts/rename.py my_project"""

import keyword
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = (".ci", ".github", "benchmarks", "conf", "docs", "scripts", "src", "tests")
# Stored runs keep the name that they were made with.
KEPT = ("__pycache__", "fixtures")
TAKEN = {"conf", "eval", "hydra", "hydra_plugins", "numpy", "torch", "torchvision", "train"}


def project_files() -> Iterator[Path]:
    yield from filter(Path.is_file, ROOT.iterdir())
    for top in SOURCE_FOLDERS:
        for folder, folders, files in os.walk(ROOT / top):
            folders[:] = [name for name in folders if name not in KEPT]
            yield from (Path(folder, name) for name in files)


def rename(old: str, new: str) -> None:
    for path in list(project_files()):
        content = path.read_bytes()
        if b"\0" not in content and path.name != "LICENSE":
            pattern = f"{old}|{old.upper()}".encode()
            renamed = re.sub(
                pattern, lambda m: (new.upper() if m[0].isupper() else new).encode(), content
            )
            if renamed != content:
                path.write_bytes(renamed)
    (ROOT / "src" / old).rename(ROOT / "src" / new)
    plugins = ROOT / "src/hydra_plugins"
    (plugins / f"{old}_sweepers.py").rename(plugins / f"{new}_sweepers.py")


def main() -> None:
    old = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["name"]
    new = "".join(sys.argv[1:2])
    if not re.fullmatch(r"[a-z][a-z0-9_]*[a-z0-9]", new):
        sys.exit("Give a name of lower-case letters, digits and _: make rename NAME=my_project")
    if keyword.iskeyword(new) or new in {old, *TAKEN, *SOURCE_FOLDERS, *sys.stdlib_module_names}:
        sys.exit(f"{new} is taken. Choose another name.")
    rename(old, new)
    if (ruff := ROOT / ".venv/bin/ruff").exists():  # the name's length moves line breaks
        subprocess.run([ruff, "check", "--quiet", "--fix-only"], cwd=ROOT, check=False)
        subprocess.run([ruff, "format", "--quiet"], cwd=ROOT, check=False)
    if (python := ROOT / ".venv/bin/python").exists():  # or the old commands would linger, broken
        subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", old], check=False)
    print(f"Renamed {old} to {new}. The next make installs it.")


if __name__ == "__main__":
    main()
