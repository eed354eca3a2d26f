"""The update path against plain PyTorch loops, on one process and under DDP."""

from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from harness import assert_identical, assert_same_run, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from parts import Rows, Toy, fit_with_stops, points, small_net, trainer
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.optim import LBFGS, SGD, Adam, AdamW, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.gradient_norm import GradientNorm
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.engine import Data, Optimization, Task
from torchbed.engine.containers import map_leaves
from torchbed.tasks.classifier import Classifier
from torchbed.tasks.schedulers import WarmupCosine
from torchbed.utils.errors import UsageError

ranks = pytest.mark.parametrize("size", [1, 2])


def batches(dataset, size, epochs=2):
    return [dataset[start : start + size] for start in range(0, len(dataset), size)] * epochs


def assert_close(weights, module):
    torch.testing.assert_close(weights, dict(module.state_dict()), rtol=0, atol=1e-5)


def fit(make_task, dataset, batch_size, options, callbacks=()):
    task, rows = make_task(), Rows()
    data = Data(dataset, batch_size=batch_size, shuffle=False)
    trainer(**options).fit(task, data, callbacks=callbacks, loggers=[rows])
    return dict(task.net.state_dict()), rows


def plain_sgd(groups, clip=None):
    net, losses, norms = small_net(), [], []
    optimizer = SGD(net.parameters(), 0.1, 0.9)
    for inputs, labels in groups:
        optimizer.zero_grad()
        loss = cross_entropy(net(inputs), labels)
        loss.backward()
        losses.append(loss.item())
        norms.append(sum(parameter.grad.abs().sum() for parameter in net.parameters()).item())
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()
    return net, losses, norms


def test_weights_equal_a_plain_loop_over_the_same_shuffled_batches():
    task = Toy()
    trainer(max_epochs=4).fit(task, Data(points(), points(20, 1), batch_size=8), seed=0)
    assert len(task.seen) == 4 * 7
    assert not torch.equal(task.seen[0][0], task.seen[7][0])
    assert_identical(task.net.state_dict(), plain_sgd(task.seen)[0].state_dict())


@pytest.mark.parametrize("size", [1, 2, 3])
def test_accumulation_and_clipping_equal_the_large_batch(size):
    # 51 samples: the last window has one full batch and one of a single sample.
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "log_every_n_steps": 1}
    weights, rows = on_ranks(size, fit, Toy, points(51), 5, options, [GradientNorm(1)])[0]
    net, losses, norms = plain_sgd(batches(points(51), 15), clip=0.3)
    assert_close(weights, net)
    assert list(rows.column("train/loss_step").values()) == pytest.approx(losses, abs=1e-5)
    assert list(rows.column("grad_norm").values()) == pytest.approx(norms, abs=1e-4)
    mean = sum(loss * count for loss, count in zip(losses, [15, 15, 15, 6], strict=False)) / 51
    assert rows.column("train/loss")[4] == pytest.approx(mean, abs=1e-6)


class Masked(Toy):
    def training_step(self, batch):
        inputs, labels = batch
        return {"loss": cross_entropy(self.net(inputs), labels), "weight": (labels >= 0).sum()}


@ranks
def test_unequal_weights_equal_the_large_batch(size):
    dataset = points(48)
    dataset.tensors[1][[0, 1, 2, 3, 5, 6, 7, 20, 21, 30, 47]] = -100  # the first batch counts 0
    weights, _ = on_ranks(size, fit, Masked, dataset, 4, {"accumulate_grad_batches": 4})[0]
    assert_close(weights, plain_sgd(batches(dataset, 16))[0])


def lbfgs(net):
    return LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe")


@ranks
def test_lbfgs(size):
    options = {"accumulate_grad_batches": 2, "precision": 64}
    weights, _ = on_ranks(size, fit, partial(Toy, lbfgs), points(), 13, options)[0]
    net = small_net().double()
    optimizer = lbfgs(net)
    for inputs, labels in batches(points(), 26):

        def closure(inputs=inputs, labels=labels):
            optimizer.zero_grad()
            loss = cross_entropy(net(inputs.double()), labels)
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_close(weights, net)


def test_a_closure_replays_its_dropout():
    task, masks = Toy(lbfgs, dropout=0.5), []
    task.net[3].register_forward_hook(lambda module, inputs, output: masks.append(output == 0))
    trainer(max_steps=1).fit(task, Data(points()))
    assert len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)


class SAM(torch.optim.Optimizer):
    """As it is usually written: around another optimizer, whose state its own lacks."""

    def __init__(self, net):
        super().__init__(net.parameters(), {})
        self.base = SGD(self.param_groups, 0.1, 0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM requires a closure"
        weights = self.param_groups[0]["params"]
        before = [each.clone() for each in weights]
        norm = nn.utils.get_total_norm([each.grad for each in weights])
        for each in weights:
            each.add_(0.5 * each.grad / norm)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for each, old in zip(weights, before, strict=True):
            each.copy_(old)
        self.base.step()


class StatedSAM(SAM):
    needs_closure = True

    def step(self, closure):
        super().step(closure)


@pytest.mark.parametrize(("size", "kind"), [(1, SAM), (1, StatedSAM), (2, SAM)])
def test_sam(size, kind):
    options = {"accumulate_grad_batches": 2, "log_every_n_steps": 1}
    weights, rows = on_ranks(size, fit, partial(Toy, kind), points(), 13, options)[0]
    optimizer, losses = SAM(net := small_net()), []
    for inputs, labels in batches(points(), 26):
        optimizer.zero_grad()
        (loss := cross_entropy(net(inputs), labels)).backward()
        losses.append(loss.item())
        optimizer.step(lambda: cross_entropy(net(inputs), labels).backward())  # noqa: B023
    assert_close(weights, net)
    assert list(rows.column("train/loss_step").values()) == pytest.approx(losses, abs=1e-5)


def test_sam_resumes_with_its_inner_optimizers_momentum_and_rate(tmp_path):
    def make():
        halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
        task = Toy(lambda net: Optimization(SAM(net), halving), dropout=0.2)
        return task, Data(points(), batch_size=20), []

    for name, stops in (("unbroken", []), ("broken", [2, 4])):
        fit_with_stops(tmp_path / name, make, stops, max_epochs=3)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_an_optimizer_that_does_not_ask_for_a_closure_gets_none():
    class Usual(SGD):
        def step(self, closure=None):
            if closure is not None:
                closure()
            super().step()

    task = Toy(lambda net: Usual(net.parameters()))
    assert trainer().fit(task, Data(points())).global_step == len(task.seen)


def test_an_optimizer_that_asks_after_it_has_moved_the_weights_is_refused():
    class Late(SGD):
        def step(self, closure=None):
            super().step()
            assert closure, "It needs a closure."

    with pytest.raises(UsageError, match="needs_closure = True"):
        trainer().fit(Toy(lambda net: Late(net.parameters())), Data(points()))


class Graph:
    def __init__(self, **tensors):
        self.store = tensors

    def to(self, device):
        return self


def test_a_batch_object_follows_the_precision():
    class OnGraphs(Toy):
        def training_step(self, graph):
            return super().training_step((graph.store["x"], graph.store["y"]))

    inputs, labels = points(7).tensors
    graph = Graph(x=inputs, y=labels)
    trainer(precision=64).fit(task := OnGraphs(), Data([graph]))
    assert [each.dtype for each in task.seen[0]] == [torch.float64, torch.long]
    assert graph.store["x"] is inputs


def test_emas_warm_up_follows_its_formula():
    task, ema, history = Toy(), EMA(0.5, warmup=True), []
    task.net.register_forward_pre_hook(lambda net, _: history.append(net[0].bias.detach().clone()))
    trainer(max_epochs=12).fit(task, Data(points()), callbacks=[ema])
    average, *later = [*history[1:], task.net[0].bias]
    for earlier, bias in enumerate(later, 1):
        decay = min(0.5, (1 + earlier) / (10 + earlier))
        average = decay * average + (1 - decay) * bias
    torch.testing.assert_close(ema.average["net.0.bias"], average)


def two_optimizers(net):
    return [SGD(net[0].parameters(), 0.1), Adam(net[4].parameters(), 0.01)]


def without_decay_on_biases():
    return Classifier(
        small_net(),
        optimizer=partial(AdamW, lr=0.01, weight_decay=0.5),
        decay_norms_and_biases=False,
    )


def two_groups(net):
    biases = {"params": [net[0].bias, net[4].bias], "weight_decay": 0}
    return [AdamW([{"params": [net[0].weight, net[4].weight]}, biases], 0.01, weight_decay=0.5)]


@ranks
@pytest.mark.parametrize(
    ("task", "make"),
    [(partial(Toy, two_optimizers), two_optimizers), (without_decay_on_biases, two_groups)],
)
def test_several_optimizers_and_groups(size, task, make):
    weights, _ = on_ranks(size, fit, task, points(), 8, {})[0]
    net = small_net()
    optimizers = make(net)
    for inputs, labels in batches(points(), 8):
        net.zero_grad()
        cross_entropy(net(inputs), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(weights, net)


class Duel(Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.ModuleDict({"forger": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})

    def training_step(self, batch, objective):
        fake = self.net["critic"](self.net["forger"](batch[0].flip(1)))
        if objective == "forger":
            return softplus(-fake).mean()
        return softplus(fake).mean() + softplus(-self.net["critic"](batch[0])).mean()

    def configure_optimizers(self):
        return [
            Optimization(SGD(self.net[name].parameters(), 0.1), objective=name)
            for name in ("critic", "forger")
        ]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_objectives_take_turns(size):
    weights, rows = on_ranks(size, fit, Duel, points(), 4, {"accumulate_grad_batches": 2})[0]
    task = Duel()
    plans = task.configure_optimizers()
    for batch in batches(points(), 8):
        for plan in plans:
            task.zero_grad()
            task.training_step(batch, plan.objective).backward()
            plan.optimizer.step()
    assert_close(weights, task.net)
    assert list(rows.column("train/forger_loss")) == [7, 14]


@dataclass(frozen=True)
class Frozen:
    inner: object


CONTAINERS = [
    *(lambda x, kind=kind: kind({"a": x}) for kind in (dict, OrderedDict, Counter, UserDict)),
    lambda x: defaultdict(list, a=x),
    lambda x: [x],
    lambda x: (x,),
    namedtuple("Named", "a"),
    Frozen,
]


@given(st.lists(st.sampled_from(CONTAINERS), max_size=4))
def test_mapping_keeps_every_container_and_replaces_its_values(containers):
    def nest(value):
        for container in containers:
            value = container(value)
        return value

    tree = nest(torch.tensor(1))
    assert repr(map_leaves(lambda x: x + 2, tree)) == repr(nest(torch.tensor(3)))
    assert repr(tree) == repr(nest(torch.tensor(1)))


@ranks
@pytest.mark.parametrize("precision", [64, "bf16-mixed", "16-mixed"])
def test_precision(size, precision):
    options = {"precision": precision, "gradient_clip_val": 0.5}
    weights, _ = on_ranks(size, fit, Toy, points(), 8, options)[0]
    net = small_net().double() if precision == 64 else small_net()
    optimizer = SGD(net.parameters(), 0.1, 0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "16-mixed")
    dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
    for inputs, labels in batches(points(), 8):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=precision != 64):
            loss = cross_entropy(net(inputs.to(net[0].weight.dtype)), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    tolerance = 0 if size == 1 else 1e-12 if precision == 64 else 1e-2  # ranks round apart
    torch.testing.assert_close(weights, dict(net.state_dict()), rtol=0, atol=tolerance)


def fused_sgd_moves_half_weights():
    weight = torch.ones(32, dtype=torch.float16, requires_grad=True)
    weight.sum().backward()
    SGD([weight], 0.1, fused=True).step()
    return bool((weight < 1).all())


@pytest.mark.skipif(not fused_sgd_moves_half_weights(), reason="a fault in torch 2.9's CPU kernel")
def test_a_fused_optimizer_trains_half_weights_in_16_mixed():
    task = Toy(lambda net: SGD(net.parameters(), 0.1, fused=True)).half()
    before = task.net[0].weight.clone()
    trainer(precision="16-mixed").fit(task, Data(points(), batch_size=8))
    assert task.net[0].weight.isfinite().all() and not torch.equal(task.net[0].weight, before)


@pytest.mark.slow
@ranks
def test_compile(size):
    weights, _ = on_ranks(size, fit, Toy, points(), 8, {"compile": True})[0]
    assert_close(weights, plain_sgd(batches(points(), 8))[0])


@pytest.mark.parametrize("first", [32, 64, "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("second", [32, 64, "16-mixed"])
def test_a_checkpoint_loads_in_any_precision(tmp_path, first, second):
    data, make = Data(points(), points(20, 1)), lambda net: Adam(net.parameters(), fused=True)
    saved = trainer(precision=first).fit(Toy(make), data, folder=tmp_path)
    later = trainer(precision=second, max_epochs=3, deterministic=True)
    assert later.validate(Toy(), data, tmp_path) == pytest.approx(
        {"val/loss": saved.metrics["val/loss"]}, abs=0.01
    )
    assert later.fit(Toy(make), data, folder=tmp_path, ckpt_path=tmp_path).global_step == 3


def averaged_result():
    task, data = Toy(), Data(points(), points(20, 1), batch_size=8, shuffle=False)
    return trainer().fit(task, data, callbacks=[EMA(0.8)]), dict(task.net.state_dict())


@ranks
def test_evaluation_uses_the_moving_average(size):
    result, weights = on_ranks(size, averaged_result)[0]
    net = small_net()
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    optimizer = SGD(net.parameters(), 0.1, 0.9)
    for inputs, labels in batches(points(), 8):
        optimizer.zero_grad()
        cross_entropy(net(inputs), labels).backward()
        optimizer.step()
        average.update_parameters(net)
    inputs, labels = points(20, 1).tensors
    assert result.metrics["val/loss"] == pytest.approx(
        cross_entropy(average(inputs), labels).item()
    )
    assert_close(weights, net)


@pytest.mark.parametrize(
    ("scheduler", "by_step"),
    [
        (partial(lr_scheduler.OneCycleLR, max_lr=0.5), True),
        (partial(WarmupCosine, warmup=3), True),
        (partial(lr_scheduler.StepLR, step_size=1, gamma=0.5), False),
    ],
)
def test_a_scheduler_finds_its_interval_and_length(scheduler, by_step):
    task = partial(Toy, lambda net: Optimization(SGD(net.parameters(), 0.1, 0.9), scheduler))
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "log_every_n_steps": 1}
    _, rows = fit(task, points(), 8, options, [LearningRate()])
    optimizer, expected = SGD(small_net().parameters(), 0.1, 0.9), []
    plain = scheduler(optimizer, **({"total_steps": 12} if by_step else {}))
    for step in range(1, 13):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if by_step or step % 4 == 0:
            plain.step()
    assert list(rows.column("lr").values()) == expected


def test_plateau_follows_the_validation_loss():
    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.05)
    task, rows = Toy(lambda net: Optimization(SGD(net.parameters(), 0.5), plateau)), Rows()
    data = Data(points(), points(20, 1), batch_size=8)
    trainer(max_epochs=7).fit(task, data, callbacks=[LearningRate()], loggers=[rows], seed=0)
    optimizer, expected = SGD(small_net().parameters(), 0.5), []
    plain = plateau(optimizer)
    for loss in rows.column("val/loss").values():
        expected.append(optimizer.param_groups[0]["lr"])
        plain.step(loss)
    assert list(rows.column("lr").values()) == expected and expected[-1] < 0.5


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        (partial(Toy, lbfgs), {"precision": "16-mixed"}, "closure"),
        (partial(Toy, StatedSAM), {"precision": "16-mixed"}, "with a closure"),
        (partial(Toy, lambda net: {"optimizer": None}), {}, "Optimization"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(task, options, words):
    task = task()
    with pytest.raises(UsageError, match=words):
        trainer(**options).fit(task, Data(points()))
    assert not task.seen
