"""`trainer=fsdp_sim` from the command line, and its runs in every other command."""

from pathlib import Path

import pytest
import torch
from experiments import CASES, WITHOUT_FORWARD, Job, prepare
from harness import (
    Shell,
    assert_identical,
    assert_same_run,
    checkpoint_of,
    logs_in,
    result_of,
    rows_of,
    summary_of,
)

import torchbed
from docs import blocks_of, run_python

RUN = (
    *("seed=0", "logger=csv", "~callbacks.provenance", "model/optimizer=sgd"),
    *("model.net.hidden_sizes=[9,9]", "trainer.max_epochs=2", "trainer.limit_train_batches=4"),
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One command in one process, and sharded. Tests must not change them."""
    with Shell(folder := tmp_path_factory.mktemp("runs")) as shell:
        shell.train(*RUN, "hydra.run.dir=alone").succeeds()
        output = shell.train(*RUN, "trainer=fsdp_sim", "hydra.run.dir=sharded").succeeds()
    assert output.count("Sharded over 2 ranks") == 1 and "Warning" not in output
    return folder / "alone", folder / "sharded"


def test_the_command_gives_the_numbers_and_the_messages_of_one_process(runs):
    alone, sharded = map(result_of, runs)
    assert sharded["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)
    assert [checkpoint_of(run)["format_version"] for run in runs] == [1, 2]
    lines = [len((run / "train.log").read_text().splitlines()) for run in runs]
    assert lines[1] <= lines[0] + 2  # torch's distributed checkpoints log every call


def test_one_process_scores_predicts_exports_and_loads_it(shell, runs):
    job, (alone, sharded) = Job(shell, 1), runs
    assert "Sharded" not in shell.eval(f"ckpt_path={sharded}", "hydra.run.dir=out").succeeds()
    scores = result_of(shell.folder / "out")["metrics"]
    assert scores == pytest.approx({x: result_of(sharded)["metrics"][x] for x in scores}, abs=1e-6)
    shell.eval(f"ckpt_path={sharded}", "mode=predict", "hydra.run.dir=predicted").succeeds()
    assert len(rows_of(shell.folder / "predicted/predictions.csv")) == 359
    task, inputs = torchbed.load(sharded), torch.rand(2, 1, 8, 8)
    assert_identical(dict(task.state_dict()), dict(checkpoint_of(sharded, "best")["state_dict"]))
    torch.testing.assert_close(task(inputs), torchbed.load(alone)(inputs), rtol=0, atol=1e-5)
    outputs = [job.export(run).module()(inputs) for run in runs]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)


def test_the_pages_script_writes_one_file(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script,) = blocks_of(Path(__file__).parents[1] / "README.md", "python")
    run_python(script, {"(RUN)": f"({str(runs[1])!r})"})
    assert_identical(dict(torch.load("weights.pt")), checkpoint_of(runs[1], "best")["state_dict"])


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1])
def test_sharded_ranks_score_and_predict_either_format(shell, runs, index):
    for name, options in {"one": (), "three": ("trainer=fsdp_sim", "trainer.devices=3")}.items():
        for mode in ("test", "predict"):
            where = f"ckpt_path={runs[index]}", f"hydra.run.dir={name}-{mode}"
            output = shell.eval(*where, f"mode={mode}", *options).succeeds()
            assert ("Sharded over 3" in output) == bool(options)
    one, three = (result_of(shell.folder / f"{x}-test")["metrics"] for x in ("one", "three"))
    assert three == pytest.approx(one, abs=1e-6)
    one, three = (rows_of(shell.folder / f"{x}-predict/predictions.csv") for x in ("one", "three"))
    assert [[*row.values()][:2] for row in one] == [[*row.values()][:2] for row in three]


@pytest.mark.slow
def test_a_sweep_shards_each_job_and_finds_it_finished(shell, runs):
    command = ("-m", *RUN[1:], "trainer=fsdp_sim", "seed=0,1", "hydra.sweep.dir=sweep")
    shell.train(*command).succeeds()
    assert logs_in(shell.folder).count("Sharded over") == 2
    assert_same_run(runs[1], next(shell.folder.glob("sweep/seed-0*")))
    assert [row["n"] for row in summary_of(shell.folder / "sweep")] == ["2"]
    assert shell.train(*command).succeeds().count("finished already") == 2
    assert logs_in(shell.folder).count("Sharded over") == 2


@pytest.mark.slow
def test_the_command_continues_a_run_under_another_strategy(shell, runs):
    run = shell.folder / "run"
    shell.train(*RUN, "trainer.max_steps=3", "trainer=fsdp_sim", "hydra.run.dir=run").succeeds()
    shell.train("ckpt_path=run", "trainer=ddp_sim", "trainer.max_steps=6").succeeds()
    assert checkpoint_of(run)["format_version"] == 1
    last = ("trainer=fsdp_sim", "trainer.devices=3", "trainer.max_steps=null")
    assert "Sharded over 3" in shell.train("ckpt_path=run", *last).succeeds()
    weights = [checkpoint_of(each)["state_dict"] for each in (run, runs[0])]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in CASES if not x.startswith(("fashion", "resnet"))])
def test_an_experiment_continues_and_opens_in_one_process(shell, name):
    job, options = Job(shell, 2), prepare(shell.folder, name)
    options += ["trainer.accelerator=cpu", "trainer.strategy=fsdp"]
    if name == "wgan":  # for its gradient penalty
        options.append("trainer.blocks=[]")
    continued = job.stop_and_continue("broken", *options)
    assert_same_run(job.train("unbroken", *options), continued)
    assert checkpoint_of(continued)["format_version"] == 2
    assert name in WITHOUT_FORWARD or Job(shell, 1).predict(continued)
