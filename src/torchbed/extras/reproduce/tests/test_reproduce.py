"""`torchbed-reproduce`."""

import json
import os
import shutil
import signal

import pytest
import torch
import yaml
from harness import ROOT, assert_identical, checkpoint_of, contents_of, result_of, rows_of
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from released import check_out

from torchbed import Run
from torchbed.extras.reproduce import settings, verdict
from torchbed.extras.reproduce.code import current_project
from torchbed.extras.reproduce.history import Point, read_history
from torchbed.utils.errors import UsageError

MINE = """
import torch
from torch.utils.data import TensorDataset
from torchbed.tasks.classifier import Classifier

def points(path):
    values = torch.load(path)
    return TensorDataset(values, (values.sum(1) > 0).long())

class Mine(Classifier):
    def __init__(self, password=None, notes=None, **options):
        super().__init__(**options)
        if notes:
            with open(notes, "a") as file:
                file.write("built")
        assert password in (None, "swordfish")

    def training_step(self, batch):
        output = super().training_step(batch)
        output["loss"] = output["loss"] * (1.0 if self.progress.step < 6 else LATER)
        return output

LATER = 1.0
"""
OWN = (
    *("model._target_=mine.Mine", "model.net.dropout=0.2", "model/scheduler=cosine", "data=custom"),
    *("data.train._target_=mine.points", "data.train.path=points.pt", "data.batch_size=10"),
    *("trainer.log_every_n_steps=2", "hydra.run.dir=run", "trusted_targets=[torchbed,torch,mine]"),
)


@pytest.fixture
def project(shell):
    (shell.folder / "mine.py").write_text(MINE)
    torch.save(torch.randn(100, 3, generator=torch.manual_seed(0)), shell.folder / "points.pt")
    return shell.folder


@pytest.fixture
def run(shell, trained):
    return shutil.copytree(trained, shell.folder / "run")


def edit_record(run, **entries):
    record = json.loads((run / "provenance.json").read_text())
    (run / "provenance.json").write_text(json.dumps(record | entries))


def test_the_default_run_is_reproduced_and_stays_as_it_was(shell, run):
    before = contents_of(run)
    output = shell.reproduce("run", "--output", "again").succeeds()
    assert "This runs the code in run/code" in output and "Warning" not in output
    assert contents_of(run) == before
    again = shell.folder / "again"
    assert_identical(checkpoint_of(run)["state_dict"], checkpoint_of(again)["state_dict"])
    assert rows_of(run / "metrics.csv") == rows_of(again / "metrics.csv")
    assert shell.report(".", "--paths").succeeds().split() == ["run"]


@pytest.mark.slow
def test_edited_code_and_edited_data(shell, project):
    secret = ("model.password=${oc.env:MY_PASSWORD}", "+my-lr=0.01", "model.optimizer.lr=${my-lr}")
    env = {"MY_PASSWORD": "swordfish"}
    notes = "model.notes=${hydra:run.dir}/notes.txt"
    shell.train(*OWN, *secret, notes, "trainer.max_epochs=2", **env).succeeds()
    (project / "mine.py").write_text(MINE.replace("LATER = 1.0", "LATER = 1.001"))
    shell.reproduce("run").is_refused("MY_PASSWORD", code=2)
    shell.reproduce("run", **env).succeeds()
    assert (project / "run/notes.txt").read_text() == "built"

    output = shell.reproduce("run", "--current-code", "--steps", "9", "-o", "a", **env).exits(1)
    assert "first difference is at step 8" in output and "code differs: external/mine.py" in output
    assert result_of(project / "a")["global_step"] == 9  # the first epoch's end

    torch.save(torch.load(project / "points.pt").flip(0), project / "other.pt")
    requirements = project / "run/requirements.txt"
    requirements.write_text(requirements.read_text().replace("\nnumpy==", "\nnumpy==0."))
    edit_record(project / "run", hardware={"device": "cpu", "cpu_instructions": "SSE"})
    output = shell.reproduce("run", "data.train.path=other.pt", "-o", "b", **env).exits(1)
    for words in ("at step 2:", "the train split", "numpy was 0.", "cpu_instructions was SSE"):
        assert words in output


@pytest.mark.slow
def test_a_branch_of_a_run_whose_settings_code_and_processes_changed(shell, project):
    stop = ("callbacks.stop._target_=parts.SignalAt", "callbacks.stop.steps=[13]")
    trust = "trusted_targets=[torchbed,torch,mine,parts]"
    shell.train(*OWN, *stop, trust, "trainer.max_epochs=3").exits(128 + signal.SIGTERM)
    (project / "mine.py").write_text(MINE.replace("LATER = 1.0", "LATER = 2.00"))
    shell.train("ckpt_path=run", trust, "model.optimizer.lr=0.01", "trainer=ddp_sim").succeeds()
    seconds = checkpoint_of(project / "run")["state"]["progress"]["seconds"] + 0.3
    longer = ("model/scheduler=step", "trainer.max_epochs=100000", f"trainer.max_time={seconds}")
    alone = ("trainer=cpu", "~callbacks.early_stopping", "hydra.run.dir=branch")
    shell.train("ckpt_path=run", trust, *longer, *alone).succeeds()
    (project / "mine.py").unlink()
    output = shell.reproduce("branch").succeeds()
    assert "from step 13 to 27, on 2 process(es)" in output and "Start 3 of 3" in output
    os.rename(project / "run", project / "moved")
    shell.reproduce("branch").is_refused("begins at step 27", "moved", code=2)


@pytest.mark.slow
def test_a_run_of_the_first_release(shell):
    check_out("024a37d", shell.folder / "release")
    options = ("trainer.max_epochs=2", "model.net.dropout=0.1", "logger=csv", "hydra.run.dir=run")
    shell.python("release/train.py", *options, PYTHONPATH="release/src").succeeds()
    shutil.rmtree(shell.folder / "release")
    assert "digits.csv.gz" in shell.reproduce("run").succeeds()


@pytest.mark.slow
def test_a_live_sharded_run(shell):
    endless = ("trainer.max_epochs=5000", "~callbacks.early_stopping", "hydra.run.dir=run")
    live = shell.train("trainer=fsdp_sim", "model.net.hidden_sizes=[8,8]", *endless)
    live.await_file(shell.folder / "run/checkpoints/best.ckpt")
    assert "Reproduced as far as it got" in shell.reproduce("run").succeeds()
    assert live.poll() is None


@pytest.mark.slow
def test_a_training_that_fails_is_not_said_to_differ(shell, project):
    shell.train(*OWN, "trainer.max_epochs=1").succeeds()
    (project / "points.pt").unlink()
    assert "could not be checked" in shell.reproduce("run", "-o", "again").exits(2)


def test_the_current_code_is_the_checkout_that_one_is_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert current_project() == ROOT
    (tmp_path / "src/torchbed").mkdir(parents=True)
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path / "src")
    assert current_project() == tmp_path


def test_a_start_that_a_kill_undid_is_left_out(run):
    (first,) = Run(run).starts
    points = [(0, "epoch"), (20, "epoch"), (20, "epoch"), (30, "update"), (30, "validation")]
    later = [first | {"first_step": step, "first_after": event} for step, event in points]
    edit_record(run, continued=[each | {"threads": n} for n, each in enumerate(later)])
    starts = read_history(Run(run), None)
    assert [start.record["threads"] for start in starts] == [0, 2, 3, 4]
    assert [start.end for start in starts] == [(20, 2), (30, 0), (30, 1), None]
    assert [start.end for start in read_history(Run(run), Point(25, 0))] == [(20, 2), (25, 0)]


def change_weight(run):
    saved = checkpoint_of(run, "best")
    weight = saved["state_dict"]["net.head.bias"]
    weight[0] = weight[0].nextafter(weight[0] + 1)
    (run / "checkpoints/best.ckpt").unlink()  # a hard link
    torch.save(saved, run / "checkpoints/best.ckpt")


def change_score(run):
    result = result_of(run)
    result["metrics"]["test/acc"] += 1e-15
    (run / "result.json").write_text(json.dumps(result))


def drop_row(run):
    lines = (run / "metrics.csv").read_text().splitlines(keepends=True)
    (run / "metrics.csv").write_text("".join(line for line in lines if not line.startswith("40,")))


@pytest.mark.parametrize(
    ("change", "words"),
    [(change_weight, "net.head.bias"), (change_score, "test/acc"), (drop_row, "step 40")],
)
def test_the_least_difference_counts(trained, run, change, words):
    original = verdict.Evidence.of(Run(trained), None, [])
    assert verdict.differences(original, Run(run)) == []
    change(run)
    (line,) = verdict.differences(original, Run(run))
    assert words in line


def test_what_cannot_be_reproduced_says_why(shell, run):
    shell.reproduce("run", "--steps", "5").is_refused("first row is at step 20", code=2)
    only_rates = ("--steps", "30", "--ignore", "train/*", "--ignore", "val/*", "--ignore", "test/*")
    shell.reproduce("run", *only_rates).is_refused("nothing to compare", code=2)
    shell.reproduce("run", "--output", "run/inner").is_refused("inside the run", code=2)
    shell.reproduce("run", "data.batchsize=3").is_refused("Did you mean data.batch_size", code=2)
    shutil.rmtree(run / "code")
    shell.reproduce("run").is_refused("--current-code", code=2)

    config = yaml.safe_load((run / "config.yaml").read_text())
    changes = ["model.optimizer.lr=0.1 until step 20"]
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"changes": changes}))
    with pytest.raises(UsageError, match="was edited"):
        read_history(Run(run), None)
    (record,) = Run(run).starts
    del record["config"]  # as the first release wrote it
    (run / "provenance.json").write_text(json.dumps(record))
    with pytest.raises(UsageError, match=r"lr=0\.1 until step 20"):
        read_history(Run(run), None)


VALUES = st.text("1e3.:\\${}' é\n") | st.floats(allow_nan=False) | st.integers() | st.none()


@given(st.dictionaries(st.sampled_from(["a", "1", 1]), VALUES | st.lists(VALUES, max_size=2)))
def test_hydra_reads_back_the_values_that_were_stored(values):
    text = settings.as_primary_config({"paths": {}, "model": values}, chdir=False)
    if not {1, "1"} <= values.keys():  # OmegaConf takes no such pair
        assert OmegaConf.to_container(OmegaConf.create(text).model, resolve=True) == values
