"""EMA, the summary, optimizers, DDP and saving, over a zoo of modules."""

import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import assert_same_run, checkpoint_of, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import fit_with_stops, points, trainer
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, Adam

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.gradient_norm import GradientNorm
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.engine import Data, Task

pytestmark = pytest.mark.filterwarnings("ignore")  # of the older and the experimental kinds


def linear():
    return nn.Linear(4, 4)


def shared():
    # A bias there would have only rounding for a gradient, which Adam blows up.
    part = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
    return nn.Sequential(part, nn.Tanh(), part)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=True)

    def forward(self, x):
        return x + self.table((x[:, 0] > 0).long() + 2 * (x[:, 1] > 0))


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.register_buffer("phase", torch.tensor(0.6 + 0.8j))

    def forward(self, x):
        return (x * self.weight * self.phase).imag


class Constants(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.tensor([1, 2, 1, 1], dtype=torch.int8), requires_grad=False)
        self.forbidden = nn.Parameter(torch.tensor([-torch.inf, 0]), requires_grad=False)
        buffers = {
            "adjacency": torch.eye(4).to_sparse(),
            "rows": torch.eye(4).to_sparse_csr(),
            "mask": torch.tensor([True, True, False, True]),
            "short": torch.ones(4, dtype=torch.int16),
            "large": torch.tensor(2**60 + 1),
            "small": torch.ones(4).to(torch.float8_e4m3fn),
            "bound": torch.tensor(torch.inf),
            "expanded": torch.ones(1).expand(4),
            "transposed": torch.eye(4).T,
            "empty": torch.empty(0),
            "absent": None,
            "running_count": torch.tensor(3),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.register_buffer("unset", torch.tensor(torch.nan), persistent=False)
        self.register_buffer("temporary", torch.ones(4), persistent=False)

    def forward(self, x):
        assert self.large == 2**60 + 1
        mixed = (self.adjacency @ x.T).T @ self.transposed
        return mixed * self.mask * self.short * self.expanded * self.codes * self.temporary


class Changing(nn.Module):
    """Buffers that grow, start as None, or are replaced, and state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("running_scale", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.history = torch.cat([self.history, self.history.new_ones(1)])
            self.first = self.history * 0.1 if self.first is None else self.first
            self.running_scale = self.running_scale * 0.9
        offset = 0 if self.first is None else self.first
        return x * self.running_scale + offset + 0.01 * (self.history.sum() + self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


ZOO = {
    "shared": shared,
    "tied": tied,
    "lazy": lambda: nn.LazyLinear(4),
    "lazy norm": nn.LazyBatchNorm1d,
    "sparse": Sparse,
    "complex": Complex,
    "constants": Constants,
    "changing": Changing,
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "old weight norm": lambda: nn.utils.weight_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "checkpointed": lambda: checkpoint_wrapper(linear()),
    "compiled": lambda: torch.compile(linear(), backend="eager"),
    "data parallel": lambda: nn.DataParallel(linear()),
}
if hasattr(torch.jit, "script"):  # It is gone from torch 2.16.
    ZOO["scripted"] = lambda: torch.jit.script(linear())
# These depend on how a batch is divided, or on the number of forward passes.
BY_THE_BATCH = {"shared", "lazy norm", "changing", "spectral norm", "old spectral norm"}
OPTIMIZERS = {
    "adam": partial(Adam, lr=0.01, fused=True),
    "fused sgd": partial(SGD, lr=0.05, momentum=0.9, fused=True),
    "sgd": partial(SGD, lr=0.05, momentum=0.9),
}


class Zoo(Task):
    def __init__(self, names, optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*[ZOO[name]() for name in names], nn.Linear(4, 3))
        self.optimizer = optimizer

    def forward(self, inputs):
        return self.net(inputs)

    def example_input(self):
        return self.net[-1].weight.detach()[:2]

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


def data():
    return Data(points(17), points(6, 1), points(6, 1), batch_size=8, shuffle=False)


def train(folder, names, optimizer, precision=32):
    """An unbroken run, a broken one, and the first one's checkpoint scored again."""

    def parts():
        callbacks = [EMA(0.5), ModelSummary(), GradientNorm(), ModelCheckpoint(save_top_k=2)]
        return Zoo(names, optimizer), data(), callbacks

    options = {"gradient_clip_val": 0.5, "precision": precision}
    task, result = fit_with_stops(folder / "unbroken", parts, **options)
    fit_with_stops(folder / "broken", parts, [1, 3], **options)
    again = trainer(precision=precision).validate(parts()[0], data(), folder / "unbroken")
    assert again["val/loss"] == result.metrics["val/loss"] == result.metrics["test/loss"], names
    return [parameter.detach() for parameter in task.parameters()]


def plain_loop(names, optimizer):
    """The weights and their average, with dense gradients and no fused kernel."""
    task, average = Zoo(names, optimizer), None
    for part in task.modules():
        if isinstance(part, nn.Embedding):
            part.sparse = False
    parameters = list(task.parameters())
    stepper = OPTIMIZERS[optimizer](parameters, fused=False)
    sizes = [8, 9] if "shared" in names else [8, 8, 1]
    for batch in [*zip(*(x.split(sizes) for x in points(17).tensors), strict=True)] * 2:
        stepper.zero_grad()
        task.training_step(batch).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        stepper.step()
        now = [parameter.detach().clone() for parameter in parameters]
        average = [(a + b) / 2 for a, b in zip(average or now, now, strict=True)]
    return task, dict(zip(parameters, average, strict=True))


def check(names, optimizer, precision=32):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = train(folder, names, optimizer, precision)
        assert_same_run(folder / "unbroken", folder / "broken")
        saved = checkpoint_of(folder / "unbroken")["state_dict"]
    if "lazy" in " ".join(names):  # their first weights come from the run's seed
        return
    task, average = plain_loop(names, optimizer)
    close = partial(torch.testing.assert_close, rtol=0, atol=1e-4, check_dtype=False)
    close(weights, [parameter.detach() for parameter in task.parameters()])
    for key, tensor in task.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter):
            close(saved[key], average[tensor])


@pytest.mark.parametrize("name", ZOO)
def test_each_module_trains_averages_and_continues(name):
    check([name], "sgd" if name == "sparse" else "adam")


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(list(ZOO)), min_size=2, max_size=4),
    st.sampled_from(["fused sgd", "sgd"]),
    st.sampled_from([32, 64]),
)
def test_any_mix_of_modules(names, optimizer, precision):
    check(names, optimizer, precision)


def train_groups(folder, groups):
    return [train(folder / str(index), *group) for index, group in enumerate(groups)]


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_zoo_on_several_ranks(tmp_path, size):
    others = [name for name in ZOO if name not in BY_THE_BATCH]
    groups = [(others, "sgd"), (["sparse", "tied"], "fused sgd"), (sorted(BY_THE_BATCH), "adam")]
    alone = train_groups(tmp_path / "alone", groups[:2])
    for weights in on_ranks(size, train_groups, tmp_path, groups):
        torch.testing.assert_close(weights[:2], alone, rtol=0, atol=1e-5)
    for index in range(len(groups)):
        assert_same_run(tmp_path / f"{index}/unbroken", tmp_path / f"{index}/broken")


@pytest.mark.parametrize("name", ["spectral norm", "old spectral norm"])
def test_an_averaged_spectral_norm_is_one(name):
    task = Zoo([name], "adam")

    def norm(batch):
        task.net(batch[0])
        return torch.linalg.matrix_norm(task.net[0].weight, 2)

    task.validation_step = norm
    result = trainer(max_epochs=30).fit(task, data(), callbacks=[EMA(0.999)])
    assert result.metrics["val/loss"] == pytest.approx(1, abs=1e-3)


def test_the_average_of_bf16_weights_moves():
    class Rising(Task):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(100, dtype=torch.bfloat16))

        def training_step(self, batch):
            return -self.weight

        def configure_optimizers(self):
            return SGD(self.parameters(), 1.0)

    expected = 101
    for weight in range(102, 151):
        expected += 0.002 * (weight - expected)
    data = Data(points(), points(), batch_size=1)
    result = trainer(max_epochs=1).fit(Rising(), data, callbacks=[EMA(0.998)])
    assert -result.metrics["val/loss"] == pytest.approx(expected, abs=0.25)  # bf16's rounding


def test_an_optimizers_state_keeps_its_own_dtypes(tmp_path):
    class WithMasterCopy(SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                fresh = {"exact": parameter.detach().double(), "count": torch.tensor([2**40 + 1])}
                state = self.state[parameter] = self.state[parameter] or fresh
                state["exact"] -= 0.1 * parameter.grad.double() / (state["count"] % 7 + 1)
                parameter.data.copy_(state["exact"])

    def parts():
        task = Zoo(["tied"], None)
        task.configure_optimizers = lambda: WithMasterCopy(task.parameters())
        return task, data(), []

    fit_with_stops(tmp_path / "a", parts)
    fit_with_stops(tmp_path / "b", parts, [2])
    assert_same_run(tmp_path / "a", tmp_path / "b")
