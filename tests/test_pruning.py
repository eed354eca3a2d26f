"""Searching for less: pruners, ties, the automatic metric, and the range test."""

import math
import os
import re
import signal
import time
from functools import partial

import pytest
import torch
from harness import ROOT, column_of, result_of, rows_of
from parts import trainer
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from torchbed.callbacks.lr_range import LRRange
from torchbed.engine import Data
from torchbed.tasks.classifier import Classifier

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
    rows = rows_of(shell.folder / "sweep/summary.csv")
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
    assert "Continuing at step 8" in shell.train(*search, "hydra.sweeper.n_trials=7").succeeds()
    assert_pruned_as_optuna_would(shell, optuna.pruners.SuccessiveHalvingPruner())
    assert Image.open(shell.folder / "sweep/search.png").width > 1000

    pruned = study_of(shell).get_trials(states=[optuna.trial.TrialState.PRUNED])
    folder = folder_of(shell, max(pruned, key=lambda trial: trial.value))
    longer = ("trainer.max_epochs=40", "trusted_targets=[torchbed,torch,parts]")
    shell.train(f"ckpt_path={folder}", *longer).succeeds()
    output = shell.train(*search, "hydra.sweeper.n_trials=7").succeeds()
    best = float(rows_of(shell.folder / "sweep/summary.csv")[0]["val/acc_mean"])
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
    first = rows_of(shell.folder / "sweep/summary.csv")[0]
    assert first["callbacks.early_stopping.patience"] == str(patience)
    assert f"patience: {patience}" in (shell.folder / "sweep/experiment/best.yaml").read_text()


def test_a_wrong_pruner_is_refused(shell):
    shell.train(*SEARCH, "hydra.sweeper.pruner=median").is_refused("pruner._target_=optuna")
    shell.train(*SEARCH, *pruner("MedianPruner", warmup=3)).is_refused("pruner", "warmup")


class Named(Classifier):
    def configure_optimizers(self):
        return self.optimize(self.parameters(), objective="own")

    def training_step(self, batch, objective):
        return super().training_step(batch)


@pytest.mark.parametrize("kind", [Classifier, Named])
def test_the_range_test_equals_a_plain_loop_whatever_the_scheduler(kind):
    torch.manual_seed(0)
    inputs, net, plain = torch.randn(32, 4), nn.Linear(4, 2), nn.Linear(4, 2)
    labels = (inputs.sum(1) > 0).long()
    plain.load_state_dict(net.state_dict())
    losses = []
    for rate in torch.logspace(-3, 0, 30, dtype=torch.float64).tolist():
        groups = [{"params": [plain.weight]}, {"params": [plain.bias], "lr": rate / 10}]
        plain.zero_grad()
        (loss := cross_entropy(plain(inputs), labels)).backward()
        torch.optim.SGD(groups, rate).step()
        losses.append(loss.item())
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    optimizer, test = partial(torch.optim.SGD, lr=0.1), LRRange(1e-3, 1)
    task = kind(net, optimizer=optimizer, scheduler=scheduler, lr_scale={"net.bias": 0.1})
    fit = trainer(max_epochs=None, max_steps=30, log_every_n_steps=1).fit
    fit(task, Data(TensorDataset(inputs, labels), shuffle=False), callbacks=[test])
    assert test.losses == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_range_tests_rate_trains_well(shell, optimizer):
    options = ("seed=0", f"model/optimizer={optimizer}", "logger=csv", "~callbacks.provenance")
    output = shell.train(*options, "debug=lr_range", "hydra.run.dir=test").succeeds()
    (override,) = re.findall(r"^  (model.optimizer.lr=\S+)$", output, re.MULTILINE)
    assert override in output.splitlines()[-5]
    assert Image.open(shell.folder / "test/lr_range.png").width > 1000
    assert math.isclose(column_of(shell.folder / "test", "lr")[0][1], 1e-7)
    shell.train(*options, override, "trainer.max_epochs=5", "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["metrics"]["val/acc"] > 0.9
