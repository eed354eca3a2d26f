"""`hydra.launcher.wait=false`, on a real Slurm."""

import re
import sys

import pytest
from harness import assert_same_run, contents_of, copy_project, result_of, summary_of, wait_until
from test_cluster import slurm  # noqa: F401

pytest.importorskip("submitit")

DETACHED = ("-m", "hydra/launcher=slurm", "hydra.launcher.wait=false")
RUN = ("model._target_=parts.Tripwire", "trainer.max_epochs=2", "logger=csv")


@pytest.mark.slow
def test_a_grid_is_submitted_and_later_commands_complete_it(shell, slurm):  # noqa: F811
    copy_project(shell.folder)
    held = "+hydra.launcher.additional_parameters.hold=true"

    def command(*typed, code=0, **env):
        program = (*slurm.prefix, sys.executable, "train.py", *DETACHED, *RUN, held)
        output = shell.start(*program, "hydra.sweep.dir=sweep", *typed, **env).exits(code)
        return dict(re.findall(r"(?m)^seed=(\d)  (\w+)", output)), output

    def run_to_end(job):
        slurm.ask("scontrol", "release", job)
        wait_until(lambda: job not in slurm.ask("squeue", "-hr", "-o", "%i").split())

    states, _ = command("seed=0,1,2", TRIP="train:30:0:raise")
    assert states == {"0": "queued", "1": "queued", "2": "queued"}
    first, second, third = sorted(slurm.ask("squeue", "-hr", "-o", "%i").split())
    waiting = (*slurm.prefix, sys.executable, "train.py", "-m", "hydra.sweep.dir=sweep", "seed=0,1")
    shell.start(*waiting).is_refused("Slurm still has 3 job(s)")

    # The first job fails, the second finishes, and the third is cancelled. They run the old code.
    code = (file := shell.folder / "src/torchbed/engine/update.py").read_text()
    file.write_text("raise SystemExit")
    run_to_end(first)
    run_to_end(second)
    file.write_text(code)
    slurm.ask("scancel", third)
    finished = contents_of(next(shell.folder.glob("sweep/seed-1*")))
    states, output = command("seed=0,1,2", code=1)
    assert states == {"0": "failed", "1": "finished", "2": "queued"} and "own bug" in output
    assert "ended without a result" in output and "Submitted 1 job(s)" in output
    assert [(row["n"], row["failed"]) for row in summary_of(shell.folder / "sweep")] == [("1", "1")]

    states, output = command("seed=0,1,2", "hydra.launcher.retry_failed=true")
    assert states == {"0": "queued", "1": "finished", "2": "queued"} and "Submitted 1 job" in output
    slurm.ask("scontrol", "release", ",".join(slurm.jobs()))
    wait_until(lambda: not slurm.jobs())
    (shell.folder / "conf/model/mlp.yaml").write_text(
        (shell.folder / "conf/model/mlp.yaml").read_text() + "\n"
    )
    states, output = command("seed=0,1,2")
    assert set(states.values()) == {"finished"} and "conf/model/mlp.yaml changed" in output
    assert summary_of(shell.folder / "sweep")[0]["n"] == "3" and not slurm.jobs()
    assert contents_of(next(shell.folder.glob("sweep/seed-1*"))) == finished
    assert not (shell.folder / ".sweep_cache").exists()
    shell.train(*RUN, "seed=0", "hydra.run.dir=unbroken").succeeds()
    (retried,) = shell.folder.glob("sweep/seed-0*")
    assert result_of(retried)["status"] == "finished"
    assert_same_run(shell.folder / "unbroken", retried)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ((*DETACHED, "seed=0,1"), "hydra.sweep.dir=logs/NAME"),
        ((*DETACHED, "hparams_search=optuna", "hydra.sweep.dir=sweep"), "Only a grid"),
        (("-m", "+hydra.launcher.wait=false", "seed=0,1"), "goes with hydra/launcher=slurm"),
    ],
)
def test_what_cannot_go_on_alone_is_refused(shell, typed, words):
    shell.train(*typed).is_refused(words)
    assert not list(shell.folder.iterdir())


def test_nothing_is_submitted_while_slurm_cannot_be_asked(shell):
    (record := shell.folder / "sweep/.submitit/queue.json").parent.mkdir(parents=True)
    record.write_text('{"ids": {"job": "7"}, "code": {"job": ""}}')
    shell.train("-m", "seed=0,1", "hydra.sweep.dir=sweep", PATH="").is_refused(
        "Could not ask Slurm"
    )
