"""The trainer runs no hidden step, and an evaluation leaves the task as it found it."""

import copy

import pytest
import torch
from harness import assert_identical, assert_same_run, column_of
from parts import Toy, fit_with_stops, points, trainer
from torch import nn

from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.ema import EMA
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, UsageError


class Counting(Toy):
    def __init__(self):
        super().__init__()
        self.calls = []

    def training_step(self, batch):
        self.calls.append("train" if self.training else "val")
        loss = super().training_step(batch)
        return {"loss": loss, "reward": -loss}


class Probe(Callback):
    def on_evaluate(self, context):
        context.task.calls.append("probe")
        context.log("probe", 1.0)


@pytest.mark.parametrize("sanity", [0, 1])
@pytest.mark.parametrize("watched", ["auto", "train/reward", "val/reward", "val/probe"])
def test_only_the_sanity_check_runs_beside_a_plain_loops_steps(tmp_path, watched, sanity):
    def make():
        best = ModelCheckpoint(watched, "auto" if watched == "auto" else "max")
        return Counting(), Data(points(16), points(8, 1), batch_size=8), [best, Probe()]

    for epochs in (1, 2):
        task, _ = fit_with_stops(tmp_path, make, max_epochs=epochs, num_sanity_val_steps=sanity)
        epoch = ["train", "train", "val", "probe"]
        assert task.calls[: sanity + 4] == ["val"] * sanity + epoch
        assert task.calls[sanity + 4 :] in ([], ["val", "probe"])  # the best checkpoint's scores


@pytest.mark.parametrize("every", [1, 2])
def test_without_a_sanity_check_the_first_validation_settles_the_monitors(tmp_path, every):
    def make():
        task = Toy(lambda net: torch.optim.SGD(net.parameters(), 0.1, maximize=True))
        return task, Data(points(), points(9, 1)), [ModelCheckpoint(), EarlyStopping(patience=2)]

    options = {"max_epochs": 9, "check_val_every_n_epoch": every}
    _, expected = fit_with_stops(tmp_path / "a", make, **options)
    _, result = fit_with_stops(tmp_path / "b", make, [1, 2], num_sanity_val_steps=0, **options)
    assert result == expected and (result.best_step, result.global_step) == (every, 3 * every)
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "sanity", "steps"),
    [("val/los", 2, 0), ("val/los", 0, 1), ("train/los", 2, 1), ("test/loss", 0, 0)],
)
def test_a_metric_that_never_comes_is_refused_as_soon_as_that_is_known(name, sanity, steps):
    task, callbacks = Toy(), [EarlyStopping(name, "min")]
    with pytest.raises(UsageError, match=f"{name} is not produced.*Did you mean"):
        trainer(num_sanity_val_steps=sanity).fit(
            task, Data(points(), points()), callbacks=callbacks
        )
    assert len(task.seen) == steps


class Restless(Toy):
    """Each step changes all that it can, in any stage."""

    def __init__(self):
        super().__init__(batch_norm=True)
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("first", None)
        self.calls = self.queue_length = 0

    def training_step(self, batch):
        self.train()
        for target, online in zip(self.target.parameters(), self.net.parameters(), strict=True):
            target.data.lerp_(online.data, 0.1)
        assert len(self.queue) == self.queue_length
        self.queue, self.queue_length = torch.cat([self.queue, batch[0][0]]), len(self.queue) + 4
        self.first = batch[0].mean() if self.first is None else self.first
        self.calls += 1
        offset = self.target(batch[0]) + self.queue.mean() + self.first
        return nn.functional.cross_entropy(self.net(batch[0]) * offset / self.calls, batch[1])

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("averages", [False, True])
def test_an_evaluation_leaves_the_task_as_it_found_it(averages):
    def state(val, **options):
        task, data = Restless(), Data(points(), val, val, batch_size=10)
        trainer(**options).fit(task, data, callbacks=[EMA()] * averages, seed=0)
        return task.state_dict()

    assert_identical(state(points(20, 1), val_check_interval=2), state(None))


def test_each_validation_starts_from_the_same_state(tmp_path):
    def make():
        task = Toy(lambda net: torch.optim.SGD(net.parameters(), 0.0), batch_norm=True)
        task.net[1].momentum, step = 0.5, task.training_step
        task.training_step = lambda batch: task.net[4].bias.sum()
        task.validation_step = lambda batch: (task.train()(batch[0]), task.eval(), step(batch))[2]
        return task, Data(points(), points(20, 1)), []

    fit_with_stops(tmp_path, make, max_epochs=3)
    assert len({loss for _, loss in column_of(tmp_path, "val/loss")}) == 1


def test_building_lazy_modules_changes_nothing_else():
    task = Restless()
    before, task.lazy = copy.deepcopy(task.state_dict()), nn.LazyLinear(1)
    task.training_step = lambda batch: (
        Restless.training_step(task, batch) + task.lazy(batch[0]).sum()
    )
    trainer(limit_train_batches=0).fit(task, Data(points()))
    assert task.lazy.weight.shape == (1, 4)
    assert_identical({name: task.state_dict()[name] for name in before}, before)
