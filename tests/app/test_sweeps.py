"""Grids."""

import os
import re
import signal
import time
import warnings

import pytest
from harness import (
    ROOT,
    assert_same_run,
    checkpoint_of,
    contents_of,
    logs_in,
    need_extra,
    result_of,
    summary_of,
    wait_until,
)
from hypothesis import given
from hypothesis import strategies as st

from torchbed import Run, migrate
from torchbed.app.sweep import folder_name
from torchbed.engine import Callback

SWEEP = ("-m", "trainer.max_epochs=2", "hydra.sweep.dir=sweep")
TRIPPED = "model._target_=parts.Tripwire"


def jobs(shell, pattern="*"):
    return sorted(path.parent for path in shell.folder.glob(f"sweep/{pattern}/result.json"))


def statuses(shell):
    return [result_of(job)["status"] for job in jobs(shell)]


@pytest.mark.slow
def test_three_seeds_under_ddp(shell):
    shell.python(
        ROOT / "train.py", "-m", "trainer=ddp_sim", "seed=0,1,2", "trainer.max_epochs=2"
    ).succeeds()
    (sweep,) = shell.folder.glob("logs/train/*")
    runs = sorted(path.parent for path in sweep.glob("*/config.yaml"))
    assert [result_of(run)["seed"] for run in runs] == [0, 1, 2]
    assert all(len(checkpoint_of(run, "best")["ranks"]) == 2 for run in runs)
    assert summary_of(sweep)[0]["n"] == "3" and (sweep / "curves.png").exists()
    assert not shell.commands[-1].processes()


def test_zip_pairs_values_in_order_and_crosses_the_pairs_with_the_rest(shell):
    pairs = ("model/optimizer=sgd,adam", "seed=0,1", "model.optimizer.lr=0.1,0.01", "debug=fdr")
    shell.train(*SWEEP, *pairs, "hydra.sweeper.zip=[model.optimizer.lr,model/optimizer]").succeeds()
    configs = [Run(job).config for job in jobs(shell)]
    found = [
        (x["choices"]["model/optimizer"], x["model"]["optimizer"]["lr"], x["seed"]) for x in configs
    ]
    assert sorted(found) == [("adam", 0.01, 0), ("adam", 0.01, 1), ("sgd", 0.1, 0), ("sgd", 0.1, 1)]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("[model,seed]", "model has 2, seed has 3"),
        ("[model,sed]", "Did you mean seed?"),
        ("model", "must be a list"),
    ],
)
def test_keys_that_cannot_be_paired_are_refused(shell, keys, words):
    shell.train(*SWEEP, "model=mlp,cnn", "seed=0,1,2", f"hydra.sweeper.zip={keys}").is_refused(
        words
    )
    assert not (shell.folder / "sweep").exists()


def test_a_job_equals_the_run_alone_and_a_wider_grid_adds_jobs(shell):
    shell.train(*SWEEP, "model=cnn,mlp", "seed=1").succeeds()
    shell.train("model=mlp", "seed=1", "trainer.max_epochs=2", "hydra.run.dir=alone").succeeds()
    assert_same_run(shell.folder / "alone", jobs(shell, "*model-mlp*")[0])
    before = [contents_of(job) for job in jobs(shell)]
    output = shell.train(*SWEEP, "seed=0,1", "model=mlp,cnn").succeeds()
    assert output.count("finished already") == 2
    assert [contents_of(job) for job in jobs(shell, "seed-1*")] == before
    rows = summary_of(shell.folder / "sweep")
    assert {(row["model"], row["n"]) for row in rows} == {("mlp", "2"), ("cnn", "2")}
    assert list(rows[0])[:3] == ["model", "model.net.dropout", "val/acc_mean"]


def test_a_script_with_its_own_task_function_can_sweep(shell):
    (shell.folder / "mine.py").write_text(
        f"import hydra\n@hydra.main({str(ROOT / 'conf')!r}, 'train', version_base='1.3')\n"
        "def main(config): print('seed', config.seed)\nmain()"
    )
    assert "seed 3\nseed 4" in shell.python("mine.py", "-m", "seed=3,4").succeeds()


@pytest.mark.slow
def test_failed_jobs_are_recorded_and_retried(shell):
    grid = (
        *SWEEP,
        TRIPPED,
        "seed=0",
        "model/optimizer=sgd",
        "model.optimizer.lr=0.1,0.01,1e12,fast",
    )
    output = shell.train(*grid, TRIP="train:25:0:kill").exits(1)
    assert statuses(shell).count("finished") == 1
    need_extra("report")
    summary = (shell.folder / "sweep/summary.md").read_text()
    for reason in ("killed by SIGKILL", "at step", "lr=fast"):
        assert reason in summary and reason in output
    shell.train(*grid).exits(1)
    assert "Continuing at step 20" in logs_in(shell.folder)
    assert statuses(shell).count("finished") == 2


@pytest.mark.parametrize("mistake", ["+sede=3", "data.batch_size=0", "optimized_metric=val/accc"])
@pytest.mark.slow
def test_a_shared_mistake_is_reported_once(shell, mistake):
    command = shell.train(*SWEEP, "seed=0,1,2", mistake)
    command.is_refused()
    assert command.output.count("Error") == 1 and not jobs(shell)


@pytest.mark.parametrize(
    ("signum", "launcher"),
    [(signal.SIGINT, "basic"), (signal.SIGINT, "parallel"), (signal.SIGTERM, "parallel")],
)
@pytest.mark.slow
def test_a_signal_stops_the_sweep_and_the_same_command_completes_it(shell, signum, launcher):
    grid = (*SWEEP, TRIPPED, "seed=0,1,2,3,4", f"hydra/launcher={launcher}")
    command = shell.python(ROOT / "train.py", *grid, TRIP="train:25:0:wait")
    command.await_file(shell.folder / "tripped")
    os.kill(-command.pid if signum == signal.SIGINT else command.pid, signum)
    time.sleep(1)
    (shell.folder / "go").touch()
    assert "Traceback" not in command.exits(128 + signum)
    assert "interrupted" in statuses(shell) and len(jobs(shell)) < 5
    wait_until(lambda: not command.processes(), 30)
    stopped = next(job for job in jobs(shell) if result_of(job)["status"] == "interrupted")
    seed = result_of(stopped)["seed"]
    shell.python(ROOT / "train.py", *grid).succeeds()
    assert statuses(shell) == ["finished"] * 5
    shell.train(f"seed={seed}", "trainer.max_epochs=2", "hydra.run.dir=alone").succeeds()
    assert_same_run(shell.folder / "alone", stopped)


@pytest.mark.slow
def test_nothing_leaks_over_twenty_jobs(shell):
    shell.train(*SWEEP, "seed=range(20)", "callbacks.memory._target_=parts.Memory").succeeds()
    memory = list(map(int, (shell.folder / "memory").read_text().split()))
    assert len(memory) == 20 and memory[19] < 1.1 * memory[1]
    shell.train("seed=19", "trainer.max_epochs=2", "hydra.run.dir=alone").succeeds()
    assert (
        result_of(shell.folder / "alone")["metrics"]["train/loss"]
        == (result_of(jobs(shell, "seed-19*")[0])["metrics"]["train/loss"])
    )


@pytest.mark.slow
def test_parallel_jobs_get_a_gpu_each(shell):
    options = ("seed=0,1", "hydra/launcher=parallel", "callbacks.note._target_=parts.Environment")
    shell.python(ROOT / "train.py", *SWEEP, *options, CUDA_VISIBLE_DEVICES="13,15").succeeds()
    assert sorted(path.name for path in shell.folder.glob("gpu-*")) == ["gpu-13", "gpu-15"]


@pytest.mark.slow
def test_parallel_jobs_start_ranks(shell):
    options = ("seed=0,1", "hydra/launcher=parallel", "trainer=ddp_sim")
    shell.python(ROOT / "train.py", *SWEEP, *options).succeeds()
    assert [len(checkpoint_of(job)["ranks"]) for job in jobs(shell)] == [2, 2]


@given(st.lists(st.text(), max_size=8, unique=True))
def test_a_folder_name_is_safe_bounded_and_free_of_order(values):
    overrides = [f"model.net.key{index}={value}" for index, value in enumerate(values)]
    name = folder_name(overrides)
    assert re.fullmatch(r"\w[\w.-]{0,110}", name, re.ASCII)
    assert name == folder_name(overrides[::-1]) != folder_name([*overrides, "seed=1"])


def test_a_sweep_prints_a_line_per_job_and_keeps_the_rest_in_the_logs(shell):
    noisy = "callbacks.noisy._target_=test_sweeps.Noisy"
    output = shell.train(*SWEEP, noisy, "model.optimizer.lr=0.01,0.001", "seed=0,1").succeeds()
    lines = output.splitlines()
    for job in jobs(shell):
        config, score = Run(job).config, result_of(job)["metrics"]["val/acc"]
        settings = f"lr={config['model']['optimizer']['lr']} seed={config['seed']}"
        assert f"{settings}  finished  val/acc {score:.4f}" in lines
        log = (job / "train.log").read_text()
        assert all(words in log for words in ("epoch 2/2", "net.head", "test/acc", "Mind the gap"))
    assert (
        len(lines) < 25 and output.count("UserWarning: Mind the gap") == 1 and "epoch" not in output
    )


class Noisy(Callback):
    def on_fit_start(self, context):
        warnings.warn("Mind the gap", stacklevel=1)


def test_the_jobs_share_one_copy_of_the_code(shell):
    shell.train(*SWEEP, "seed=0,1").succeeds()
    (shared,) = shell.folder.glob("sweep/code-*")
    for job in jobs(shell):
        assert (job / "code").resolve() == shared and (job / "code/train.py").is_file()
    moved = jobs(shell)[0].rename(shell.folder / "moved")
    shell.train("ckpt_path=moved", "trainer.max_epochs=3").succeeds()
    assert (moved / Run(moved).starts[-1]["source"] / "train.py").is_file()


def test_only_a_paths_quotes_make_no_other_job():
    assert migrate.job(["data.root='1'"]) == migrate.job(["+data.root=1"])
    assert migrate.job(["name='1'"]) != migrate.job(["name=1"])


def test_a_stored_job_whose_path_was_quoted_keeps_its_folder(shell):
    """The release put this value in quotes before it named the folder."""
    shell.train(*SWEEP, "seed=0", "paths.data_dir='2024'").succeeds()
    (job,) = jobs(shell)
    assert "finished already" in shell.train(*SWEEP, "seed=0", "paths.data_dir=2024").succeeds()
    assert jobs(shell) == [job]
