"""Searching for less: pruners, ties and the automatic metric."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from harness import ROOT, column_of, contents_of, logs_in, result_of, summary_of
from PIL import Image
from released import unpack

optuna = pytest.importorskip("optuna")

SEARCH = ("-m", "hparams_search=optuna", "seed=0", "logger=csv", "hydra.sweep.dir=sweep")
SHORT = (*SEARCH, "trainer.max_epochs=4", "data.batch_size=256", "~callbacks.provenance")


def pruner(name, **options):
    keys = {"_target_": f"optuna.pruners.{name}", **options}
    return [f"hydra.sweeper.pruner.{key}={value}" for key, value in keys.items()]


def study_of(shell):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{shell.folder}/sweep/study.db")


def folder_of(shell, trial):
    return shell.folder / "sweep" / trial.user_attrs["folder"]


def assert_pruned_as_optuna_would(shell, plain_pruner, metric="val/acc"):
    """Plain Optuna gets the curves from metrics.csv, one trial after the other."""
    study = study_of(shell)
    plain = optuna.create_study(study_name="search", direction=study.direction, pruner=plain_pruner)
    for trial in study.trials:
        result, again = result_of(folder_of(shell, trial)), plain.ask()
        curve, verdicts = [x for _, x in column_of(folder_of(shell, trial), metric)], []
        for check, score in enumerate(curve):
            again.report(score, check)
            verdicts.append(again.should_prune())
        assert not any(verdicts[:-1]) and trial.intermediate_values == dict(enumerate(curve))
        if len(curve) < 4:
            assert verdicts[-1] and trial.state.name == "PRUNED"
            assert (result["status"], result["metrics"]) == ("pruned", {})
            plain.tell(again, state=optuna.trial.TrialState.PRUNED)
        else:
            assert result["status"] == "finished"
            plain.tell(again, result["metrics"][metric])
    pruned = [trial for trial in study.trials if trial.state.name == "PRUNED"]
    rows = summary_of(shell.folder / "sweep")
    assert pruned and [row["n"] for row in rows if row["pruned"] == "1"] == ["0"] * len(pruned)


@pytest.mark.slow
def test_a_pruned_search_goes_on_after_a_stop_with_all_that_it_has_seen(shell):
    search = (*SHORT, *pruner("SuccessiveHalvingPruner"), "model._target_=parts.Tripwire")
    shell.train(*search, "hydra.sweeper.n_trials=3").succeeds()
    command = shell.train(*search, "hydra.sweeper.n_trials=7", TRIP="train:8:0:wait")
    command.await_file(shell.folder / "tripped")
    os.kill(command.pid, signal.SIGTERM)
    time.sleep(0.3)
    (shell.folder / "go").touch()
    command.exits(143)
    shell.train(*search, "hydra.sweeper.n_trials=7").succeeds()
    assert "Continuing at step 8" in logs_in(shell.folder)
    assert_pruned_as_optuna_would(shell, optuna.pruners.SuccessiveHalvingPruner())
    assert Image.open(shell.folder / "sweep/search.png").width > 1000

    pruned = study_of(shell).get_trials(states=[optuna.trial.TrialState.PRUNED])
    folder = folder_of(shell, max(pruned, key=lambda trial: trial.value))
    longer = ("trainer.max_epochs=40", "trusted_targets=[torchbed,torch,parts]")
    shell.train(f"ckpt_path={folder}", *longer).succeeds()
    output = shell.train(*search, "hydra.sweeper.n_trials=7").succeeds()
    best = float(summary_of(shell.folder / "sweep")[0]["val/acc_mean"])
    assert best == result_of(folder)["metrics"]["val/acc"] and f", val/acc {best:.4f}" in output


@pytest.mark.slow
def test_a_task_without_accuracy_is_pruned_under_ddp(shell):
    text = ("experiment=char_lstm", "trainer.limit_train_batches=2", "trainer.limit_val_batches=1")
    small = ("data.batch_size=4", "trainer.truncated_bptt_steps=null", "test=false")
    options = (*pruner("MedianPruner", n_startup_trials=1), "hydra.sweeper.n_trials=4")
    output = shell.train(*SHORT, *text, *small, *options, "trainer=ddp_sim").succeeds()
    assert study_of(shell).direction.name == "MINIMIZE" and re.search(r"#\d, val/loss", output)
    plain = optuna.pruners.MedianPruner(n_startup_trials=1)
    assert_pruned_as_optuna_would(shell, plain, "val/loss")


@pytest.mark.slow
def test_trials_side_by_side_are_pruned_and_ties_rank_alike(shell):
    space = ("model.optimizer.lr=choice(0.01,1e-9)", "callbacks.early_stopping.patience=5,6,7")
    parallel = ("hydra/launcher=parallel", "hydra.sweeper.n_jobs=2")
    options = (*SHORT, *space, *parallel, *pruner("ThresholdPruner", lower=0.3))
    output = shell.python(ROOT / "train.py", *options).succeeds()
    assert_pruned_as_optuna_would(shell, optuna.pruners.ThresholdPruner(lower=0.3))
    best = study_of(shell).best_trial
    patience = best.params["callbacks.early_stopping.patience"]
    assert f"Best trial: #{best.number}" in output and "The first 3 rows tie" in output
    first = summary_of(shell.folder / "sweep")[0]
    assert first["callbacks.early_stopping.patience"] == str(patience)
    assert f"patience: {patience}" in (shell.folder / "sweep/experiment/best.yaml").read_text()


def test_a_wrong_pruner_is_refused(shell):
    shell.train(*SEARCH, "hydra.sweeper.pruner=median").is_refused("pruner._target_=optuna")
    shell.train(*SEARCH, *pruner("MedianPruner", warmup=3)).is_refused("pruner", "warmup")


@pytest.mark.slow
def test_a_stored_pruned_search_goes_on_as_its_release_did(shell):
    expected = unpack(Path(__file__).with_name("pruned.tar.xz"), shell.folder)
    earlier = {job: contents_of(job) for job in shell.folder.glob("sweep/seed*")}
    shell.train(*expected["command"], "hydra.sweeper.n_trials=7").succeeds()
    assert all(contents_of(job) == contents for job, contents in earlier.items())
    for name, then in expected["trials"].items():
        now = result_of(shell.folder / "sweep" / name)
        assert (now["status"], now["trial"]) == (then["status"], then["trial"])
        assert now["intermediate_values"] == pytest.approx(then["intermediate_values"], abs=0.01)
    pruned = next(job for job in earlier if result_of(job)["status"] == "pruned")
    shell.train(f"ckpt_path={pruned}").succeeds()
    shell.eval(f"ckpt_path={pruned}").succeeds()
