"""Schedule-free optimizers against the loop in their own docs."""

import copy

import pytest
import schedulefree
import torch
from harness import assert_identical, assert_same_run, checkpoint_of, column_of, on_ranks
from parts import Toy, fit_with_stops, points, small_net, trainer
from test_optimizers import EPOCHS, data, plain_epoch
from torch.nn.functional import cross_entropy
from torch.optim import SGD

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Optimization
from torchbed.tasks.schedulers import WarmupCosine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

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
