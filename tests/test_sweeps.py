"""Grids and searches."""

import os
import re
import signal
import sys
import time

import pytest
from harness import (
    ROOT,
    assert_same_run,
    checkpoint_of,
    contents_of,
    need_namespaces,
    result_of,
    rows_of,
    wait_until,
)
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from torchbed.app.config.overrides import quote
from torchbed.app.sweep.folders import folder_name
from torchbed.utils.errors import UsageError

SWEEP = ("-m", "trainer.max_epochs=2", "hydra.sweep.dir=sweep")
SEARCH = (*SWEEP, "hparams_search=optuna", "seed=0")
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
    assert rows_of(sweep / "summary.csv")[0]["n"] == "3" and (sweep / "curves.png").exists()
    assert not shell.commands[-1].processes()


def test_a_job_equals_the_run_alone_and_a_wider_grid_adds_jobs(shell):
    shell.train(*SWEEP, "model=cnn,mlp", "seed=1").succeeds()
    shell.train("model=mlp", "seed=1", "trainer.max_epochs=2", "hydra.run.dir=alone").succeeds()
    assert_same_run(shell.folder / "alone", jobs(shell, "*model-mlp*")[0])
    before = [contents_of(job) for job in jobs(shell)]
    output = shell.train(*SWEEP, "seed=0,1", "model=mlp,cnn").succeeds()
    assert output.count("finished already") == 2
    assert [contents_of(job) for job in jobs(shell, "seed-1*")] == before
    rows = rows_of(shell.folder / "sweep/summary.csv")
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
    summary = (shell.folder / "sweep/summary.md").read_text()
    for reason in ("killed by SIGKILL", "at step", "lr=fast"):
        assert reason in summary and reason in output
    assert "Continuing at step 20" in shell.train(*grid).exits(1)
    assert statuses(shell).count("finished") == 2


@pytest.mark.parametrize("mistake", ["+sede=3", "data.batch_size=0", "optimized_metric=val/accc"])
@pytest.mark.slow
def test_a_shared_mistake_is_reported_once(shell, mistake):
    command = shell.train(*SWEEP, "seed=0,1,2", mistake)
    command.is_refused()
    assert command.output.count("Error") == 1 and not jobs(shell)


@pytest.mark.slow
def test_a_mistake_costs_a_search_no_budget(shell):
    shell.train(*SEARCH, "model.net.dropout=2").is_refused("model.net.dropout=2")
    assert not (shell.folder / "sweep/study.db").exists()
    shell.train(*SWEEP, "model=mlp,mpl", "seed=0,1").is_refused("model=mpl")
    assert not jobs(shell)


@pytest.mark.slow
def test_a_search_that_has_trained_keeps_its_study(shell):
    shell.train(*SEARCH, TRIPPED, "hydra.sweeper.n_trials=1", TRIP="test:1:0:refuse").exits(1)
    assert statuses(shell) == ["failed"] and (shell.folder / "sweep/study.db").exists()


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


@given(st.text(st.sampled_from("ab /\\'\"=,é1.-[("), min_size=1))
def test_a_quoted_path_survives_hydras_grammar(path):
    assert OverridesParser.create().parse_override(f"key={quote(path)}").value() == path


def trials(shell):
    optuna = pytest.importorskip("optuna")
    return optuna.load_study(study_name=None, storage=f"sqlite:///{shell.folder}/sweep/study.db")


@pytest.mark.slow
def test_a_search_survives_a_crash_and_a_stop_and_writes_its_best(shell):
    shell.train(*SEARCH, TRIPPED, "hydra.sweeper.n_trials=2", TRIP="train:3:0:raise").succeeds()
    (shell.folder / "tripped").unlink()
    command = shell.train(*SEARCH, TRIPPED, "hydra.sweeper.n_trials=5", TRIP="train:3:0:wait")
    command.await_file(shell.folder / "tripped")
    os.kill(command.pid, signal.SIGTERM)
    time.sleep(0.3)
    (shell.folder / "go").touch()
    command.exits(143)
    output = shell.train(*SEARCH, TRIPPED, "hydra.sweeper.n_trials=5").succeeds()
    study = trials(shell)
    assert [trial.state.name for trial in study.trials] == ["FAIL", *["COMPLETE"] * 4]
    assert len({trial.params["model.optimizer.lr"] for trial in study.trials}) == 5
    assert "Continuing at step 3" in output and f"Best trial: #{study.best_trial.number}" in output
    best = shell.folder / "sweep" / study.best_trial.user_attrs["folder"]
    assert study.best_value == max(result_of(j)["metrics"].get("val/acc", 0) for j in jobs(shell))
    shell.train("--config-dir", "sweep", "experiment=best", "hydra.run.dir=again").succeeds()
    assert_same_run(best, shell.folder / "again")
    shell.train(*SEARCH, "model=cnn").is_refused("another search")


@pytest.mark.slow
def test_the_best_experiment_keeps_what_was_added_and_dropped(shell):
    options = ("experiment=char_lstm", "callbacks=[model_checkpoint,ema]", "logger=csv")
    limits = ("trainer.max_steps=3", "trainer.limit_val_batches=1", "trainer.limit_test_batches=1")
    search = ("optimized_metric=val/loss", "hydra.sweeper.n_trials=1", "model/scheduler=onecycle")
    shell.train(*SEARCH, *options, *limits, *search).succeeds()
    shell.train("--config-dir", "sweep", "experiment=best", "hydra.run.dir=again").succeeds()
    (trial,), again = jobs(shell), shell.folder / "again"
    assert_same_run(trial, again)
    assert not (again / "tensorboard").exists() and not (again / "provenance.json").exists()


@pytest.mark.slow
def test_a_finite_space_is_searched_without_repeats(shell):
    space = ("model=mlp,cnn", "model/optimizer=sgd", "model.optimizer.lr=choice(0.01,1e30)")
    options = (
        "data.batch_size=range(256,257)",
        "hydra.sweeper.n_jobs=2",
        "optimized_metric=val/loss",
    )
    shell.train(*SEARCH[1:], *space, *options).succeeds()
    study = trials(shell)
    assert len(study.trials) == len({str(trial.params) for trial in study.trials}) == 4
    assert sorted(trial.state.name for trial in study.trials) == ["COMPLETE"] * 2 + ["FAIL"] * 2
    assert study.direction.name == "MINIMIZE"
    best = ("--config-dir", "sweep", "experiment=best")
    typed = ("model/scheduler=step", "trainer=ddp_sim", "optimized_metric=val/acc")
    shell.train(*best, *typed, "model/optimizer=adam", "hydra.run.dir=more").succeeds()
    config = checkpoint_of(shell.folder / "more")["config"]
    assert config["model"]["scheduler"] and config["model"]["optimizer"]["lr"] == 0.01
    assert config["trainer"]["devices"] == 2 and config["data"]["batch_size"] == 256
    assert config["callbacks"]["model_checkpoint"]["monitor"] == "val/acc"


@pytest.mark.slow
def test_a_search_under_ddp(shell):
    shell.train(*SEARCH, "trainer=ddp_sim", "hydra.sweeper.n_trials=2").succeeds()
    for trial in trials(shell).trials:
        saved = checkpoint_of(shell.folder / "sweep" / trial.user_attrs["folder"])
        assert saved["config"]["model"]["optimizer"]["lr"] == trial.params["model.optimizer.lr"]
        assert len(saved["ranks"]) == 2


def states(shell):
    return [trial.state.name for trial in trials(shell).trials]


@pytest.mark.slow
def test_a_killed_trial_is_retried_at_the_next_start(shell):
    search = (*SEARCH, TRIPPED, "hydra.sweeper.n_trials=2")
    assert "1 trial(s) failed for reasons outside" in shell.train(
        *search, TRIP="val:4:0:kill"
    ).exits(1)
    assert states(shell) == ["RUNNING", "COMPLETE"]
    shell.train(*search).succeeds()
    assert states(shell) == ["COMPLETE"] * 2 and statuses(shell) == ["finished"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("size", ["300k", "1500k"])
def test_a_full_disk_costs_a_search_no_budget(shell, size):
    need_namespaces()
    search = (*SEARCH, "hydra.sweeper.n_trials=4", "callbacks.provenance.snapshot=false")
    mount = f"mkdir sweep; mount -t tmpfs -o size={size} tmpfs sweep"
    script = f'{mount}; "$@"; status=$?; cp -r sweep copy; exit $status'
    train = (sys.executable, ROOT / "train.py", *search)
    output = shell.start("unshare", "-m", "sh", "-c", script, "sh", *train).exits(1)
    assert "No space left" in output and "Traceback" not in output
    (shell.folder / "copy").rename(shell.folder / "sweep")
    shell.train(*search).succeeds()
    assert states(shell).count("COMPLETE") == 4 and statuses(shell) == ["finished"] * 4


TPE = {"_target_": "optuna.samplers.TPESampler", "seed": 0}
SAMPLERS = {
    **{
        name: {}
        for name in ("TPE", "Random", "Grid", "BruteForce", "QMC", "GP", "NSGAII", "NSGAIII")
    },
    "PartialFixed": {"fixed_params": {}, "base_sampler": TPE},
}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("first", ["range(0,3)", "interval(0,1)"])
def test_every_sampler_goes_on_after_a_restart_and_repeats_no_point(name, first):
    optuna = pytest.importorskip("optuna")
    from torchbed.app.sweep.dimension import Dimension
    from torchbed.app.sweep.sampling import Sampling

    parsed = OverridesParser.create().parse_overrides([f"a={first}", "b=x,y"])
    space = {each.key_or_group: Dimension(each) for each in parsed}
    config = OmegaConf.create(
        {**TPE, "_target_": f"optuna.samplers.{name}Sampler", **SAMPLERS[name]}
    )
    study, is_finite = optuna.create_study(), first.startswith("range")
    if name in ("Grid", "BruteForce") and not is_finite:
        with pytest.raises(UsageError):
            Sampling(config, space).ask(study, [])
        return
    for _ in range(8):
        if trial := Sampling(config, space).ask(study, [each.params for each in study.trials]):
            study.tell(trial.number, trial.params["a"])
    points = [tuple(sorted(trial.params.items())) for trial in study.trials]
    assert len(points) == len(set(points)) == (6 if is_finite else 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Grid", "BruteForce"])
def test_a_search_ends_with_its_samplers_last_point(shell, name):
    sampler = f"hydra.sweeper.sampler._target_=optuna.samplers.{name}Sampler"
    shell.train(*SEARCH, sampler, "model.optimizer.lr=0.01,0.02", "data.batch_size=256").succeeds()
    assert states(shell) == ["COMPLETE"] * 2
