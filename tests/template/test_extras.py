"""Each extra is one folder, which can be deleted."""

import shutil
import sys
import tomllib

import pytest
from harness import ROOT, copy_project, need_extra

from torchbed import extras

INDEX = tomllib.loads((extras.FOLDER / "index.toml").read_text())


@pytest.mark.parametrize("name", INDEX)
def test_an_extra_has_its_page_and_the_index_has_its_options(name):
    need_extra(name)
    conf = extras.FOLDER / name / "conf"
    files = [path.relative_to(conf) for path in conf.rglob("*.yaml")]
    assert {f"{x.parent.as_posix()}={x.stem}" for x in files} == set(INDEX[name].get("options", ()))
    assert f"extras/{name}/README.md" in (ROOT / "README.md").read_text("utf-8")


def test_help_lists_the_extras_options(shell):
    lines = shell.python(ROOT / "eval.py", "--help").succeeds().splitlines()
    listed = {x.partition(": ")[0]: x.partition(": ")[2].split(", ") for x in reversed(lines)}
    for name in set(extras.present()) & INDEX.keys():
        for group, option in (each.split("=") for each in INDEX[name].get("options", ())):
            assert group.startswith("hydra") or option in listed[group]
    assert {"cnn", "mlp"} <= set(listed["model"])


# It imports the libraries once, and then checks each copy in a process that it forks.
CHECK_COPIES = """
import importlib.util, os, sys, torch._dynamo, torchmetrics, torchvision, pytest, hydra, gc
for name in ("timm", "peft", "mlflow", "wandb", "optuna", "onnxscript", "matplotlib.pyplot"):
    if importlib.util.find_spec(name.partition(".")[0]):
        importlib.import_module(name)
if transformers := sys.modules.get("transformers"):
    transformers.AutoModelForCausalLM, transformers.AutoTokenizer
gc.freeze()
for copy in sys.argv[1:]:
    if os.fork() == 0:
        os.chdir(copy)
        sys.path.insert(0, os.path.abspath("src"))
        importlib.import_module("without_extra").check(copy.split("+"))
    if os.wait()[1]:
        sys.exit(f"Deleting {copy} broke the rest.")
"""


@pytest.mark.slow
def test_deleting_an_extra_leaves_the_rest_working(shell):
    names = sorted(INDEX.keys() & extras.present())
    copies = ["+".join(names[start::11]) for start in range(min(11, len(names)))]  # Few, for time.
    for deleted in copies:
        (copy := shell.folder / deleted).mkdir()
        copy_project(copy)
        for name in deleted.split("+"):
            shutil.rmtree(copy / "src/torchbed/extras" / name)
    output = shell.python("-c", CHECK_COPIES, *copies).succeeds()
    assert output.count("Evaluate:") == len(copies)


def test_a_deleted_extras_command_and_stored_runs_say_so(shell):
    copy_project(shell.folder)
    for name in ("gan", "report"):
        (shell.folder / "src/torchbed/extras" / name / "__init__.py").unlink(missing_ok=True)
        for path in (shell.folder / "src/torchbed/extras" / name).glob("*.py"):
            path.unlink()
    (shell.folder / "torchbed-report").write_text("from torchbed.extras import command; command()")
    command = shell.start(sys.executable, "torchbed-report", PYTHONPATH="src")
    command.is_refused("torchbed-report belongs to extras/report", "deleted")
    (shell.folder / "run").mkdir()
    targets = {"model": "tasks.gan.GAN", "data": "engine.Data", "trainer": "engine.Trainer"}
    config = "".join(f"{key}:\n  _target_: torchbed.{x}\n" for key, x in targets.items())
    (shell.folder / "run/config.yaml").write_text(config)
    shell.python("train.py", "ckpt_path=run").is_refused("extras/gan", "deleted")
