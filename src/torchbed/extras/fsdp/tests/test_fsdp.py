"""Sharded training gives one process's numbers, also where a rank has no samples."""

import copy
import os
from collections import Counter
from functools import cache, partial

import pytest
import schedulefree
import torch
from harness import on_ranks
from parts import CountCollectives, Rows, Stream, points, rank, trainer
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.freeze import Freeze
from torchbed.callbacks.gradient_norm import GradientNorm
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.engine import Callback, Data, Mean, Optimization, Sum, Task, UsageError
from torchbed.engine.shards import is_sharded, local, whole
from torchbed.extras.fsdp.order import OrderCheck

ADAM = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1, fused=True)
OPTIONS = {}  # for every trainer of this process


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 2), nn.Linear(2, 7)  # two rows leave a rank without any

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Deep(Task):
    block = Block

    def __init__(self, optimizer=ADAM):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(4, 7), nn.Linear(7, 3)
        self.blocks = nn.Sequential(*(self.block() for _ in range(3)))
        self.optimizer, self.spec = optimizer, {}

    def forward(self, x):
        return self.head(self.blocks(self.first(x)))

    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self(batch[0])
        return {"loss": cross_entropy(logits, batch[1]), "count": Sum(torch.tensor(len(logits)))}

    def example_input(self):
        return torch.ones(2, 4, device=self.head.weight.device)

    def configure_optimizers(self):
        return self.optimizer([each for each in self.parameters() if each.is_floating_point()])


class Odd(Deep):
    """A scalar, an integer, tied weights within and across blocks, and one block used twice."""

    def __init__(self, optimizer=ADAM):
        super().__init__(optimizer)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.order = nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False)
        self.half_frozen = nn.Parameter(torch.ones(3, dtype=torch.bfloat16), requires_grad=False)
        self.blocks.extend([Block(), self.blocks[0]])
        self.blocks[2].up.weight = self.blocks[1].up.weight
        self.again = nn.Linear(7, 3)
        self.again.weight = self.head.weight

    def forward(self, x):
        x = self.blocks(self.first(x))
        return (self.scale * self.head(x) + self.again(x.tanh()))[:, self.order] * self.half_frozen


class Scaled(Deep):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.scale * super().forward(x).float()


class Routed(Deep):
    """The step number decides which blocks run, so it is the same on all ranks."""

    def forward(self, inputs):
        x = self.first(inputs)
        for index, block in enumerate(self.blocks):
            if (self.progress.step + index) % 3:
                x = block(x)
        return self.head(x)


class Experts(Block):
    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x):
        if (chosen := x[:, 0] > 0.7).any():
            x = x.index_put((chosen,), self.rare(x[chosen]))
        return super().forward(x)


class Mixture(Deep):
    block = Experts


class Filtering(Deep):
    """A rank that has no sample left returns a weight of 0. All ranks skip some updates."""

    def training_step(self, batch):
        if self.training and self.progress.step % 4 == 1:
            return None
        kept = batch[0][:, 0] > -0.2
        losses = cross_entropy(self(batch[0]), batch[1], reduction="none")
        return Mean(losses[kept].sum() / kept.sum().clamp(min=1), kept.sum())


class Summing(Deep):
    def training_step(self, batch):
        return Sum(super().training_step(batch) * len(batch[1]) / 10)


class Contrasting(Deep):
    def training_step(self, batch):
        logits = self(batch[0])
        everyone = self.all_gather(logits)
        return cross_entropy(logits - everyone.mean(0), batch[1])


class Distilling(Deep):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(nn.Sequential(self.first, self.blocks, self.head))
        self.teacher.requires_grad_(False).eval()

    def training_step(self, batch):
        logits = self(batch[0])
        return cross_entropy(logits, batch[1]) + (logits - self.teacher(batch[0])).square().mean()


class Teaching(Callback):
    def on_step_end(self, context):
        task = context.task
        student = nn.Sequential(task.first, task.blocks, task.head)
        for own, other in zip(task.teacher.parameters(), student.parameters(), strict=True):
            own.data.lerp_(other.data, 0.3)


class TwoLosses(Deep):
    def training_step(self, batch, objective):
        return super().training_step(batch) * (2 if objective == "inner" else 1)

    def configure_optimizers(self):
        outer = [*self.first.parameters(), *self.blocks[0].parameters()]
        inner = [*self.blocks[1:].parameters(), *self.head.parameters()]
        return [Optimization(ADAM(x), objective=n) for n, x in (("outer", outer), ("inner", inner))]


class Generating(Deep):
    """How often a prediction runs the network depends on the sample."""

    def predict_step(self, batch):
        counts = [int(x[0].abs() * 3) + 1 for x in batch[0]]
        pairs = zip(batch[0], counts, strict=True)
        return torch.stack([sum(self(x[None])[0] for _ in range(n)) / n for x, n in pairs])

    def reduce_epoch(self, stage, means, outputs):
        return {"probe": self.head(self.blocks[1](self.first(self.example_input()))).sum()}


class Convolving(Deep):
    """Its blocks are single layers, whose outputs are views that are changed in place."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 7, 3, padding=1).to(memory_format=torch.channels_last)
        layers = [spectral_norm(nn.Linear(7, 7)), nn.ReLU(True), nn.Linear(7, 7), nn.ReLU(True)]
        self.blocks = nn.Sequential(*layers, nn.Linear(7, 7), nn.ReLU(True))
        self.recurrent = nn.GRU(7, 7, batch_first=True)

    def forward(self, x):
        x = self.first(x[..., None, None].expand(-1, -1, 2, 2)).flatten(2).mT.contiguous()
        return self.head(self.recurrent(self.blocks(x))[0][:, -1])


class Penalised(Block):
    """Its penalty comes after its output, and leaves by another way."""

    def forward(self, x):
        output = super().forward(x)
        self.penalty = self.up(output).square().mean() + self.down.weight.square().sum()
        return output


class Auxiliary(Deep):
    block = Penalised

    def __init__(self):
        super().__init__(SGD)
        self.prior = nn.ModuleList(Gaussian(7, 7) for _ in range(2))

    def training_step(self, batch):
        self(batch[0]).detach()  # a pass that the loss doesn't use
        loss = super().training_step(batch) + sum(each.penalty for each in self.blocks) / 10
        x = self.first(batch[0])
        return loss - sum(each(x).log_prob(x).mean() for each in self.prior) / 10


class Gaussian(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0)


class Marked(Deep):
    """Attributes on parameters."""

    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight.decays = self.first.weight.decays = True

    def training_step(self, batch):
        assert self.first.weight.decays
        return super().training_step(batch)

    def configure_optimizers(self):
        decays = {x: 0.5 * getattr(x, "decays", False) for x in self.parameters()}
        return SGD([{"params": [x], "weight_decay": decay} for x, decay in decays.items()])


class Probing(Callback):
    def on_step_end(self, context):
        context.log("probe", context.task(context.task.example_input()).sum())
        context.log("norm", context.task.head.weight.norm())
        context.log("mean", sum(x.sum().item() for x in context.task.parameters()) / 10)

    def on_epoch_end(self, context):
        context.task(context.task.example_input()).sum().backward()

    def on_evaluate(self, context):
        context.log("first", context.task(next(context.batches("val"))[0]).mean())


def fit(task, strategy, train=None, val=None, callbacks=(), **options):
    """49 samples in batches of 12 leave one for the last, so most ranks get none of it."""
    data = Data(train or points(49), val or points(13, 1), points(26, 2), batch_size=12)
    data.shuffle, data.sharded, rows = False, False, Rows()
    fitting = trainer(strategy=strategy, log_every_n_steps=1, **OPTIONS, **options)
    result = fitting.fit(task, data, callbacks=list(callbacks), loggers=[rows], seed=0)
    weights = {name: whole(each).to("cpu", copy=True) for name, each in task.state_dict().items()}
    again = fitting.test(task, data)
    predicted = torch.cat([each.output for each in fitting.predict(task, data)])
    return weights, result.metrics, rows.rows, again, predicted


def extras():
    return [EMA(0.8), GradientNorm(per_parameter=True), ModelSummary()]


SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01, fused=True)
CASES = {
    "plain": lambda s: fit(Deep(), s),
    "accumulated and clipped": lambda s: fit(
        Odd(), s, callbacks=extras(), accumulate_grad_batches=2, gradient_clip_val=0.2
    ),
    "recomputed": lambda s: fit(Odd(SGD), s, activation_checkpointing=True, precision=64),
    "chosen blocks": lambda s: fit(Deep(), s, blocks=["head", "blocks.*.up", "blocks.1"]),
    "no blocks": lambda s: fit(Deep(SGD), s, blocks=[]),
    "thawed": lambda s: fit(Deep(), s, callbacks=[Freeze(["first", "blocks.0", "*.up"], 1)]),
    "routed": lambda s: fit(Routed(), s, accumulate_grad_batches=2),
    "skipping": lambda s: fit(Filtering(), s, accumulate_grad_batches=2),
    "summing": lambda s: fit(Summing(SGD), s, accumulate_grad_batches=5),
    "gathering": lambda s: fit(Contrasting(SGD), s, accumulate_grad_batches=2),
    "a teacher": lambda s: fit(Distilling(), s, callbacks=[Teaching()]),
    "two losses": lambda s: fit(TwoLosses(), s),
    "generating": lambda s: fit(Generating(), s, callbacks=[Probing(), EMA(0.5)]),
    "views": lambda s: fit(Convolving(), s, callbacks=[EMA(0.5)]),
    "auxiliary losses": lambda s: fit(Auxiliary(), s),
    "marked parameters": lambda s: fit(Marked(), s),
    "stream": lambda s: fit(Deep(), s, train=Stream(points(49))),
    "loader": lambda s: fit(Deep(), s, val=DataLoader(points(13, 1), 4)),
    "schedule-free": lambda s: fit(Deep(partial(schedulefree.AdamWScheduleFree, lr=0.01)), s),
}
if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):  # Older torch refuses this case.
    CASES["experts"] = lambda s: fit(Mixture(), s, find_unused_parameters=True)


def fit_cases(names, node_size, on_gpu):
    """Runs in a process of its own, which it may change."""
    if node_size:
        os.environ["LOCAL_RANK"] = str(rank() % node_size)
        OPTIONS["shard_within_node"] = True
    if on_gpu:  # NCCL lets ranks share a GPU if it takes them for separate machines
        os.environ.update(NCCL_HOSTID=str(rank()), NCCL_SOCKET_IFNAME="lo")
        OPTIONS.update(accelerator="gpu", devices=[0], deterministic=True)
    return {name: CASES[name]("fsdp") for name in names}


def assert_close(sharded, alone, tolerance=1e-5):
    for name, (weights, *logged) in sharded.items():
        expected, *expected_logs = alone[name]
        close = partial(torch.testing.assert_close, rtol=0, msg=lambda x, n=name: f"{n}: {x}")
        close(weights, expected, atol=tolerance)
        close(logged, expected_logs, atol=3 * tolerance)


@cache
def alone(name):
    return CASES[name]("ddp")


def assert_like_one_process(size, names, node_size=None, on_gpu=False):
    ranks = on_ranks(size, fit_cases, names, node_size, on_gpu)
    assert_close(ranks[0], {name: alone(name) for name in names})
    for other in ranks[1:]:
        assert {n: x[1] for n, x in other.items()} == {n: x[1] for n, x in ranks[0].items()}
    assert all(x[1]["val/count"] == 13 and x[1]["test/count"] == 26 for x in ranks[0].values())


def test_one_process_is_a_plain_loop():
    task = Deep()
    optimizer = ADAM(task.parameters())
    inputs, labels = points(49).tensors
    for batch in 2 * list(zip(inputs.split(12), labels.split(12), strict=True)):
        optimizer.zero_grad()
        task.training_step(batch).backward()
        optimizer.step()
    torch.testing.assert_close(alone("plain")[0], task.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_three_ranks_equal_one_process(part):
    assert_like_one_process(3, list(CASES)[part::2])


def test_two_ranks_equal_one_process():
    usual = ["accumulated and clipped", "recomputed", "routed", "skipping"]
    assert_like_one_process(2, [*usual, "auxiliary losses", "marked parameters"])


@pytest.mark.slow
def test_four_ranks_equal_one_process():
    assert_like_one_process(4, ["plain", "accumulated and clipped"])


@pytest.mark.slow
def test_two_nodes_with_a_copy_each_equal_one_process():
    assert_like_one_process(4, ["accumulated and clipped", "routed", "skipping"], node_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(4))
def test_gpu_ranks_equal_one_process(part):
    assert_like_one_process(2, list(CASES)[part::4], on_gpu=True)


@pytest.mark.gpu
def test_two_nodes_of_gpu_ranks_equal_one_process():
    assert_like_one_process(4, ["accumulated and clipped", "routed"], node_size=2, on_gpu=True)


def share_of_state():
    class Look(Callback):
        def on_gradients(self, context):
            self.gradients = sum(local(each.grad).numel() for each in context.task.parameters())

        def on_fit_end(self, context):
            states = context.optimizers[0].state.values()
            self.state = sum(local(state["exp_avg"]).numel() for state in states)

    class Looking(Deep):
        def training_step(self, batch):
            self.whole = [name for name, x in self.named_parameters() if not is_sharded(x)]
            return super().training_step(batch)

    fit(task := Looking(), "fsdp", callbacks=[look := Look()])
    weights = sum(local(each).numel() for each in task.parameters())
    return weights, look.gradients, look.state, task.whole


def test_each_rank_holds_a_share_of_weights_gradients_and_state():
    *counts, during_step = zip(*on_ranks(2, share_of_state), strict=True)
    total = sum(each.numel() for each in Deep().parameters())
    assert all(sum(pair) == total and max(pair) < 0.6 * total for pair in counts)
    assert during_step[0] == ["first.weight", "first.bias", "head.weight", "head.bias"]


def whole_in_backward():
    class Twice(Deep):
        def training_step(self, batch):
            x = self.first(batch[0])
            if x.requires_grad:
                x.register_hook(
                    lambda _: seen.append([is_sharded(b.up.weight) for b in self.blocks])
                )
            with torch.no_grad():
                target = self.blocks(x)
            return cross_entropy(self.head(self.blocks(x + target)), batch[1])

    seen = []
    fit(Twice(), "fsdp", max_steps=2, train=points(48))
    return seen


def test_blocks_are_sharded_again_in_the_backward_pass():
    assert on_ranks(2, whole_in_backward)[0] == [[True] * 3] * 2


class Normed(Block):
    """Its norms and its gate need weights in 32 bits."""

    def __init__(self):
        super().__init__()
        self.norm, self.batch_norm = nn.LayerNorm(7), nn.BatchNorm1d(7).eval()
        self.down, self.gate = spectral_norm(self.down).eval(), nn.Linear(7, 1)
        self.gate.keeps_32_bits = True

    def train(self, mode=True):
        return self

    def forward(self, x):
        self.dtypes = self.up.weight.dtype, x.dtype
        with torch.autocast(x.device.type, enabled=False):
            gate = self.gate(x.float()).sigmoid()
        return gate * self.batch_norm(super().forward(self.norm(x.float()))).float()


def mixed(strategy, *precisions):
    fits = {}
    for precision in precisions:
        task = type("Mixed", (Scaled,), {"block": Normed})(SGD)
        options = {"gradient_clip_val": 1.0, "max_epochs": 1, "callbacks": [ModelSummary()]}
        fits[precision] = fit(task, strategy, train=points(48), precision=precision, **options)
        if strategy == "fsdp":
            dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
            assert task.blocks[1].dtypes == (dtype, torch.float32)
            assert {each.dtype for each in task.parameters()} == {torch.float32}
    return fits


def test_mixed_precision_gathers_in_16_bits_and_rounds_as_autocast_does():
    sharded = on_ranks(2, mixed, "fsdp", "bf16-mixed", "16-mixed")[0]
    assert_close({"16-mixed": sharded.pop("16-mixed")}, mixed("ddp", "16-mixed"), 2e-3)
    assert_close(sharded, on_ranks(2, mixed, "ddp", "bf16-mixed")[0])


def overflow():
    class Overflowing(Odd):
        """Only rows that the last rank holds overflow."""

        def training_step(self, batch):
            return super().training_step(batch) + self.first.bias[-1].float() * 1e35

    fits = [fit(Overflowing(x), "fsdp", precision="16-mixed", max_steps=2) for x in (ADAM, SGD)]
    return [Overflowing().state_dict()] * 2, [each[0] for each in fits]


def test_all_ranks_skip_an_update_whose_gradient_overflows_on_one():
    torch.testing.assert_close(*on_ranks(2, overflow)[0], rtol=0, atol=0)


def compiled(strategy):
    options = {"compile": strategy == "fsdp", "activation_checkpointing": strategy == "fsdp"}
    return {"compiled": fit(Deep(SGD), strategy, train=points(48), **options)}


@pytest.mark.slow
def test_compiled_and_recomputed_equals_one_process():
    assert_close(on_ranks(2, compiled, "fsdp")[0], compiled("ddp"))


class Normalised(torch.optim.Optimizer):
    """Like LARS, it reads norms of whole tensors."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            ratio = each.norm().item() / float(each.grad.square().sum().add_(0.1).sqrt_())
            each.add_(each.grad, alpha=-self.defaults["lr"] * ratio)


def muon(parameters, lr):
    return torch.optim.Muon([each for each in parameters if each.ndim == 2], lr / 100)


def other_optimizers(strategy):
    kinds = [
        torch.optim.SGD,
        torch.optim.RMSprop,
        torch.optim.NAdam,
        torch.optim.Adagrad,
        Normalised,
    ]
    fits = {kind.__name__: fit(Deep(partial(kind, lr=0.003)), strategy) for kind in kinds}
    fits["fused Adagrad"] = fit(Deep(partial(torch.optim.Adagrad, fused=True)), strategy)
    for kind in (torch.optim.Adafactor, muon):  # it depends on torch whether these work
        try:
            fits[kind.__name__] = fit(Deep(partial(kind, lr=0.003)), strategy)
        except UsageError as error:
            assert "can't use this optimizer" in str(error)
    return fits


@pytest.mark.slow
def test_other_optimizers_equal_one_process():
    assert_close(on_ranks(3, other_optimizers, "fsdp")[0], other_optimizers("ddp"))


def count_collectives(blocks, micro_batches):
    """Those of one update, once the ranks know each other's order."""
    task = Deep()
    task.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
    counter = CountCollectives(4, 5)
    options = {"accumulate_grad_batches": micro_batches, "max_steps": 6, "max_epochs": None}
    data = Data(points(400), batch_size=4)
    store_calls, ask = [], OrderCheck._ask
    OrderCheck._ask = lambda *args: store_calls.append(counter.is_counting) or ask(*args)
    trainer(strategy="fsdp", **options).fit(task, data, callbacks=[counter])
    OrderCheck._ask = ask
    assert store_calls and not any(store_calls)
    return Counter(name for name, _ in counter.calls)


def count_all():
    return {size: count_collectives(*size) for size in ((2, 2), (5, 2), (2, 4))}


def test_only_torchs_own_collectives_grow_with_blocks_and_micro_batches():
    for (blocks, passes), counts in on_ranks(2, count_all)[0].items():
        assert counts == {
            # Each block twice, and the root. The weights go with the first pass and the last.
            "c10d::_allgather_base_": passes * (2 * blocks + 1) + 2,
            "c10d::_reduce_scatter_base_": passes * (blocks + 1),
            "c10d::allgather_": 1,  # the status
        }
