"""Merges the template's newer commits: make update UPSTREAM=URL_OR_PATH

The template's old and new trees are first renamed and slimmed as the fork was. Git then merges
the difference between those two, so neither step can cause a conflict.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import rename
import slim

ROOT = Path(__file__).resolve().parents[1]
MESSAGE = "Update from the template"
# These start as the template's example. With the user's package, they belong to the fork.
EXAMPLE = {
    *(f"conf/{group}/example.yaml" for group in ("data", "experiment", "model")),
    *("tests/test_project.py", rename.RENAMED),
}


def git(*arguments: str, check: bool = True, **variables: str) -> str:
    command, env = ["git", *arguments], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, check=False)
    if check and done.returncode:
        sys.exit(f"git {arguments[0]} failed:\n{os.fsdecode(done.stderr or done.stdout).strip()}")
    return os.fsdecode(done.stdout).strip()


def files_of(tree: str) -> set[str]:
    return set(git("ls-tree", "-rz", "--name-only", tree).split("\0")) - {""}


def folders_of(names: set[str]) -> set[str]:
    return {str(folder) for name in names for folder in PurePosixPath(name).parents}


def find_base(upstream: str) -> str:
    """The template's last commit that the fork has. GitHub's "Use this template" copies a tree."""
    if base := git("merge-base", "HEAD", upstream, check=False):
        return base
    first_trees = git("log", "--max-parents=0", "--format=%T").split()
    for line in git("log", "--format=%H %T", upstream).splitlines():
        if line.split()[1] in first_trees:
            return line.split()[0]
    sys.exit("This project shares no commit with UPSTREAM. Give the template that it came from.")


def find_left_out(base: str, upstream: str) -> Callable[[str], bool]:
    """Tells which files stay out of the merge: those that the fork deleted, and its own."""
    ours, earlier = files_of("HEAD"), files_of(base)
    deleted, deleted_folders = earlier - ours, folders_of(earlier) - folders_of(ours)
    moves = git("diff", "-zM", "--name-status", "--diff-filter=R", base, upstream).split("\0")
    for old, new in zip(moves[1::3], moves[2::3], strict=False):
        is_core = new.startswith("src/torchbed/") and not new.startswith(slim.EXTRAS)
        if old in deleted and not is_core:  # The core needs its files, wherever they came from.
            deleted.add(new)
    for name in sorted(files_of(upstream) & (ours - earlier)):
        print(f"The template now has a {name} too. Yours stays as it is.")
    names = deleted | (ours - earlier) | EXAMPLE
    folders = deleted_folders | {f"src/{rename.package_of(ROOT)}"}
    return lambda name: name in names or not folders.isdisjoint(folders_of({name}))


def find_restored(names: list[str], upstream: str) -> tuple[str, ...]:
    """The folders of the named extras and of those that they need, where the fork lacks them."""
    needs = slim.parse_needs(git("show", f"{upstream}:{slim.EXTRAS}/index.toml"))
    if unknown := [name for name in names if name not in needs]:
        sys.exit(f"The template has no extra {unknown[0]}. Choose from: {' '.join(needs)}")
    lacking = [name for name in slim.with_needs(names, needs) if not slim.has_extra(ROOT, name)]
    return tuple(f"{slim.EXTRAS}/{name}/" for name in lacking)


def changed_tree(tree: str, change: Callable[[Path], None]) -> str:
    """Applies `change` to a copy of the tree's files, and returns the tree that results."""
    with tempfile.TemporaryDirectory() as temporary:
        (copy := Path(temporary, "files")).mkdir()
        place = {"GIT_INDEX_FILE": f"{temporary}/index", "GIT_WORK_TREE": str(copy)}
        git("read-tree", "--reset", "-u", tree, check=True, **place)
        change(copy)
        git("add", "--all", "--force", check=True, **place)
        return git("write-tree", check=True, **place)


def rename_like_fork(copy: Path) -> None:
    if rename.package_of(copy) != (package := rename.package_of(ROOT)):
        rename.rename(copy, package)


def slim_like_fork(copy: Path, is_left_out: Callable[[str], bool]) -> None:
    for path in [path for path in copy.rglob("*") if not path.is_dir()]:
        if is_left_out(path.relative_to(copy).as_posix()):
            path.unlink()
    needs = slim.read_needs(copy)
    for name in needs:
        is_usable = all(slim.has_extra(copy, each) for each in slim.with_needs([name], needs))
        if not (is_usable or slim.has_extra(ROOT, name)):  # A new extra needs a deleted one.
            shutil.rmtree(copy / slim.EXTRAS / name, ignore_errors=True)
    slim.remove_mentions(copy)


def merge(upstream: str, old_tree: str, new_tree: str) -> None:
    """The first call only records the second parent, and the second call changes the files."""
    options = ("--strategy=ours", "--no-commit", "--no-ff", "--allow-unrelated-histories")
    git("merge", *options, "-m", MESSAGE, upstream)
    try:
        label = {f"GITHEAD_{new_tree}": "template"}
        git("merge-recursive", old_tree, "--", "HEAD", new_tree, check=True, **label)
    except SystemExit:
        if conflicts := git("diff", "--name-only", "--diff-filter=U"):
            sys.exit(
                f"You and the template have changed the same lines in:\n{conflicts}\n"
                "Edit these, then: git add -A && git commit. To undo it all: git reset --merge"
            )
        git("reset", "--merge")
        raise
    git("commit", "-m", MESSAGE)


def main() -> None:
    if not (source := "".join(sys.argv[1:2])):
        sys.exit("Name the template: make update UPSTREAM=URL_OR_PATH")
    if git("status", "--porcelain", "--untracked-files=no"):
        sys.exit("Commit your changes first: git add -A && git commit")
    git("fetch", "--no-tags", "--", os.path.expanduser(source), "HEAD")
    upstream = git("rev-parse", "FETCH_HEAD")
    base = find_base(upstream)
    restored = find_restored(" ".join(sys.argv[2:]).replace(",", " ").split(), upstream)
    if base == upstream and not restored:
        print("The fork is up to date.")
        return
    old, new = (changed_tree(each, rename_like_fork) for each in (base, upstream))
    is_left_out = find_left_out(old, new)

    def stays_out(name: str) -> bool:
        return is_left_out(name) and not name.startswith(restored)

    old = changed_tree(old, lambda copy: slim_like_fork(copy, is_left_out))
    new = changed_tree(new, lambda copy: slim_like_fork(copy, stays_out))
    merge(upstream, old, new)
    count = git("rev-list", "--count", f"{base}..{upstream}")
    print(f"Merged {count} commit(s). {git('diff', '--shortstat', 'HEAD^', 'HEAD')}")
    if git("diff", "--name-only", "HEAD^", "HEAD", "--", "CHANGELOG.md"):
        print("CHANGELOG.md has new upgrade steps: git diff HEAD^ CHANGELOG.md")


if __name__ == "__main__":
    main()
