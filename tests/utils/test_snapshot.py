"""A run's record of its code, its packages and its data."""

import json
import subprocess
import sys
from importlib import metadata
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np
import pytest
import torch
from harness import copy_project, result_of
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from torch.utils.data import DataLoader, Subset, TensorDataset

from torchbed import Run
from torchbed.data.fingerprint import fingerprint
from torchbed.engine import Data
from torchbed.utils import packages, sources
from torchbed.utils.leaks import seems_secret
from torchbed.utils.snapshot import read_imported, take

HEX = "3f9a0c41d27be865" * 2


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("metric_key", "val/top5_accuracy", False),
        ("weights_key", "resnet50_imagenet1k_v2", False),
        ("start_token", "reserved_special_0", False),
        ("api_key", "my-own-key-of-2026", True),
        ("password", "correct_horse_battery9", True),
        ("WANDB_KEY", HEX, True),
        ("token", f"ghp_{HEX}", True),
        ("key", "123e4567-e89b-42d3-a456-426614174000", True),
    ],
)
def test_a_name_is_no_secret(name, value, is_secret):
    for text in (f'{name} = "{value}"', f"{name}: {value}"):
        assert seems_secret("settings.py", text.encode()) == is_secret


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        ('os.environ["WANDB_API_KEY"] = "{}"', True),
        ('api_key: str = "{}"', True),
        ('api_key: str | None = "{}"', True),
        ('os.environ.setdefault("HF_TOKEN", "{}")', True),
        ('login("hf_{}")', True),
        ("export WANDB_API_KEY={}", True),
        ("tool --token {}", True),
        ('{{"Authorization": "Bearer {}"}}', True),
        ("url = 'db://me:{}@host'", True),
        ('password = "Xk9#mP2$v{:.2}@qR5!"', True),
        ('DSN = "host=db password=a{:.7} dbname=x"', True),
        ('DSN = "Server=db;PWD=a{:.7};"', True),
        ("connect(password=db2_login, port=1)", False),
        ("Give it as db://user:password@host", False),
        ('sha256 = "{}"', False),
        ('password = os.environ["DB2_PASSWORD"]', False),
        ("url = f'db://me:{{password}}@host'", False),
        ("password: ${{oc.env:DB2_PASSWORD}}", False),
    ],
)
def test_the_usual_spellings_of_a_secret(line, is_secret):
    assert seems_secret("settings.py", line.format(HEX).encode()) == is_secret


@pytest.mark.parametrize("has_git", [False, True])
def test_the_snapshot_takes_the_code_and_lists_the_rest(tmp_path, monkeypatch, has_git):
    files = {
        ".gitignore": "ignored.py\nforced.txt\n",
        "ignored.py": "",
        "forced.txt": "",
        "secrets.yaml": "",
        "table.csv": "",
        "notes/a.md": "",
        "mine.py": "x" * 100,
        "src/pkg/words.txt": "x" * 100,
        "src/pkg/large.bin": "x" * 900,
        "run/result.json": "",
        "run/code/old.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.py").symlink_to(tmp_path / "mine.py")
    if has_git:
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for name in ("ROOT", "CHECKOUT", "PROJECT"):
        monkeypatch.setattr(sources, name, tmp_path)
    monkeypatch.setattr("torchbed.utils.snapshot.imported", {})
    snapshot = take(sources.list_project(), include=["*.txt"], limit=1000)
    assert set(snapshot.files) == {"mine.py", "forced.txt", "src/pkg/words.txt"}
    assert snapshot.missed == ["src/pkg/large.bin"]
    assert snapshot.left_out == {
        ".gitignore": "not source" if has_git else "ignored",
        "ignored.py": "ignored",
        "link.py": "link",
        "notes/": "not source",
        "run/": "not source",
        "secrets.yaml": "secret",
        "src/pkg/large.bin": "size",
        "table.csv": "not source",
    }


@pytest.mark.parametrize("name", ["generated", "a.generated", "library" + ".inner" * 20])
def test_a_module_that_no_import_would_find_stays_out(tmp_path, monkeypatch, name):
    """PyTorch Geometric's layers load generated code in this way."""
    (tmp_path / "a").mkdir()
    (path := tmp_path / "a/tmp123.py").write_text("# generated")
    monkeypatch.setitem(sys.modules, name, module_from_spec(spec_from_file_location(name, path)))
    read_imported()
    assert b"# generated" not in take(sources.list_project()).files.values()


EDITOR = """
from pathlib import Path
from torchbed.engine import Callback

class Editor(Callback):
    def on_epoch_end(self, context):
        for name in ("src/torchbed/nets/mlp.py", "conf/model/mlp.yaml"):
            Path(name).write_text("edited")

    def on_evaluate(self, context):
        if context.stage == "test":
            import late
"""


@pytest.mark.slow
def test_a_snapshot_is_the_code_that_ran_and_runs_by_itself(shell, tmp_path_factory):
    copy_project(shell.folder)
    (shell.folder / "editor.py").write_text(EDITOR)
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "late").mkdir()
    for name in ("__init__.py", "words.txt"):
        (elsewhere / name).write_text(f"# {name}")
    net = shell.folder / "src/torchbed/nets/mlp.py"
    net.write_text(as_run := net.read_text() + "\nprint('the copy of the net')\n")
    git = "git init -q && git add src && git -c user.name=a -c user.email=a@b commit -qm a"
    shell.start("sh", "-c", git).succeeds()
    short = ("trainer.max_epochs=1", "logger=csv")
    sweep = ("-m", "seed=0,1,2", "callbacks.editor._target_=editor.Editor", "hydra.sweep.dir=logs")
    output = shell.python("train.py", *short, *sweep, PYTHONPATH=str(elsewhere.parent)).succeeds()
    assert "different code" not in output and net.read_text() == "edited"
    (run,) = shell.folder.glob("logs/seed-2*")
    assert (run / "code/src/torchbed/nets/mlp.py").read_text() == as_run
    assert "hidden_sizes" in (run / "code/conf/model/mlp.yaml").read_text()
    assert {path.name for path in run.glob("code/external/late/*")} == {"__init__.py", "words.txt"}
    (record,) = Run(run).starts
    assert record["git"]["dirty"] and record["threads"] == 1 and "seed=0,1,2" in record["command"]

    (shell.folder / "editor.py").unlink()
    again = ("-m", "seed=2", sweep[2], "hydra.sweep.dir=again")  # with a fork server
    assert "the copy of the net" in shell.python(run / "code/train.py", *short, *again).succeeds()
    assert result_of(next(shell.folder.glob("again/seed*")))["metrics"] == result_of(run)["metrics"]


NET = """
from pathlib import Path
from torch import nn
from lab.local import WIDTH

def net():
    table = (Path(__file__).parents[2] / "table.csv").read_text()
    print(f"version 1 {WIDTH} {table}")  # Parallel jobs' writes mix, and each argument is one.
    Path("src/lab/net.py").write_text("raise SystemExit('edited')")
    Path("conf/model/classifier.yaml").write_text("edited")
    Path(__file__).with_name("made.txt").touch()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "parallel"])
def test_a_sweep_runs_the_code_of_its_start(shell, launcher):
    copy_project(shell.folder)
    files = {"src/lab/net.py": NET, "src/lab/local.py": "WIDTH = 7", "table.csv": "a,b"}
    (shell.folder / "src/lab").mkdir()
    for name, text in (files | {".gitignore": "local.py\n/sweep/\n__pycache__"}).items():
        (shell.folder / name).write_text(text)
    shell.start("git", "init", "-q").succeeds()
    options = ("model=classifier", "model.net._target_=lab.net.net", "trainer.max_epochs=1")
    sweep = ("-m", "seed=0,1,2", f"hydra/launcher={launcher}", "hydra.sweep.dir=sweep")
    output = shell.python("train.py", *options, *sweep).succeeds()
    assert output.count("version 1 7 a,b") == 3 and "src/lab/local.py (ignored)" in output
    (code,) = shell.folder.glob("sweep/code-*")
    assert (code / "src/lab/net.py").read_text() == NET and not list(code.rglob("local.py"))
    left = [path for path in shell.folder.glob(".sweep_cache/**/*") if not path.is_dir()]
    assert [path.name for path in left] == ["made.txt"] and "beside their code" in output


def test_a_module_stands_as_it_was_imported(shell):
    (shell.folder / "mine.py").write_text(
        text := "from parts import points\n"
        "def data():\n    open(__file__, 'w').write('edited')\n    return points()\n"
    )
    options = ("data=custom", "data.train._target_=mine.data", "debug=fdr", "hydra.run.dir=run")
    assert "edited just" not in shell.train(*options).succeeds()
    assert (shell.folder / "run/code/external/mine.py").read_text() == text


@pytest.mark.slow
def test_a_yaml_file_stands_as_it_was_composed(shell):
    copy_project(shell.folder)
    as_run = (shell.folder / "conf/model/mlp.yaml").read_text()
    (shell.folder / "mine.py").write_text(
        "from torchbed.nets.mlp import MLP\nopen('conf/model/mlp.yaml', 'w').write('edited')"
    )
    options = ("model.net._target_=mine.MLP", "trainer=ddp_sim", "trainer.max_steps=1")
    shell.python("train.py", *options, "hydra.run.dir=run").succeeds()
    assert (shell.folder / "run/code/conf/model/mlp.yaml").read_text() == as_run


def test_the_requirements_are_what_is_installed(trained):
    text = (trained / "requirements.txt").read_text()
    lines = [line.partition("  #")[0] for line in text.splitlines() if not line.startswith("#")]
    pinned = {each.name: each for each in map(Requirement, lines)}
    assert {"torch", "hydra-core", "pyyaml"} <= pinned.keys() and "torchbed" not in pinned
    assert all(x.url or metadata.version(name) in x.specifier for name, x in pinned.items())


def test_packages_from_elsewhere(tmp_path, monkeypatch):
    git = {"url": "https://me:pw@host/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    folder = {"url": "file:///home/me/b", "dir_info": {"editable": True}}
    for name, origin in {"from_git-1.0": git, "Local-2.0": folder, "built-3.0+cpu": None}.items():
        (path := tmp_path / f"{name}.dist-info").mkdir()
        (path / "INSTALLER").write_text("pip")
        (path / "METADATA").write_text("Name: {}\nVersion: {}\n".format(*name.split("-")))
        if origin:
            (path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    built, from_git, local = (text := packages.requirements.__wrapped__()).splitlines()
    assert built.startswith("built==3.0  #") and local.startswith("# local==2.0")
    assert from_git == "from-git @ git+https://host/a.git@abc"
    assert packages.versions(text) == {
        "built": "3.0+cpu",
        "from-git": from_git[11:],
        "local": "2.0",
    }


@given(st.sampled_from([torch.bool, torch.long, torch.bfloat16, torch.cfloat]), st.integers(0, 23))
def test_one_changed_value_changes_the_datas_checksum(dtype, place):
    def checksum(values):
        dataset = Subset(
            TensorDataset(values.view(4, 6).T, torch.zeros(()).expand(6)), np.arange(6)
        )
        return fingerprint(Data(DataLoader(dataset)), {})

    values = torch.zeros(24, dtype=dtype)
    before = checksum(values)
    assert before == checksum(values.clone())
    values[place] = 1
    assert before != checksum(values)
