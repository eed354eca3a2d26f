"""The layers of the package, and what each may import."""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter

import yaml
from harness import ROOT

from torchbed.utils.settings import Settings

PACKAGE = ROOT / "src/torchbed"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if "tests" not in path.relative_to(PACKAGE).parts
}
MAY_IMPORT = {
    "utils": {"utils", "yaml", "rich", "filelock", "matplotlib", "torchbed"},
    "nets": {"torch", "torchvision"},
    "engine": {"engine", "utils", "torch", "numpy", "torchbed"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
            if name.split(".")[0] not in sys.stdlib_module_names:
                yield name.removeprefix("torchbed.").split(".")[0]


def test_imports_point_down():
    for path in [path for path in MODULES.values() if path.parent != PACKAGE]:
        layer, found = path.relative_to(PACKAGE).parts[0], set(imports_of(path))
        assert found <= MAY_IMPORT.get(layer, found), path
        assert layer in ("app", "extras") or not found & {"app", "hydra", "omegaconf"}, path
        may_communicate = path.name in ("rendezvous.py", "distributed.py", "runtime.py")
        may_communicate |= path.parent.name == "fsdp"
        assert "torch.distributed" not in path.read_text("utf-8") or may_communicate


@cache
def own_imports(path):
    """The package's modules that a file imports, also inside functions."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchbed"):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in MODULES else node.module)
    return found


def test_there_is_no_import_circle():
    files = {name: own_imports(path) for name, path in MODULES.items()}
    assert set().union(*files.values()) <= set(MODULES)
    folders = defaultdict(set)
    for name, imported in files.items():
        folder, *others = (".".join(each.split(".")[:3]) for each in (name, *imported))
        folders[folder] |= set(others) - {folder}
    for graph in (files, folders):
        assert set(TopologicalSorter(graph).static_order()) >= set(graph)  # a circle raises


def test_an_extra_is_imported_only_by_those_that_say_that_they_need_it():
    index = tomllib.loads((PACKAGE / "extras/index.toml").read_text())
    for name, path in MODULES.items():
        owner = name.split(".")[2] if name.startswith("torchbed.extras.") else None
        allowed = {owner, *index.get(owner, {}).get("needs", ())}
        used = {x.split(".")[2] for x in own_imports(path) if x.startswith("torchbed.extras.")}
        assert used <= allowed or (owner and owner not in index), path


def test_the_core_uses_five_private_names_of_torch():
    """It leaves out the files that don't import torch, and what the core defines itself."""
    used, defined = set(), {"_replace", "_asdict"}  # Those two are public in a named tuple.
    for name, path in MODULES.items():
        if not name.startswith("torchbed.extras.") and "torch" in set(imports_of(path)):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom):
                    used |= {*node.module.split("."), *(alias.name for alias in node.names)}
                elif isinstance(node, ast.FunctionDef):
                    defined.add(node.name)
                elif isinstance(node, ast.Attribute):
                    is_own = (
                        getattr(node.value, "id", "") in ("self", "Ranks")
                        and "_ddp" not in node.attr
                    )
                    (defined if is_own else used).add(node.attr)
    private = {name for name in used - defined if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    of_torchmetrics = {"_computed", "_reductions", "_update_count"}
    of_multiprocessing = {"_forkserver", "_forkserver_pid", "_pid", "_resource_tracker"}
    assert private - of_torchmetrics - of_multiprocessing == {
        "_BatchNorm",
        "_check_reducer_finalized",
        "_ddp_params_and_buffers_to_ignore",
        "_forward_pre_hooks",
        "_is_in_bad_fork",
    }


def test_nothing_at_import_assumes_posix(shell):
    script = """
import importlib, os, signal, sys, torchmetrics, torchvision, torch.utils.tensorboard, torchbed
sys.modules["fcntl"] = sys.modules["resource"] = None
del signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL, signal.pthread_sigmask, os.getuid, os.fork
for name in sys.argv[1:]:
    print(importlib.import_module(name).__name__)
"""
    names = [name for name in MODULES if not name.startswith("torchbed.extras.")]
    assert "torchbed.app.launch" in shell.python("-c", script, *names).succeeds()


def test_the_default_run_imports_nothing_that_it_does_not_use(shell):
    output = shell.python("-X", "importtime", ROOT / "train.py", "debug=fdr").succeeds()
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "torch" in imported
    assert not imported & {"torchvision", "torchmetrics", "matplotlib", "optuna", "mlflow", "wandb"}


def test_a_runs_snapshot_takes_no_shipped_file_for_a_secret(trained):
    options = [path for path in ROOT.glob("conf/**/*.yaml") if "local" not in path.parts]
    options += PACKAGE.glob("extras/*/conf/**/*.yaml")
    for path in [*MODULES.values(), *options]:
        assert (trained / "code" / path.relative_to(ROOT)).exists(), path
    assert (trained / "code/src/torchbed/data/digits.csv.gz").exists()
    assert not list(trained.glob("code/**/*.tar.xz"))


def test_the_trainers_yaml_and_signature_agree():
    written = yaml.safe_load((ROOT / "conf/trainer/default.yaml").read_text())
    del written["_target_"]
    assert written == {name: field.default for name, field in Settings.__dataclass_fields__.items()}
    assert all(type(value) is type(getattr(Settings, name)) for name, value in written.items())
