"""Other libraries' schedulers and optimizers against their own loops, and scaled rates."""

import copy
from contextlib import ExitStack
from functools import partial, wraps

import numpy as np
import pytest
import schedulefree
import torch
from harness import assert_identical, assert_same_run, checkpoint_of, column_of, on_ranks
from parts import Toy, fit_with_stops, points, small_net, trainer
from test_resume import EVERY_SCHEDULER
from timm import scheduler as timm
from torch.nn.functional import cross_entropy
from torch.optim import SGD, AdamW, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import optimization as hf

from torchbed.callbacks.learning_rate import LearningRate
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Data, Optimization, UsageError
from torchbed.engine.optim.stepping import step_optimizer
from torchbed.tasks.classifier import Classifier
from torchbed.tasks.schedulers import WarmupCosine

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
    "numpy": (partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: np.cos(n / 9)), {}, "epoch"),
}
if hasattr(hf, "GreedyLR"):  # the oldest supported transformers lacks it
    FOREIGN["greedy"] = (partial(hf.GreedyLR, patience=0, factor=0.5, threshold=0.2), {}, "score")


@pytest.mark.parametrize("name", FOREIGN)
def test_a_scheduler_follows_its_own_docs_and_continues(tmp_path, caplog, name):
    caplog.set_level("INFO")
    factory, length, usage = FOREIGN[name]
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


def test_an_interval_that_may_be_wrong_gets_a_warning(tmp_path, caplog):
    def noam(optimizer, warmup_steps=4):
        return lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / warmup_steps))

    assert rates(tmp_path / "a", noam, scheduler_interval="step")[:3] == [0.125, 0.25, 0.375]
    assert not caplog.text
    rates(tmp_path / "b", noam)
    assert "warmup_steps" in caplog.text and "scheduler_interval" in caplog.text


@pytest.mark.parametrize("name", [*EVERY_SCHEDULER, "timm", "linear with warm-up"])
def test_a_scaled_rate_keeps_its_ratio_under_every_scheduler(tmp_path, name):
    scheduler = {**EVERY_SCHEDULER, "timm": FOREIGN["timm"][0], "linear with warm-up": LINEAR}[name]
    scale = {"lr_scale": {"net": 0.25, "net.4": 1}}  # the longer pattern counts
    body = rates(tmp_path / "a", scheduler, [4], "lr/0_0", **scale)
    head = list(dict(column_of(tmp_path / "a", "lr/0_1")).values())
    assert body == [0.25 * rate for rate in head]
    if name == "plateau":
        assert head[-1] < head[0]
    else:
        assert head == rates(tmp_path / "b", scheduler)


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


SCHEDULE_FREE = {
    "adamw": lambda net: schedulefree.AdamWScheduleFree(net.parameters(), 0.05, warmup_steps=2),
    "sgd": lambda net: schedulefree.SGDScheduleFree(net.parameters(), 0.3),
    "wrapper": lambda net: schedulefree.ScheduleFreeWrapper(SGD(net.parameters(), 0.3)),
}


def fit_schedule_free(folder, name, batch_norm=False, stops=(), **options):
    def make():
        task = Toy(SCHEDULE_FREE[name], batch_norm=batch_norm)
        return task, data(), [ModelCheckpoint(every_n_steps=2)]

    task, result = fit_with_stops(folder, make, stops, max_epochs=EPOCHS, **options)
    return dict(task.net.state_dict()), result.metrics


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_a_schedule_free_optimizer_follows_its_own_docs(tmp_path, name, batch_norm):
    weights, metrics = fit_schedule_free(tmp_path / "a", name, batch_norm)
    net, losses = small_net(batch_norm=batch_norm), []
    optimizer = SCHEDULE_FREE[name](net)
    for _ in range(EPOCHS):
        optimizer.train()
        plain_epoch(net, optimizer)
        # Adam blows up the round trip's rounding in a bias before BatchNorm, so a copy makes it.
        scored, switched = copy.deepcopy((net, optimizer)) if batch_norm else (net, optimizer)
        switched.eval()
        for inputs in points(24).tensors[0].split(8):
            scored(inputs)
        losses.append(
            cross_entropy(scored.eval()(points(9, 1).tensors[0]), points(9, 1).tensors[1]).item()
        )
    assert [x for _, x in column_of(tmp_path / "a", "val/loss")] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(weights["4.weight"], scored[4].weight, rtol=0, atol=1e-4)
    again = trainer().test(Toy(batch_norm=batch_norm), data(), tmp_path / "a")
    assert again["test/loss"] == metrics["test/loss"] == metrics["val/loss"]
    fit_schedule_free(tmp_path / "b", name, batch_norm, [1, 3, 7])
    assert_same_run(tmp_path / "a", tmp_path / "b")
    often, _ = fit_schedule_free(tmp_path / "c", name, batch_norm, val_check_interval=1)
    assert_identical(often, weights)


def test_schedule_free_on_two_ranks(tmp_path):
    alone = fit_schedule_free(tmp_path / "a", "sgd")
    for result in on_ranks(2, fit_schedule_free, tmp_path / "b", "sgd", False, [4]):
        torch.testing.assert_close(result, alone, rtol=0, atol=1e-5)


def test_a_new_schedule_keeps_what_an_optimizer_counts_in_its_groups(tmp_path):
    def make():
        task = Toy(lambda net: Optimization(SCHEDULE_FREE["adamw"](net), WarmupCosine))
        return task, data(), []

    for epochs in (1, 2):
        fit_with_stops(tmp_path, make, max_epochs=epochs)
    assert checkpoint_of(tmp_path)["state"]["optimizer/0"]["optimizer"]["param_groups"][0]["k"] == 6


@pytest.mark.parametrize("watcher", ["pre", "post", "global", "patch", "class", "profiler"])
def test_whatever_watches_an_optimizers_step_sees_every_one(watcher):
    class Own(torch.optim.Optimizer):
        def step(self):
            weight.data -= 0.25

    def noting(step):
        return wraps(step)(lambda *args: (seen.append(1), step(*args))[1])

    seen, weight = [], torch.ones(1, requires_grad=True)
    optimizer = Own([weight], {"lr": 1})
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step_optimizer(optimizer)
    with ExitStack() as stack:
        if watcher in ("pre", "post"):
            getattr(optimizer, f"register_step_{watcher}_hook")(lambda *_: seen.append(1))
        elif watcher == "global":
            hook = register_optimizer_step_post_hook(lambda *_: seen.append(1))
            stack.callback(hook.remove)
        elif watcher == "patch":
            optimizer.step = noting(optimizer.step)
        elif watcher == "class":
            del optimizer.step
            Own.step = noting(Own.step)
        else:
            profile = stack.enter_context(torch.profiler.profile())
        step_optimizer(optimizer)
    if watcher == "profiler":
        seen = [event for event in profile.events() if event.name.startswith("Optimizer.step")]
    assert len(seen) == 1 and weight.item() == 0.5
