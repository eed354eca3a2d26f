"""Code and data change over the weeks of a paper. Tables and evaluations say what ran."""

import json
import random
import shutil

import kinds
import pytest
from harness import copy_project, need_extra, report_rows, result_of, rows_of, summary_of
from released import check_out

from torchbed.app.version import Version
from torchbed.utils.code_hashes import hash_code

NET = """
from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, inputs):
        from scaling import scale

        return super().forward(scale(inputs.flatten(1)))
"""
DATA = """
import torch


def load(path="rows.txt", noise=0):
    rows = torch.tensor([float(line) for line in open(path)])
    return torch.utils.data.TensorDataset(rows[:, None] + noise(len(rows)), (rows > 0).long())


def plain(**options):
    return load(noise=lambda size: 0, **options)


def noisy():
    return load(noise=lambda size: torch.randn(size, 1))
"""
FAST = ("logger=csv", "trainer.max_epochs=1")
MINE = (*FAST, "model=classifier", "model.net._target_=mine.Net", "model.optimizer.lr=0.01")
TRUST = "trusted_targets=[torchbed,torch.optim,mine]"


def write_net(folder, body="return inputs", name="scaling"):
    (folder / "mine.py").write_text(NET)
    (folder / f"{name}.py").write_text(f"def scale(inputs):\n    {body}\n")
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)


def write_rows(path, size=60, seed=0):
    generator = random.Random(seed)
    path.write_text("\n".join(str(generator.gauss(0, 1)) for _ in range(size)))
    (path.parent / "mine.py").write_text(DATA)


def test_a_hash_follows_what_the_code_does_through_its_imports(tmp_path):
    (tmp_path / "lab").mkdir()
    files = {
        "lab/__init__.py": "from lab import other",
        "lab/net.py": "import torch\nfrom . import layers\nclass Net:\n    size = 1",
        "lab/layers.py": "def block():\n    from .more import *\n    return 1",
        "lab/more.py": "",
        "lab/other.py": "",
    }

    def hashes(**edits):
        for name, text in files.items():
            (tmp_path / name).write_text(edits.get(name[4:-3], text))
        return hash_code(["lab.net.Net"], [tmp_path])

    assert list(first := hashes()) == ["lab/layers.py", "lab/more.py", "lab/net.py"]
    commented = '"""Nets."""\nimport torch  # ok\n\nfrom . import (layers,)\n'
    commented += 'class Net:\n\t"Doc"\n\tsize = 1'
    assert hashes(net=commented, other="x = 1") == first
    for size in ("2", "1.0", "True", "'1'", "-1"):
        assert hashes(net=files["lab/net.py"][:-1] + size) != first
    assert hashes(more="x = 1")["lab/more.py"] != first["lab/more.py"]


@pytest.mark.slow
def test_seeds_on_other_code_get_their_own_row_and_a_rerun_replaces_its_seed(shell):
    sweep = (*MINE, "-m", "hydra.sweep.dir=logs/grid")
    write_net(shell.folder, "return inputs * 0.001")
    shell.train(*sweep, "seed=0").succeeds()
    write_net(shell.folder, "return inputs * 0.001  # A comment.")
    write_net(shell.folder, "return 1", name="unrelated")
    assert "other code" not in shell.train(*sweep, "seed=0,1").succeeds()
    assert [row["n"] for row in summary_of(shell.folder / "logs/grid")] == ["2"]

    write_net(shell.folder)
    output = shell.train(*sweep, "seed=0,1,2").succeeds()
    assert "2 finished run(s) here ran other code or data: scaling.py" in output
    assert "code_version 2 differs from 1 in scaling.py" in output
    rows = summary_of(shell.folder / "logs/grid")
    assert [(row["code_version"], row["n"]) for row in rows] == [("2", "1"), ("1", "2")]

    def counts(*options):
        shell.report("logs", *options).succeeds()
        return [row["n"] for row in rows_of(shell.folder / "logs/summary.csv")]

    shell.train(*MINE, "seed=0", "hydra.run.dir=logs/again").succeeds()
    assert counts() == ["2", "1"] and counts("--keep-replaced") == ["2", "2"]
    assert counts("--where", "code_version=1") == ["2"] and counts("--pool") == ["3"]
    assert "pooled, by --pool" in (shell.folder / "logs/summary.md").read_text()


@pytest.mark.slow
def test_an_update_of_the_template_splits_nothing_and_an_edit_of_its_net_does(shell):
    copy_project(shell.folder)

    def train(seed, *edited):
        for name in edited:
            with (shell.folder / "src/torchbed" / name).open("a") as file:
                file.write(f"\nEDIT = {seed}\n")
        shell.python("train.py", *FAST, f"seed={seed}", PYTHONPATH="src").succeeds()
        return sorted(len(row.finished) for row in report_rows(shell.folder / "logs"))

    assert train(0) == [1] and train(1, "engine/fit.py", "tasks/classifier.py") == [2]
    assert "update of the template, which changed torchbed/tasks" in shell.report().succeeds()
    assert train(2, "nets/mlp.py") == [1, 2]


@pytest.mark.parametrize(
    "data",
    [
        ("data.train._target_=mine.plain", "+data.train.path=rows.txt"),
        ("data.train._target_=mine.plain",),
        ("data.train._target_=mine.plain", "data.val._target_=mine.plain"),
    ],
)
def test_seeds_on_other_data_get_their_own_row_and_are_not_paired(shell, data):
    for seed, size in enumerate([60, 60, 63]):
        write_rows(shell.folder / "rows.txt", size)
        shell.train(*FAST, "data=custom", *data, f"seed={seed}").succeeds()
    assert sorted(len(row.finished) for row in report_rows(shell.folder / "logs")) == [1, 2]
    assert "data_version 2 differs from 1 in" in shell.report("--compare").succeeds()
    rows = rows_of(shell.folder / "logs/comparison.csv")
    assert [row["val/acc_difference"] for row in rows] == ["", ""]


def test_data_that_each_seed_draws_for_itself_is_pooled(shell):
    write_rows(shell.folder / "rows.txt")
    data = ("data=custom", "data.train._target_=mine.noisy")
    shell.train(*FAST, *data, "-m", "seed=0,1", "hydra.sweep.dir=grid").succeeds()
    assert [row["n"] for row in summary_of(shell.folder / "grid")] == ["2"]


def test_a_comparison_pairs_the_splits_that_are_the_same(shell):
    grid = ("-m", "seed=0,1", "data.val_fraction=0.1,0.2", "data.flip=true", "hydra.sweep.dir=grid")
    shell.train(*FAST, *grid).succeeds()
    shell.report("grid", "--compare").succeeds()
    _, row = rows_of(shell.folder / "grid/comparison.csv")
    assert (row["val/acc_pairs"], row["test/acc_pairs"]) == ("", "2")


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_branch_on_other_validation_data_finds_its_own_best(shell, is_moved):
    write_rows(shell.folder / "rows.txt")
    write_rows(shell.folder / "other.txt", seed=0 if is_moved else 1)
    data = ("data=custom", "data.train._target_=mine.plain", "data.val._target_=mine.plain")
    data += ("+data.val.path=rows.txt", "optimized_metric=val/acc", "model.optimizer.lr=0.1")
    shell.train("logger=csv", *data, "seed=0", "hydra.run.dir=a").succeeds()
    typed = ("ckpt_path=a", TRUST, "data.val.path=other.txt", "trainer.max_epochs=30")
    output = shell.train(*typed, "hydra.run.dir=b").succeeds()
    first, branch = (result_of(shell.folder / name) for name in "ab")
    assert ("start anew" in output) == (branch["best_step"] > first["global_step"]) != is_moved


def test_a_run_that_was_resumed_after_an_edit_stands_apart(shell):
    write_net(shell.folder, "return inputs * 0.5")
    shell.train(*MINE, "seed=0", "hydra.run.dir=logs/a").succeeds()
    write_net(shell.folder)
    for seed, name in enumerate("ab"):
        longer = (*MINE, "trainer.max_epochs=2", f"seed={seed}", f"hydra.run.dir=logs/{name}")
        output = shell.train(*longer).succeeds()
        assert ("scaling.py changed" in output) == ("start anew" in output) == (name == "a")
    assert len(report_rows(shell.folder / "logs")) == 2
    write_net(shell.folder, "return inputs * 1")
    assert "anew" not in shell.train("ckpt_path=logs/b", TRUST, "trainer.max_epochs=3").succeeds()


def test_runs_from_other_first_weights_at_one_path_stand_apart(shell, trained):
    shutil.copytree(trained, shell.folder / "first")
    for seed in range(3):
        name = "best" if seed < 2 else "epoch_000-step_000020"
        (best := shell.folder / "first/checkpoints/best.ckpt").unlink()
        shutil.copy(trained / f"checkpoints/{name}.ckpt", best)
        shell.train(*FAST, "weights_path=first", f"seed={seed}").succeeds()
    assert sorted(len(row.finished) for row in report_rows(shell.folder / "logs")) == [1, 2]


def test_an_edit_in_a_folder_shows_although_the_sizes_stay(tmp_path):
    config = {"data": {"val": {"root": str(tmp_path)}}}
    (tmp_path / "label.txt").write_text("0")
    before = Version.now(config)
    (tmp_path / "label.txt").write_text("1")
    assert before.changed_data(Version.now(config)) == ["data.val.root"]


@pytest.mark.parametrize("snapshot", ["true", "false"])
def test_an_evaluation_through_changed_code_must_give_the_runs_validation_score(shell, snapshot):
    write_net(shell.folder)
    typed = (*MINE, "seed=0", "test=false", f"callbacks.provenance.snapshot={snapshot}")
    shell.train(*typed, "hydra.run.dir=run").succeeds()

    def evaluate(*options):
        return shell.eval("ckpt_path=run", TRUST, *options, "hydra.run.dir=out")

    assert "changed" not in evaluate().succeeds()
    right = result_of(shell.folder / "out")["metrics"]
    write_net(shell.folder, "return inputs * 1")
    assert "scaling.py changed since the training, but" in evaluate().succeeds()
    assert result_of(shell.folder / "out")["metrics"] == right

    write_net(shell.folder, "return inputs * (inputs < 0.5)")
    own = "python run/code/eval.py" if snapshot == "true" else "restore those files"
    for mode in ("test", "validate", "predict"):
        evaluate(f"mode={mode}").is_refused("scaling.py", "val/", own, "accept_changed_code=true")
    assert "scaling.py changed" in evaluate("accept_changed_code=true").succeeds()
    assert result_of(shell.folder / "out")["metrics"] != right
    if snapshot == "true":
        shell.python("run/code/eval.py", "ckpt_path=run", TRUST, "hydra.run.dir=own").succeeds()
        assert result_of(shell.folder / "own")["metrics"] == right


def test_changed_code_is_refused_for_weights_that_were_never_scored(shell):
    write_net(shell.folder)
    shell.train(*MINE, "test=false", "data.val_fraction=0", "hydra.run.dir=run").succeeds()
    write_net(shell.folder, "return inputs * 1")
    shell.eval("ckpt_path=run", TRUST).is_refused("scaling.py", "no score")


def test_a_drift_message_names_what_differs(shell, trained):
    def cause(run, *options):
        output = shell.eval(f"ckpt_path={run}", *options).succeeds()
        return output.partition("What differs: ")[2].partition(".\n")[0]

    assert cause(trained) == ""
    limited = cause(trained, "trainer.limit_test_batches=1")
    assert limited == "the settings (trainer.limit_test_batches)"
    write_rows(shell.folder / "rows.txt")
    data = ("data=custom", "data.train._target_=mine.plain", "data.test._target_=mine.plain")
    shell.train(*FAST, *data, "data.val_fraction=0", "hydra.run.dir=run").succeeds()
    write_rows(shell.folder / "rows.txt", seed=1)
    assert cause("run", TRUST) == "the data (the train split, the test split)"
    shell.eval(f"ckpt_path={trained}", "data.split_seed=1").is_refused("trained on")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kinds.Table, kinds.Images])
@pytest.mark.parametrize("case", ["plain", "copies", "groups", "limit"])
def test_a_released_run_keeps_its_scores_and_pools_only_with_runs_on_its_split(shell, kind, case):
    need_extra("report")
    if (kind, case) == (kinds.Images, "groups"):
        pytest.skip("That release had no groups of images.")
    check_out("d4d9e36", shell.folder / "release")
    generator = random.Random(0)
    samples = [(n, generator.randrange(2), generator.randrange(12)) for n in range(120)]
    kind(shell.folder).build(samples := samples * (1 + (case == "copies")))
    data = ["data=table", "data.path=a.csv", "data.target=y", "data.numeric=[x]"]
    data = data if kind is kinds.Table else ["data=image_folder", "data.root=images"]
    typed = [*FAST, *data, "data.batch_size=4", *["data.image_size=2"] * (kind is kinds.Images)]
    typed += {"groups": ["data.group=g"], "limit": ["trainer.limit_test_batches=2"]}.get(case, [])
    released = ("release/train.py", *typed, "seed=0", "hydra.run.dir=logs/old")
    shell.python(*released, PYTHONPATH="release/src").succeeds()
    scores = result_of(shell.folder / "logs/old")["metrics"]

    def evaluated(*options):
        shell.eval(*options, "hydra.run.dir=out").succeeds()
        return result_of(shell.folder / "out")["metrics"].items()

    assert evaluated("ckpt_path=logs/old") <= scores.items()
    assert evaluated("ckpt_path=logs/old", "mode=validate") <= scores.items()
    shell.train(*typed, "seed=1", "hydra.run.dir=logs/new").succeeds()
    assert len(report_rows(shell.folder / "logs")) == (1 if case == "plain" else 2)

    # Once it has been resumed, it knows its samples. Until then, changed data is refused.
    shell.train("ckpt_path=logs/old", "hydra.run.dir=resumed").succeeds()
    assert result_of(shell.folder / "resumed")["metrics"] == scores
    kind(shell.folder).build([*samples, (200, 0, 0), (201, 1, 1)])
    shell.eval("ckpt_path=logs/old").exits(1)
    if case in ("plain", "limit"):
        assert evaluated("ckpt_path=resumed/checkpoints/last.ckpt") <= scores.items()
    assert json.loads((shell.folder / "logs/old/result.json").read_text())["metrics"] == scores


def test_a_test_file_must_have_each_class_that_an_added_metric_needs(shell):
    kinds.Table(shell.folder).build([(n, n % 3, 0) for n in range(60)])
    (shell.folder / "b.csv").write_text("x,y\n100,c0\n101,c1\n")
    data = ("data=table", "data.path=a.csv", "data.target=y", "data.numeric=[x]", "data.ignore=[g]")
    shell.train(*FAST, *data, "hydra.run.dir=run").succeeds()
    typed = ("ckpt_path=run", "data.test_path=b.csv")
    shell.eval(*typed, "model/metrics=auroc").is_refused("class c2", "model.metrics.auroc")


def test_a_branch_from_mid_epoch_forgets_the_best_of_other_validation_data(shell):
    write_rows(shell.folder / "rows.txt", 200)
    write_rows(shell.folder / "other.txt", seed=1)
    data = ("data=custom", "data.train._target_=mine.plain", "data.val._target_=mine.plain")
    shell.train("logger=csv", *data, "trainer.max_steps=6", "hydra.run.dir=a").succeeds()
    typed = ("ckpt_path=a", TRUST, "+data.val.path=other.txt", "trainer.max_steps=8")
    assert "start anew" in shell.train(*typed, "hydra.run.dir=b").succeeds()
    assert [path.name for path in shell.folder.glob("b/checkpoints/epoch*")] == [
        "epoch_001-step_000008.ckpt"
    ]
