"""Schedulers against their own loops, scaled rates, and what the trainer asks of an optimizer."""

from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
from harness import assert_same_run, checkpoint_of, column_of, need_extra
from parts import Toy, fit_with_stops, points, small_net, trainer
from test_resume import EVERY_SCHEDULER, NEEDING_INTERVAL
from timm import scheduler as timm
from torch.nn.functional import cross_entropy
from torch.optim import SGD, AdamW, lr_scheduler
from transformers import optimization as hf

from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.engine import Data, Optimization, UsageError
from torchbed.tasks.classifier import Classifier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

EPOCHS, STEPS = 4, 3  # per epoch
LINEAR = partial(hf.get_linear_schedule_with_warmup, num_warmup_steps=2)
WHOLE_RUN = {"num_training_steps": EPOCHS * STEPS}


def data():
    return Data(points(24), points(9, 1), points(9, 1), batch_size=8, shuffle=False)


def parts(scheduler, make=Classifier, **options):
    task = make(small_net(), optimizer=partial(SGD, lr=0.5), scheduler=scheduler, **options)
    return task, data(), [LearningRate()]


def rates(folder, scheduler, stops=(), column="lr", **options):
    fit_with_stops(folder, partial(parts, scheduler, **options), stops, max_epochs=EPOCHS)
    return list(dict(column_of(folder, column)).values())


# Each with the arguments that the trainer adds, and how its docs say to step it.
FOREIGN = {
    "linear": (LINEAR, WHOLE_RUN, "update"),
    "in a lambda": (lambda optimizer: LINEAR(optimizer, num_training_steps=7), {}, "update"),
    "constant": (partial(hf.get_constant_schedule_with_warmup, num_warmup_steps=5), {}, "update"),
    "by name": (partial(hf.get_scheduler, name="cosine", num_warmup_steps=2), WHOLE_RUN, "update"),
    "wsd": (
        partial(hf.get_wsd_schedule, num_warmup_steps=2, num_decay_steps=4),
        WHOLE_RUN,
        "update",
    ),
    "timm": (partial(timm.CosineLRScheduler, t_initial=4, warmup_t=1), {}, "timm"),
    "timm by update": (partial(timm.PolyLRScheduler, t_initial=12, t_in_epochs=False), {}, "timm"),
    "timm's factory": (
        partial(timm.create_scheduler_v2, num_epochs=4, warmup_epochs=1),
        {},
        "timm",
    ),
    "timm's plateau": (
        partial(timm.PlateauLRScheduler, patience_t=1, threshold=0.9, mode="min"),
        {},
        "timm",
    ),
    "numpy": (partial(lr_scheduler.ExponentialLR, gamma=np.cos(0.9)), {}, "epoch"),
}
if hasattr(hf, "GreedyLR"):  # the oldest supported transformers lacks it
    FOREIGN["greedy"] = (partial(hf.GreedyLR, patience=0, factor=0.5, threshold=0.2), {}, "score")


@pytest.mark.parametrize("name", FOREIGN)
def test_a_scheduler_follows_its_own_docs_and_continues(tmp_path, caplog, name):
    caplog.set_level("INFO")
    factory, length, usage = FOREIGN[name]
    need_extra(*["timm"] * (usage == "timm"))
    found = rates(tmp_path / "a", factory)
    optimizer, expected = SGD(small_net().parameters(), 0.5), []
    scheduler = factory(optimizer=optimizer, **length)
    scheduler = scheduler[0] if isinstance(scheduler, tuple) else scheduler
    for epoch, (_, loss) in enumerate(column_of(tmp_path / "a", "val/loss")):
        for _ in range(STEPS):
            expected.append(optimizer.param_groups[0]["lr"])
            if usage == "update":
                scheduler.step()
            elif usage == "timm":
                scheduler.step_update(len(expected))
        if usage != "update":
            scheduler.step(*{"epoch": [], "score": [loss], "timm": [epoch + 1, loss]}[usage])
    assert found == expected and len(set(found)) > 1
    interval = "update" if usage == "update" or "update" in name else "epoch"
    assert f"steps after every {interval}" in caplog.text
    rates(tmp_path / "b", factory, [1, 3, 7])
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert "changed" not in caplog.text and "WARNING" not in caplog.text


def test_a_schedule_that_the_first_release_stepped_by_epoch_recovers(tmp_path, caplog):
    whole = partial(LINEAR, **WHOLE_RUN)
    by_epoch = partial(parts, whole, scheduler_interval="epoch")
    fit_with_stops(tmp_path / "old", by_epoch, max_steps=7, max_epochs=EPOCHS)
    saved = checkpoint_of(tmp_path / "old")
    for key in ("interval", "dtypes", "scheduler_class"):
        del saved["state"]["optimizer/0"][key]
    torch.save(saved, tmp_path / "old/checkpoints/last.ckpt")
    assert rates(tmp_path / "old", whole)[7:] == rates(tmp_path / "new", whole)[7:]
    assert "once per epoch" in caplog.text


def noam(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 4))


@pytest.mark.parametrize("name", NEEDING_INTERVAL)
def test_an_interval_that_nothing_tells_must_be_stated(tmp_path, name):
    with pytest.raises(UsageError, match=r"updates or epochs.*model.scheduler_interval"):
        rates(tmp_path, EVERY_SCHEDULER[name], scheduler_interval="auto")
    assert not (tmp_path / "checkpoints").exists()


def test_a_stated_interval_holds(tmp_path):
    assert rates(tmp_path / "a", noam, scheduler_interval="step")[:3] == [0.125, 0.25, 0.375]
    assert rates(tmp_path / "b", noam, scheduler_interval="epoch")[2:4] == [0.125, 0.25]


def test_a_stored_run_keeps_the_interval_that_it_had(tmp_path):
    by_epoch = partial(parts, noam, scheduler_interval="epoch")
    fit_with_stops(tmp_path / "old", by_epoch, max_steps=4, max_epochs=EPOCHS)
    saved = checkpoint_of(tmp_path / "old")
    del saved["state"]["optimizer/0"]["stated_interval"]
    torch.save(saved, tmp_path / "old/checkpoints/last.ckpt")
    assert rates(tmp_path / "old", noam) == rates(
        tmp_path / "new", noam, scheduler_interval="epoch"
    )


@pytest.mark.parametrize("name", [*EVERY_SCHEDULER, "timm", "linear with warm-up"])
def test_a_scaled_rate_keeps_its_ratio_under_every_scheduler(tmp_path, name):
    scheduler = {**EVERY_SCHEDULER, "timm": FOREIGN["timm"][0], "linear with warm-up": LINEAR}[name]
    scale = {"lr_scale": {"net": 0.25, "net.4": 1}}  # the longer pattern counts
    need_extra(*["timm"] * (name == "timm"))
    stated = {"scheduler_interval": "epoch" if name in NEEDING_INTERVAL else "auto"}
    body = rates(tmp_path / "a", scheduler, [4], "lr/0_0", **scale, **stated)
    head = list(dict(column_of(tmp_path / "a", "lr/0_1")).values())
    assert body == [0.25 * rate for rate in head]
    if name == "plateau":
        assert head[-1] < head[0]
    else:
        assert head == rates(tmp_path / "b", scheduler, **stated)


def test_scales_groups_and_decay_equal_a_plain_loop():
    class Grouped(Classifier):
        def configure_optimizers(self):
            head = {"params": self.net[4].parameters(), "lr_scale": 2, "betas": (0.5, 0.9)}
            return self.optimize([{"params": self.net[0].parameters()}, head])

    adamw = partial(AdamW, lr=0.01, weight_decay=0.5)
    options = {"decay_norms_and_biases": False, "lr_scale": {"net": {"0": 0.1}, "*.4.bias": 0}}
    task, net = Grouped(small_net(), optimizer=adamw, **options), small_net()
    trainer(max_epochs=1).fit(task, data())
    groups = [
        {"params": [net[0].weight], "lr": 0.001},
        {"params": [net[0].bias], "lr": 0.001, "weight_decay": 0},
        {"params": [net[4].weight], "lr": 0.02, "betas": (0.5, 0.9)},
    ]
    plain_epoch(net, adamw(groups))
    torch.testing.assert_close(task.net.state_dict(), net.state_dict())


def test_a_lost_ratio_and_a_wrong_pattern_are_told(caplog):
    def own_rates(net):
        groups = [{"params": net[0].parameters(), "lr": 0.01}, {"params": net[4].parameters()}]
        return Optimization(SGD(groups, 0.1, 0.9), partial(lr_scheduler.OneCycleLR, max_lr=0.1))

    trainer().fit(Toy(own_rates), data())
    assert "model.lr_scale" in caplog.text
    with pytest.raises(UsageError, match=r"No part matches nett\.0"):
        trainer().fit(Classifier(small_net(), lr_scale={"nett.0": 0.1}), data())


def test_a_scale_that_reaches_no_optimizer_is_refused():
    task = Classifier(small_net(), lr_scale={"net.0": 0.1})
    task.configure_optimizers = lambda: SGD(task.parameters())
    with pytest.raises(UsageError, match="reaches no optimizer"):
        trainer().fit(task, data())


def test_a_scheduler_may_be_built_already(tmp_path):
    def built(net):
        return Optimization(optimizer := SGD(net.parameters(), 0.5), LINEAR(optimizer, **WHOLE_RUN))

    fit_with_stops(
        tmp_path / "a", lambda: (Toy(built), data(), [LearningRate()]), [4], max_epochs=4
    )
    assert list(dict(column_of(tmp_path / "a", "lr")).values()) == rates(tmp_path / "b", LINEAR)


def plain_epoch(net, optimizer):
    for start in range(0, 24, 8):
        inputs, labels = points(24)[start : start + 8]
        net.zero_grad()
        cross_entropy(net(inputs), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("scheduler", [None, partial(lr_scheduler.StepLR, step_size=9)])
def test_the_optimizers_own_step_and_zero_grad_are_called(scheduler):
    def patched(net):
        optimizer = SGD(net.parameters(), 0.1)
        step, zero_grad = optimizer.step, optimizer.zero_grad

        def masked_step(self):
            calls.append("step")
            step()
            net[0].weight.data[:, :2] = 0

        optimizer.step = MethodType(masked_step, optimizer)
        optimizer.zero_grad = lambda: (calls.append("zero_grad"), zero_grad())
        return Optimization(optimizer, scheduler)

    calls, task = [], Toy(patched)
    trainer(max_epochs=1).fit(task, data())
    assert calls == ["zero_grad", "step"] * STEPS and not task.net[0].weight[:, :2].any()


@pytest.mark.parametrize(
    "make", [lambda: torch.ones(3, requires_grad=True), lambda: torch.nn.Linear(3, 1).bias]
)
def test_a_tensor_that_no_checkpoint_would_hold_is_refused(make):
    task = Toy(lambda net: SGD([*net.parameters(), make()]))
    with pytest.raises(UsageError, match="neither saved nor synchronised"):
        trainer().fit(task, data())
    assert not task.seen


def falling_rates(folder, stops=(), **options):
    """The score never improves, so the rate halves whenever the plateau steps."""

    def make():
        plateau = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=9)
        return parts(plateau, **options)

    fit_with_stops(folder, make, stops, val_check_interval=1)
    return [rate for _, rate in sorted(dict(column_of(folder, "lr")).items())]


def test_a_plateau_steps_at_the_interval_that_is_stated(tmp_path):
    plain = lr_scheduler.ReduceLROnPlateau(
        optimizer := SGD(small_net().parameters(), 0.5), factor=0.5, patience=0, threshold=9
    )
    falling_rates(tmp_path / "a", scheduler_interval="step")
    for _, loss in column_of(tmp_path / "a", "val/loss"):
        plain.step(loss)
    groups = checkpoint_of(tmp_path / "a")["state"]["optimizer/0"]["optimizer"]["param_groups"]
    assert groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.02
    falling_rates(tmp_path / "b", [1, 3, 4], scheduler_interval="step")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert min(falling_rates(tmp_path / "c")) >= 0.25
    with pytest.raises(UsageError, match="only once per epoch"):
        falling_rates(tmp_path / "d", scheduler_interval="step", scheduler_monitor="train/loss")


@pytest.mark.parametrize("scheduler", [None, "cosine", "plateau"])
def test_early_stopping_says_when_it_cuts_a_schedule_short(caplog, scheduler):
    task, splits, _ = parts(EVERY_SCHEDULER.get(scheduler))
    trainer(max_epochs=9).fit(task, splits, callbacks=[EarlyStopping(patience=1, min_delta=9)])
    assert ("schedule short, at step 6 of 27" in caplog.text) == (scheduler == "cosine")
