"""Searches with Optuna."""

import os
import signal
import sys
import time

import pytest
from harness import (
    ROOT,
    assert_same_run,
    checkpoint_of,
    logs_in,
    need_namespaces,
    result_of,
)
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from test_sweeps import SWEEP, TRIPPED, jobs, statuses

from torchbed.engine import UsageError

SEARCH = (*SWEEP, "hparams_search=optuna", "seed=0")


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
    assert "Continuing at step 3" in logs_in(shell.folder)
    assert f"Best trial: #{study.best_trial.number}" in output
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
    from torchbed.extras.search.dimension import Dimension
    from torchbed.extras.search.sampling import Sampling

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


@pytest.mark.slow
def test_a_search_goes_by_higher_is_better(shell):
    optuna = pytest.importorskip("optuna")
    target = "+model.metrics.error._target_=torchmetrics.classification.MulticlassCohenKappa"
    search = ("hparams_search=optuna", "hydra.sweeper.n_trials=1", "hydra.sweep.dir=search")
    metric = (target, "model.metrics.error._partial_=true", "optimized_metric=val/error")
    shell.train(
        *search, *metric, "trainer.max_epochs=2", "trainer.limit_train_batches=2"
    ).succeeds()
    study = optuna.load_study(
        study_name="search", storage=f"sqlite:///{shell.folder}/search/study.db"
    )
    (run,) = shell.folder.glob("search/*/result.json")
    assert (study.direction.name, result_of(run.parent)["optimized_mode"]) == ("MAXIMIZE", "max")


def test_a_search_does_not_pick_the_luckiest_fold(shell):
    shell.train("-m", "hparams_search=optuna", "data.fold=0,1").is_refused("luckiest fold")


REPEATED = (*SWEEP, "hparams_search=optuna", "data.batch_size=256", "logger=none", TRIPPED)


@pytest.mark.slow
def test_a_trial_scores_the_mean_of_its_repeats_and_goes_on_after_a_stop(shell):
    typed = (*REPEATED, "hydra.sweeper.repeats={seed:[0,1]}")
    # One run of the first trial fails, and then a signal stops the first run of the second.
    shell.train(*typed, "hydra.sweeper.n_trials=1", TRIP="train:3:0:raise").succeeds()
    (shell.folder / "tripped").unlink()
    command = shell.train(*typed, "hydra.sweeper.n_trials=3", TRIP="train:3:0:wait")
    command.await_file(shell.folder / "tripped")
    os.kill(command.pid, signal.SIGTERM)
    time.sleep(0.3)
    (shell.folder / "go").touch()
    command.exits(143)
    output = shell.train(*typed, "hydra.sweeper.n_trials=3").succeeds()

    study, results = trials(shell), list(map(result_of, jobs(shell)))
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE", "COMPLETE"]
    assert len(results) == 6 and "Continuing at step 3" in logs_in(shell.folder)
    for trial in study.trials[1:]:
        scores = {
            x["seed"]: x["metrics"]["val/acc"] for x in results if x.get("trial") == trial.number
        }
        assert trial.value == pytest.approx((scores[0] + scores[1]) / 2)
    assert f"{study.best_value:.4f} as the mean of 2 runs" in output and "-m seed=0,1" in output
    assert "seed" not in (shell.folder / "sweep/experiment/best.yaml").read_text()
    shell.train(*REPEATED, "hydra.sweeper.repeats={seed:[0,1,2]}").is_refused("another search")


def test_a_trial_may_repeat_over_folds(shell):
    typed = ("hydra.sweeper.repeats.data.fold=[0,1]", "seed=0", "hydra.sweeper.n_trials=1")
    shell.train(*REPEATED, *typed).succeeds()
    scores = [result_of(job)["metrics"]["val/acc"] for job in jobs(shell, "*fold-[01]*")]
    assert trials(shell).best_value == pytest.approx(sum(scores) / 2) and len(scores) == 2
    assert "fold" not in (shell.folder / "sweep/experiment/best.yaml").read_text()


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (
            "hydra.sweeper.repeats=seed:[0 hydra.sweeper.repeats=1]",
            "in quotes",
        ),  # as bash leaves it
        ("hydra.sweeper.repeats={seed:[0,0]}", "different values"),
        ("hydra.sweeper.repeats={seed:[0,1]} seed=3", "no other value"),
        ("hydra.sweeper.repeats={model.net.dropout:[0,0.5]}", "another experiment"),
        (
            "hydra.sweeper.repeats={seed:[0,1]} "
            "hydra.sweeper.pruner._target_=optuna.pruners.MedianPruner",
            "pruner",
        ),
        ("seed=0,1,2", "luckiest seed"),
    ],
)
def test_repeats_that_would_mislead_are_refused(shell, typed, words):
    shell.train(*REPEATED, *typed.split()).is_refused(words)
    assert not (shell.folder / "sweep").exists()


@pytest.mark.parametrize(
    "typed", ["hydra.sweeper.repeats={seed:[0,1]}", "hydra.sweeper.repeats.seed=[0,1]"]
)
def test_repeats_without_a_search_are_refused(shell, typed):
    shell.train(*SWEEP, typed).is_refused("goes with hparams_search=optuna")


@pytest.mark.slow
def test_a_search_follows_the_experiments_metric_unless_it_began_with_another(shell):
    (experiment := shell.folder / "conf/experiment/mine.yaml").parent.mkdir(parents=True)
    typed = (*REPEATED, "--config-dir=conf", "experiment=mine", "seed=0")
    for number, metric in enumerate(["auto", "val/loss"], 1):
        experiment.write_text(f"optimized_metric: {metric}")
        output = shell.train(*typed, f"hydra.sweeper.n_trials={number}").succeeds()
    assert "goes on so" in output
    assert {result_of(job)["optimized_metric"] for job in jobs(shell)} == {"val/acc"}
    assert "optimized_metric: val/loss" in shell.train(*typed, "--cfg", "job").succeeds()
