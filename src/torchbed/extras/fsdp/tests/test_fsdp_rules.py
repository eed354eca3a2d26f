"""Code that FSDP can't run ends with an error that says why, and never with a number."""

import re
from functools import partial

import pytest
import torch
from harness import on_ranks
from parts import points, rank, trainer
from test_fsdp import ADAM, Block, Deep, alone, fit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchbed.engine import Callback, Data, UsageError
from torchbed.engine.shards import local, whole


def changed(change, optimizer=ADAM):
    task = Deep(optimizer)
    change(task)
    return task


def with_step(step):
    return type("Stepping", (Deep,), {"training_step": step})()


def penalty(task, batch):
    inputs = batch[0].requires_grad_()
    return torch.autograd.grad(task(inputs).sum(), inputs, create_graph=True)[0].square().mean()


def rebind(task, batch):
    weight = task.blocks[0].up.weight
    weight.data = weight.data * 0.9
    return Deep.training_step(task, batch)


def writing(part_of):
    """A change in one place, and far smaller than an update."""

    def step(task, batch):
        local(part_of(task).bias.data)[:1].mul_(1 + 1e-6)
        return Deep.training_step(task, batch)

    return step


class Normalising(Block):
    def forward(self, x):
        self.up.weight.data = nn.functional.normalize(self.up.weight.data)
        return super().forward(x)


class ShardsItself(Deep):
    def setup(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.blocks, mesh=init_device_mesh("cpu", (2,)))


REFUSED = {
    "sharded already": ShardsItself,
    r"lazy weights \(head.weight": lambda: changed(
        lambda x: x.add_module("head", nn.LazyLinear(3))
    ),
    r"sparse weights \(table": lambda: changed(
        lambda x: x.add_module("table", nn.Embedding(4, 2, sparse=True))
    ),
    "complex weights": lambda: changed(
        lambda x: x.add_module("wave", nn.Linear(2, 2, dtype=torch.complex64))
    ),
    "float32 and torch.float64": lambda: changed(lambda x: x.head.double()),
    "parameters that decayed refers to": lambda: changed(
        lambda x: setattr(x, "decayed", {"some": list(x.head.parameters())})
    ),
    "parameters that flipped refers to": lambda: changed(
        lambda x: x.register_buffer("flipped", x.head.weight.detach().T)
    ),
    "two weights that share their memory": lambda: changed(
        lambda x: setattr(x.blocks[0].up.weight, "data", x.blocks[1].up.weight.data)
    ),
    "kept a parameter that the trainer has since replaced": lambda: changed(
        lambda x: setattr(x.head, "forward", partial(nn.functional.linear, weight=x.head.weight))
    ),
    "use LBFGS": lambda: Deep(torch.optim.LBFGS),
    "build optimizers in configure_optimizers": lambda: changed(
        lambda x: setattr(x, "optimizer", lambda _, built=ADAM(x.parameters()): built)  # noqa: B008
    ),
    "aren't the sharded task's": lambda: Deep(lambda x: ADAM([*x, nn.Parameter(torch.ones(1))])),
    "gradient hooks of head.weight": lambda: changed(
        lambda x: x.head.weight.register_hook(torch.triu)
    ),
    "gradient hooks of blocks.0.up.bias": lambda: changed(
        lambda x: x.blocks[0].up.bias.register_post_accumulate_grad_hook(print)
    ),
    "freeze or unfreeze weights in the part outside": lambda: with_step(
        lambda task, batch: task.head.requires_grad_(False) and task(batch[0]).mean()
    ),
    "can't use a block's weights": lambda: with_step(writing(lambda x: x.blocks[1].up)),
    "written to weights in the part outside": lambda: with_step(writing(lambda x: x.head)),
    "written to weights in blocks.0, blocks.1": type("Own", (Deep,), {"block": Normalising}),
    "backward pass through a block": lambda: with_step(penalty),
    "Log or change them in a callback": lambda: with_step(rebind),
    "outside that block's forward": lambda: with_step(
        lambda task, batch: task(batch[0]).mean() + task.blocks[0].up.weight.square().sum()
    ),
    "compute it in the block": lambda: with_step(
        lambda task, batch: (task.first(batch[0]) @ task.blocks[0].up.weight.T).mean()
    ),
}


def refusals():
    class NoUpdate(Callback):
        def on_step_end(self, context):
            raise AssertionError("It got past an update.")

    errors = {}
    for expected, make in REFUSED.items():
        with pytest.raises(UsageError) as caught:
            same = TensorDataset(torch.ones(8, 4), torch.zeros(8, dtype=torch.long))
            fit(make(), "fsdp", train=same, callbacks=[NoUpdate()])
        errors[expected] = str(caught.value)
    return errors


def test_what_cannot_work_is_refused_by_the_end_of_the_first_update():
    for expected, error in on_ranks(2, refusals)[0].items():
        assert re.search(expected, error) and len(error) < 500, error


def read_later(task, batch):
    weight = task.blocks[0].up.weight
    assert weight.shape == (2, 7) and weight.device.type == "cpu" and weight.numel() == 14
    return Deep.training_step(task, batch) * (weight.norm().item() if task.progress.step > 2 else 1)


class Assigning(Callback):
    def on_step_end(self, context):
        context.task.head.bias.data = context.task.head.bias.data * 0.9


def write_later():
    def step(task, batch):
        if task.training and task.progress.step == 2:
            task.head.bias.data.add_(1)
        return Deep.training_step(task, batch)

    with pytest.raises(UsageError, match="has written to weights"):
        fit(with_step(step), "fsdp", precision="bf16-mixed")
    with pytest.raises(UsageError, match="outside that block's forward"):
        fit(with_step(read_later), "fsdp")
    with pytest.raises(UsageError, match=r"assigning to head.bias.data"):
        fit(Deep(), "fsdp", callbacks=[Assigning()])
    task = Deep()
    task.validation_step = lambda batch: (task.first(batch[0]) @ task.blocks[0].up.weight.T).mean()
    with pytest.raises(UsageError, match=r"test_fsdp_rules.py, line \d+, computes with sharded"):
        fit(task, "fsdp")
    task = with_step(lambda task, batch: task(batch[0]).mean())
    task.blocks[1].up.register_forward_hook(lambda module, args, x: task.all_gather(x)[: len(x)])
    with pytest.raises(UsageError, match="a block that activation checkpointing recomputes"):
        fit(task, "fsdp", activation_checkpointing=True)
    task = Deep()
    task.predict_step = lambda batch: task.all_gather(batch[0])
    with pytest.raises(UsageError, match="neither in predict_step"):
        fit(task, "fsdp", max_steps=1)
    task = Deep()
    task.validation_step = lambda batch: task.all_gather(batch[0]).mean()
    with pytest.raises(UsageError, match="Pass the loader's Dataset"):
        fit(task, "fsdp", val=DataLoader(points(), 4))


def test_what_shows_only_later_is_refused_before_a_score():
    on_ranks(2, write_later)


class Straying(Deep):
    """From its third update on, the last rank takes a path of its own."""

    def __init__(self, path, in_training=True):
        super().__init__()
        self.blocks.append(nn.Linear(7, 7))
        self.blocks.append(Block())
        self.path, self.in_training = path, in_training

    def forward(self, x):
        strays = rank() == 1 and self.progress.step >= 2 and self.training == self.in_training
        x = self.first(x)
        for index in self.path if strays else (0, 1):
            x = self.blocks[index](x)
        return self.head(x)


class HalfUsed(Block):
    """The ranks would add up the gradients of different weights of one shape."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(2))

    def forward(self, x):
        return self.experts[rank()](super().forward(x))


def skipping(task, batch):
    loss = Deep.training_step(task, batch)
    return None if rank() and task.training else loss


class OnMain(Callback):
    """It keeps the rule at first."""

    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, context):
        if context.is_main or not context.progress.epoch:
            self.action(context.task)


def on_main(action):
    return fit(Deep(), "fsdp", callbacks=[OnMain(action)])


def straying(*arguments):
    return fit(Straying(*arguments), "fsdp", blocks=["blocks.?"])


slow = partial(pytest.param, marks=pytest.mark.slow)
BREAKING = {
    "rank 1 gathers blocks.2, and rank 0 gathers blocks.1": lambda: straying([0, 2]),
    "rank 1 gathers blocks.3, and rank 0 gathers blocks.1": lambda: straying([0, 3]),
    "rank 1 returns a loss, and rank 0 gathers blocks.1": lambda: straying([0]),
    "rank 1 gathers blocks.4, and rank 0 returns a loss": lambda: straying([0, 1, 4]),
    "rank 1 runs no further block, and rank 0 gathers": lambda: straying([0], False),
    "gradients of blocks.2 without experts.*find_unused_parameters=true": lambda: fit(
        type("Own", (Deep,), {"block": HalfUsed})(), "fsdp"
    ),
    r"skips its batch.*Mean\(loss \* 0, 0\)": lambda: fit(with_step(skipping), "fsdp"),
    "rank 0 calls the network, and rank 1 doesn't": lambda: on_main(lambda x: x(x.example_input())),
    "rank 0 reads sharded weights": lambda: on_main(lambda x: x.head.weight.norm().item()),
    "reads sharded weights, and rank 1 doesn't": lambda: on_main(lambda x: whole(x.head.weight)),
}


def break_rule(name):
    BREAKING[name]()


@pytest.mark.parametrize("name", [x if n in (0, 2) else slow(x) for n, x in enumerate(BREAKING)])
def test_ranks_that_take_different_paths_end_with_the_rule(name):
    with pytest.raises(AssertionError, match=f"UsageError.*same blocks in the same order.*{name}"):
        on_ranks(2, break_rule, name)


def shard_under_ddp():
    with pytest.raises(UsageError, match="sharded already"):
        fit(ShardsItself(), "ddp")
    fit(task := Deep(), "fsdp")
    with pytest.raises(UsageError, match="If an earlier fit did"):
        fit(task, "ddp")
    with pytest.raises(UsageError, match="sharded for precision=32"):
        fit(task, "fsdp", precision="bf16-mixed")
    return fit(Deep(), "fsdp", blocks=[])[1]


def test_ddp_refuses_a_sharded_task():
    assert on_ranks(2, shard_under_ddp)[0] == pytest.approx(alone("plain")[1], abs=1e-5)


@pytest.mark.parametrize("options", [{"sync_batchnorm": True}, {"compile": "reduce-overhead"}])
def test_settings_that_cannot_work_are_refused(options):
    with pytest.raises(UsageError, match="trainer=fsdp can't"):
        trainer(strategy="fsdp", **options).fit(Deep(), Data(points()))
