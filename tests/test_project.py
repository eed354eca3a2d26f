"""The project as a template: its layers, its docs, and its copies."""

import ast
import os
import re
import runpy
import shlex
import shutil
import site
import sys
import venv
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from itertools import chain

import pytest
import yaml
from harness import ROOT, copy_project, result_of

from torchbed.utils.nested import flatten
from torchbed.utils.settings import Settings

PACKAGE = ROOT / "src/torchbed"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
MAY_IMPORT = {
    "utils": {"utils", "yaml", "rich", "matplotlib"},
    "nets": {"torch", "torchvision"},
    "engine": {"engine", "utils", "torch", "numpy"},
}
ALSO_IMPORTS = {"foreign.py": {"safetensors"}, "timm_net.py": {"timm", "utils"}}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
            if name.split(".")[0] not in sys.stdlib_module_names:
                yield name.removeprefix("torchbed.").split(".")[0]


def test_imports_point_down():
    for path in PACKAGE.glob("*/**/*.py"):
        layer, found = path.relative_to(PACKAGE).parts[0], set(imports_of(path))
        assert found - ALSO_IMPORTS.get(path.name, set()) <= MAY_IMPORT.get(layer, found), path
        assert layer == "app" or not found & {"app", "hydra", "omegaconf"}, path
        may_communicate = path.name in ("rendezvous.py", "ranks.py", "runtime.py")
        may_communicate |= path.name in ("shards.py", "sharded.py") or path.parent.name == "fsdp"
        assert "torch.distributed" not in path.read_text("utf-8") or may_communicate


@cache
def own_imports(path):
    """The package's modules that a file imports, also inside functions."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchbed."):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in MODULES else node.module)
    return found


def test_there_is_no_import_circle_and_no_import_of_a_moved_module():
    files = {name: own_imports(path) for name, path in MODULES.items()}
    assert set().union(*files.values()) <= set(MODULES)
    folders = defaultdict(set)
    for name, imported in files.items():
        folder, *others = (".".join(each.split(".")[:3]) for each in (name, *imported))
        folders[folder] |= set(others) - {folder}
    for graph in (files, folders):
        assert set(TopologicalSorter(graph).static_order()) >= set(graph)  # a circle raises


def test_only_the_trainer_knows_the_loop():
    for name, path in MODULES.items():
        knows_loop = re.search(r"\bLoop\b", path.read_text(encoding="utf-8"))
        assert not knows_loop or name in ("torchbed.engine.loop", "torchbed.engine.trainer")


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    names = re.findall(r"`([\w/]+\.py)`", page)
    assert "engine/update.py" in names
    for name in names:
        assert (ROOT / name).exists() or any(PACKAGE.rglob(name)), name


def test_nothing_at_import_assumes_posix(shell):
    script = """
import importlib, os, signal, sys, torchmetrics, torchvision, torch.utils.tensorboard, torchbed
sys.modules["fcntl"] = sys.modules["resource"] = None
del signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL, signal.pthread_sigmask, os.getuid, os.fork
for name in sys.argv[1:]:
    print(importlib.import_module(name).__name__)
"""
    of_extras = r"\.(mlflow|wandb|search|study|picture|dimension|sampling|huggingface|timm_net|"
    of_extras += r"export_onnx)\b"
    names = [name for name in MODULES if not re.search(of_extras, name)]
    assert "torchbed.app.launch" in shell.python("-c", script, *names).succeeds()


def test_the_default_run_imports_nothing_that_it_does_not_use(shell):
    output = shell.python("-X", "importtime", ROOT / "train.py", "debug=fdr").succeeds()
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "torch" in imported
    assert not imported & {"torchvision", "torchmetrics", "matplotlib", "optuna", "mlflow", "wandb"}


def test_the_reference_holds_every_key():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    script = runpy.run_path(str(ROOT / "scripts/config_reference.py"))
    assert page == script["reference"](), "run: python scripts/config_reference.py"
    for group in ("", *script["GROUPS"]):
        for path in (ROOT / "conf" / group).glob("*.yaml"):
            own_page = script["recipe_page"](path)
            pages = page + ((ROOT / own_page).read_text(encoding="utf-8") if own_page else "")
            package = group.partition("/")[0] if path.stem == "none" else group.replace("/", ".")
            prefix = f"{package}.".lstrip(".")
            for key in flatten(yaml.safe_load(path.read_text(encoding="utf-8")) or {}, prefix):
                is_syntax = key.endswith(("_", "defaults", "model.scheduler", "data.transform"))
                assert is_syntax or f"`{key}`" in pages or path.stem == "eval", (
                    f"{key} needs a comment"
                )


def test_a_runs_snapshot_takes_no_shipped_file_for_a_secret(trained):
    options = [path for path in ROOT.glob("conf/**/*.yaml") if "local" not in path.parts]
    for path in [*MODULES.values(), *options]:
        assert (trained / "code" / path.relative_to(ROOT)).exists(), path
    assert (trained / "code/src/torchbed/data/digits.csv.gz").exists()


def test_the_trainers_yaml_and_signature_agree():
    written = yaml.safe_load((ROOT / "conf/trainer/default.yaml").read_text())
    del written["_target_"]
    assert written == {name: field.default for name, field in Settings.__dataclass_fields__.items()}
    assert all(type(value) is type(getattr(Settings, name)) for name, value in written.items())


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page}: {target}"


@pytest.mark.slow
def test_the_guides_examples(shell):
    copy_project(shell.folder)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text("utf-8"), re.S)
    commands = [shlex.split(text)[2:] for kind, text in blocks if kind == "console"]
    for text in [text for kind, text in blocks if kind != "console"]:
        (shell.folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
    assert len(commands) == 6
    for command in commands:
        assert "val/" in shell.python(*command, PYTHONPATH="src").succeeds()


def files_of_recipes():
    """As the docs list them, under "Removing a recipe"."""
    pages = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md"))
    rows = re.findall(r"^\| [\w ]+ \| (`src/.*`tests/\S+`) \|$", pages, re.MULTILINE)
    return [re.findall(r"`(\S+)`", row) for row in rows]


def test_no_file_imports_another_recipe():
    for names in files_of_recipes():
        own = [ROOT / name for name in names]
        modules = {m for m, path in MODULES.items() if any(map(path.is_relative_to, own))}
        for path in [*MODULES.values(), *ROOT.glob("tests/*.py")]:
            assert any(map(path.is_relative_to, own)) or not modules & own_imports(path), path


# What depends on the package's name or its files, and what the recipes build on.
IN_THE_COPY = (
    *("project", "released", "hydra_compat", "commands", "sharing", "loading"),
    *("folds", "transforms", "outputs", "weights", "table_file"),
)


@pytest.mark.slow
def test_a_renamed_copy_without_the_recipes_passes_its_tests(shell):
    copy_project(shell.folder)
    shell.start("rm", "-rf", *chain(*files_of_recipes())).succeeds()
    new = "torchbed".replace("o", "0")[::-1]  # whatever this project is called by now
    shell.start("make", "rename", "NAME=7up", f"PYTHON={sys.executable}").exits(2)
    shell.start("make", "rename", f"NAME=my_{new}", f"PYTHON={sys.executable}").succeeds()
    for path in shell.folder.rglob("*"):
        if path.is_file() and "fixtures" not in path.parts and path.name != "LICENSE":
            assert b"torchbed" not in path.read_bytes() + path.name.encode(), path
    (shell.folder / "src/torchbed.py").write_text("raise ImportError")  # hides the installed one
    tests = ("-m", "pytest", "-xq", "-n2", "-m", "not slow", f"--basetemp={shell.folder}/tmp")
    if not os.environ.get("TORCHBED_WHOLE_COPY"):  # every test file is imported either way
        tests += ("-k", " or ".join(f"test_{name}.py" for name in IN_THE_COPY))
    command = shell.python(*tests, PYTHONPATH=str(shell.folder / "src"), TORCHBED_EXAMPLES="10")
    command.wait(1800)
    command.succeeds()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(shell, source):
    (project := shell.folder / "project").mkdir()
    copy_project(project)
    if source == "wheel":
        shell.python("-m", "build", "--no-isolation", "--outdir", "dist", project).succeeds()
        (requirement,) = shell.folder.glob("dist/*.whl")
    else:
        git = (
            "cd project; git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
        )
        shell.start("sh", "-c", git).succeeds()
        requirement = f"git+{project.as_uri()}"
    # The dependencies come from this environment, whose editable install stays out of sight.
    venv.create(shell.folder / "env", symlinks=True)
    (packages,) = shell.folder.glob("env/lib/*/site-packages")
    (packages / "outer.pth").write_text(site.getsitepackages()[0])
    programs = shell.folder / "env/bin"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    shell.start(programs / "python", "-m", "pip", "install", *offline, requirement).succeeds()
    shutil.rmtree(project)
    (shell.folder / "mine/experiment").mkdir(parents=True)
    (shell.folder / "mine/experiment/short.yaml").write_text("trainer:\n  max_epochs: 1\n")
    options = ("--config-dir", "mine", "experiment=short", "-m", "hydra.sweep.dir=sweep")
    assert "torchbed-eval" in shell.start(programs / "torchbed-train", *options).succeeds()
    (run,) = shell.folder.glob("sweep/experiment*")
    assert result_of(run)["global_step"] == 20 and (run / "code/torchbed/conf/train.yaml").exists()
    assert "test/acc" in shell.start(programs / "torchbed-eval", f"ckpt_path={run}").succeeds()
    assert "val/acc" in shell.start(programs / "torchbed-report", "sweep").succeeds()
    if source == "wheel":
        assert "Reproduced" in shell.start(programs / "torchbed-reproduce", run).succeeds()
