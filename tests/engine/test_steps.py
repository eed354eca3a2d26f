"""Runs that count steps: their checkpoints, their log, their speed and their cool-down."""

import logging
import re
import time
from functools import partial

import pytest
import torch
from harness import (
    assert_identical,
    assert_same_run,
    checkpoint_of,
    column_of,
    contents_of,
    on_ranks,
)
from parts import Rows, Toy, fit_with_stops, points, small_net, trainer
from released import Rates
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.callbacks.progress_bar import ProgressBar
from torchbed.callbacks.throughput import Throughput
from torchbed.engine import Callback, Data
from torchbed.tasks.classifier import Classifier
from torchbed.tasks.schedulers import WarmupCosine, WarmupStableDecay


def names_in(run):
    return sorted(path.stem for path in run.glob("checkpoints/*.ckpt"))


def test_checkpoints_are_kept_by_steps_beside_the_top_k(tmp_path):
    def make():
        keeper = ModelCheckpoint(keep_every_n_steps=4)
        return Toy(dropout=0.1), Data(points(), points(20, 1), batch_size=5), [keeper]

    options = {"max_steps": 22, "max_epochs": None, "val_check_interval": 6}
    fit_with_stops(tmp_path / "a", make, **options)
    best, top, last, *kept = names_in(tmp_path / "a")
    assert (best, top[:5], last) == ("best", "epoch", "last")
    assert [checkpoint_of(tmp_path / "a", name)["global_step"] for name in kept] == [
        4,
        8,
        12,
        16,
        20,
    ]
    assert kept[0] == "step_000004"

    fit_with_stops(tmp_path / "b", make, **options | {"max_steps": 8})
    (tmp_path / "b/checkpoints/step_000008.ckpt").unlink()  # as a kill after last.ckpt leaves it
    fit_with_stops(tmp_path / "b", make, stops=[9, 12], **options)
    assert names_in(tmp_path / "b") == names_in(tmp_path / "a")
    for name in kept:
        assert_identical(*(checkpoint_of(tmp_path / run, name)["state_dict"] for run in "ab"))


def test_keeping_all_of_every_n_steps_names_the_key_for_it(tmp_path, caplog):
    keeper = ModelCheckpoint(None, save_top_k=-1, every_n_steps=2)
    trainer().fit(Toy(), Data(points()), callbacks={"mine": keeper}, folder=tmp_path)
    assert "callbacks.mine.keep_every_n_steps" in caplog.text


def progress_lines(caplog):
    return [line for line in caplog.messages if line.startswith("epoch ")]


def test_a_log_gets_progress_and_each_validation_as_they_happen(caplog):
    class Check(Callback):
        def on_step_end(self, context):
            assert f"step {context.progress.step}/13" in progress_lines(caplog)[-1]

    caplog.set_level(logging.INFO)
    rows, data = Rows(), Data(points(), points(20, 1), batch_size=5)
    options = {"max_steps": 13, "max_epochs": 20, "val_check_interval": 4}
    trainer(validate_on_start=True, log_every_n_steps=2, **options).fit(
        Toy(), data, callbacks=[ProgressBar(log_seconds=0), Check()], loggers=[rows]
    )
    text = "\n".join(progress_lines(caplog))
    logged = {int(n): float(x) for n, x in re.findall(r"step (\d+)/13.*val/loss (\S+)", text)}
    assert list(logged) == [0, 4, 8, 12, 13]
    assert logged == pytest.approx(rows.column("val/loss"), abs=1e-4)
    assert re.search(r"epoch 2/2  step 11/13 .* left  train/loss_step", text)


def test_quick_epochs_log_one_line_each(caplog):
    caplog.set_level(logging.INFO)
    data = Data(points(), points(20, 1), batch_size=5)
    trainer().fit(Toy(), data, callbacks=[ProgressBar(log_seconds=3600)])
    assert [line[:21] for line in progress_lines(caplog)] == [
        "epoch 1/2  step 10/20",
        "epoch 2/2  step 20/20",
    ]


def test_a_long_evaluation_says_how_far_it_is(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("torchbed.engine.evaluate.SAY_EVERY", 0)
    trainer().validate(Toy(), Data(val=points(), batch_size=10))
    assert caplog.messages[-1] == "validation_step: 4/5 batches"


def test_the_summary_counts_what_trains(caplog):
    caplog.set_level(logging.INFO)
    task = Toy()
    task.freeze("net.0")
    trainer().fit(task, Data(points()), callbacks=[ModelSummary()])
    assert "67 parameters, 27 trainable" in caplog.text
    assert re.search(r"net\.0 +Linear +40 +0\n", caplog.text)


class Timed(Toy):
    """An update takes one second of a clock of its own, and a validation a hundred."""

    now = 0

    def training_step(self, batch):
        self.now += 1 if self.training else 100
        return {"loss": super().training_step(batch), "weight": 7 * len(batch[0])}


def speeds():
    task, rows, real = Timed(), Rows(), time.perf_counter
    time.perf_counter = lambda: task.now
    try:
        trainer(log_every_n_steps=3, val_check_interval=2).fit(
            task,
            Data(points(44), points(4), batch_size=10),
            callbacks=[Throughput(), Throughput("tokens")],
            loggers=[rows],
        )
    finally:
        time.perf_counter = real
    return rows


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_speed_counts_all_ranks_and_only_the_training(ranks):
    rows = on_ranks(ranks, speeds)[0]
    assert rows.column("speed/samples_per_second") == {3: 10, 6: 8, 9: 10}
    assert rows.column("speed/tokens_per_second") == {3: 70, 6: 56, 9: 70}
    assert 50 < rows.column("memory/host_peak_mb")[9] < 50_000


def fit(folder, steps, scheduler, source=None):
    adam = partial(torch.optim.Adam, lr=0.1)
    task, rates = Classifier(small_net(), optimizer=adam, scheduler=scheduler), Rates()
    trainer(max_steps=steps, max_epochs=None).fit(
        task,
        Data(points(), batch_size=10, shuffle=False),
        callbacks=[rates, ModelCheckpoint(None, keep_every_n_steps=7)],
        folder=folder,
        seed=0,
        ckpt_path=source,
    )
    return task, rates.rates


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"warmup": 2, "decay": 4}, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 0.2, "decay": 0.2, "final_factor": 0.2}, [0.5, *[1] * 8, 0.6]),
        ({"warmup": 0, "decay": 0}, [1] * 10),
        ({"warmup": 4, "decay": 1.0}, [0.25, 0.5, 0.75, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
    ],
)
def test_wsd(options, factors):
    _, rates = fit(None, 10, partial(WarmupStableDecay, **options))
    assert rates == pytest.approx([0.1 * factor for factor in factors])


SCHEDULERS = {
    "none": None,
    "wsd": partial(WarmupStableDecay, warmup=2, decay=5),
    "cosine": WarmupCosine,
    "onecycle": partial(lr_scheduler.OneCycleLR, max_lr=0.3),
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.5),
    "plateau": lr_scheduler.ReduceLROnPlateau,
}


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("then", SCHEDULERS)
def test_a_branch_takes_another_scheduler_and_keeps_the_optimizers_state(
    tmp_path, then, is_released
):
    fit(tmp_path / "trunk", 9, SCHEDULERS[then])
    source = tmp_path / "trunk/checkpoints/step_000007.ckpt"
    saved = torch.load(source)
    if is_released:
        del saved["state"]["optimizer/0"]["scheduler_class"]
        torch.save(saved, source)

    for now in SCHEDULERS.keys() - {then}:
        task, rates = fit(tmp_path / now, 12, SCHEDULERS[now], source)
        # A plain loop, with the new scheduler stepped from the start and the saved moments.
        net, expected = small_net(), []
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        by_step = now in ("wsd", "cosine", "onecycle")
        scheduler = by_step and SCHEDULERS[now](optimizer, total_steps=12)
        scheduler = SCHEDULERS[now](optimizer) if now == "exponential" else scheduler
        for step in range(12):
            if step == 7:
                net.load_state_dict({k[4:]: x for k, x in saved["state_dict"].items()})
                moments = torch.load(source)["state"]["optimizer/0"]["optimizer"]["state"]
                optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
            inputs, labels = points()[step % 5 * 10 : step % 5 * 10 + 10]
            optimizer.zero_grad()
            cross_entropy(net(inputs), labels).backward()
            expected.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if scheduler and (by_step or step % 5 == 4) and step < 11:
                scheduler.step()
        assert rates == expected[7:], now
        assert_identical(task.net.state_dict(), net.state_dict())


def test_a_cool_down_from_the_command_line_equals_a_run_that_was_planned_so(shell):
    short = ("seed=0", "logger=csv", "~callbacks.provenance", "trainer.log_every_n_steps=1")
    keep = "callbacks.model_checkpoint.keep_every_n_steps=15"
    cool = ("model/scheduler=wsd", "model.scheduler.warmup=0", "model.scheduler.decay=10")
    cool += ("trainer.max_steps=25",)
    planned = shell.train(*short, keep, *cool, "hydra.run.dir=planned")
    trunk = ("model/scheduler=plateau", "trainer.max_steps=30", "hydra.run.dir=trunk")
    shell.train(*short, keep, *trunk).succeeds()
    before = contents_of(shell.folder / "trunk")
    in_place = shell.train("ckpt_path=trunk", *cool)
    source = "ckpt_path=trunk/checkpoints/step_000015.ckpt"
    assert "the new scheduler" in shell.train(source, *cool, "hydra.run.dir=cool").succeeds()
    in_place.is_refused("model.scheduler", "hydra.run.dir")
    planned.succeeds()
    assert contents_of(shell.folder / "trunk") == before
    assert_same_run(shell.folder / "planned", shell.folder / "cool")
    assert column_of(shell.folder / "cool", "lr")[-1] == (25, pytest.approx(1e-4))
    assert "until step 15" in checkpoint_of(shell.folder / "cool")["config"]["changes"][0]
