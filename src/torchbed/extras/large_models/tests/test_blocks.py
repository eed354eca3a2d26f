"""Finding a network's blocks, recomputing them, and filling them from the meta device."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torchvision
from harness import assert_identical, checkpoint_of, need_extra, on_ranks
from parts import Toy, points, trainer
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from torchbed.engine import Data, UsageError, rng
from torchbed.engine.shards import whole
from torchbed.extras.large_models.blocks import find_blocks
from torchbed.extras.large_models.meta import MetaInit


def stack(make, count=2):
    return nn.Sequential(*(make() for _ in range(count)))


def encoder(count):
    layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 6) for _ in range(count))
    return nn.ModuleDict({"blocks": layers, "head": nn.Linear(4, 3)})


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: encoder(2), ["blocks.0", "blocks.1"]),
        (torchvision.models.resnet18, [f"layer{i}.{j}" for i in range(1, 5) for j in range(2)]),
        (
            lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2), 2),
            ["layers.0", "layers.1"],
        ),
        (lambda: stack(lambda: stack(lambda: nn.Linear(2, 2))), ["0", "1"]),
        (
            lambda: stack(lambda: stack(lambda: nn.TransformerEncoderLayer(4, 2))),
            ["0.0", "0.1", "1.0", "1.1"],
        ),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2)), ["0", "2"]),
        (lambda: stack(lambda: nn.LayerNorm(2)), []),
    ],
)
def test_repeated_parts_are_the_blocks(make, expected):
    with torch.device("meta"):
        assert list(find_blocks(make(), None)) == expected


def test_names_and_classes_choose_other_blocks():
    net = encoder(2)
    assert list(find_blocks(net, ["blocks.*", "head"])) == ["blocks.0", "blocks.1", "head"]
    assert list(find_blocks(net, ["Multihead*"])) == ["blocks.0.self_attn", "blocks.1.self_attn"]
    with pytest.raises(UsageError, match=r"Liner matches no part.*Did you mean Linear"):
        find_blocks(net, ["Liner"])
    with pytest.raises(UsageError, match=r"Did you mean blocks\.\*\?"):
        find_blocks(net, ["block.*"])


class Restless(nn.Module):
    """All that a second pass could get wrong."""

    def __init__(self):
        super().__init__()
        layers = [spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh()]
        self.layers, self.passes, self.calls = nn.Sequential(*layers), [], 0
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x, cache, seen, debug=False):
        self.passes.append(self.training)
        self.calls += 1
        cache.entries.append(x)
        seen.append(self.calls)
        noise = torch.rand(4, generator=self.generator) * random.random() / sum(seen)
        return x + self.layers(sum(cache.entries) * noise) * (2 if debug else 1)


class Stacked(Toy):
    def __init__(self):
        super().__init__()
        self.net = nn.ModuleList([Restless(), Restless(), nn.Linear(4, 3)])

    def training_step(self, batch):
        cache, seen = SimpleNamespace(entries=[]), []
        x = self.net[1](self.net[0](batch[0], cache, seen), cache=cache, seen=seen, debug=True)
        return nn.functional.cross_entropy(self.net[2](x), batch[1])


def fit_stacked(folder, recomputes):
    task, data = Stacked(), Data(train=points(48), val=points(9, 1), batch_size=12)
    trainer(activation_checkpointing=recomputes).fit(task, data, folder=folder, seed=0)
    assert type(task.net[0]) is Restless
    return sum(task.net[0].passes)


@pytest.mark.parametrize("size", [1, 2])
def test_recomputing_changes_no_number_and_no_key(tmp_path, size):
    passes = [on_ranks(size, fit_stacked, tmp_path / str(x), x)[0] for x in (False, True)]
    assert passes == [8, 16]
    assert_identical(*(checkpoint_of(tmp_path / str(x))["state_dict"] for x in (False, True)))


def test_recomputing_without_blocks_is_refused():
    task = Toy()
    task.net = nn.Linear(4, 3)
    with pytest.raises(UsageError, match=r"no repeated blocks.*trainer.blocks"):
        trainer(activation_checkpointing=True).fit(task, Data(train=points()))


def filled(make, seed=0):
    with torch.device("meta"):
        net = make()
    meta = MetaInit(net, find_blocks(net, None), seed)
    meta.fill()
    meta.check_set(())
    return net


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack(lambda: nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0), 3)
        self.norm, self.head, self.again = nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Linear(4, 3)
        self.again.weight = self.head.weight
        self.register_buffer("steps", torch.arange(4), persistent=False)

    def reset_parameters(self):
        self.steps = torch.arange(4)
        for depth, layer in enumerate(self.layers):
            layer.linear2.weight.data.normal_().div_(10**depth)

    def forward(self, x):
        x = self.layers(x[None])[0] + self.steps
        return self.head(x) + self.again(x)


def test_an_outer_reset_reaches_every_block_and_ties_hold():
    net = filled(Tied)
    scales = [layer.linear2.weight.std().item() for layer in net.layers]
    assert scales == pytest.approx([1, 0.1, 0.01], rel=0.5)
    assert net.again.weight is net.head.weight and net.steps.tolist() == [0, 1, 2, 3]
    assert_identical(net.norm.state_dict(), nn.BatchNorm1d(4).state_dict())


def with_change(change):
    def make():
        change(net := Tied())
        return net

    return make


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.MultiheadAttention(4, 2),
        lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True, kdim=3),
        lambda: nn.Transformer(4, 2, 1, 1, 6, batch_first=True),
    ],
)
def test_attention_starts_as_its_constructor_makes_it(make):
    torch.manual_seed(rng.derive(0, "meta", ""))
    assert_identical(make().state_dict(), filled(make).state_dict())


def test_a_meta_tensor_that_is_no_buffer_is_refused():
    with pytest.raises(UsageError, match=r"norm\.table, built on the meta device. Make them"):
        filled(with_change(lambda net: setattr(net.norm, "table", torch.arange(3))))


def test_a_random_buffer_that_no_checkpoint_holds_is_refused():
    class Features(nn.Linear):
        def __init__(self, persistent):
            super().__init__(2, 2)
            self.register_buffer("angles", torch.empty(3), persistent)

        def reset_parameters(self):
            super().reset_parameters()
            self._buffers.get("angles", torch.empty(0)).normal_()

    assert filled(lambda: stack(lambda: Features(True)))[0].angles.std() > 0
    with pytest.raises(UsageError, match=r"random draw of 1\.angles.*persistent=True"):
        filled(lambda: stack(lambda: Features(False)))


def test_filling_keeps_a_parameters_attributes_and_hooks_and_retires_the_old_one():
    def mark(net):
        net.head.bias.decays, net.old = False, [net.head.bias]
        net.head.bias.register_hook(lambda gradient: 3 * gradient)

    net = filled(with_change(mark))
    net.head.bias.sum().backward()
    assert net.head.bias.decays is False and net.head.bias.grad.tolist() == [3, 3, 3]
    with pytest.raises(UsageError, match="kept a parameter"):
        torch.optim.SGD(net.old)


class OnMeta(Toy):
    def __init__(self, make=Tied):
        super().__init__()
        self.make = make

    def setup(self):
        with torch.device("meta"):
            self.net = self.make()
        self.net.norm.requires_grad_(False)


def fit_on_meta(strategy, **options):
    task, data = OnMeta(), Data(train=points(25), batch_size=12)
    trainer(strategy=strategy).fit(task, data, seed=0, **options)
    return {name: whole(each) for name, each in task.state_dict().items()}


@pytest.mark.parametrize(("size", "strategy"), [(2, "ddp"), (3, "fsdp")])
def test_any_ranks_start_from_the_same_weights(size, strategy):
    if strategy == "fsdp":
        need_extra("fsdp")
    weights = on_ranks(size, fit_on_meta, strategy)[0]
    torch.testing.assert_close(weights, fit_on_meta("ddp"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.long, torch.bool])
def test_what_nothing_sets_is_refused_unless_a_checkpoint_has_it(tmp_path, dtype):
    def make():
        net = Tied()
        net.register_buffer("mask", torch.ones(3, dtype=dtype))
        return net

    data = Data(train=points())
    with pytest.raises(UsageError, match=r"Nothing gives values to net.mask.*reset_parameters"):
        trainer().fit(OnMeta(make), data)
    source = Toy()
    source.net = make()
    trainer(max_steps=1).fit(source, data, folder=tmp_path)
    before = copy.deepcopy(source.state_dict())
    trainer(limit_train_batches=0).fit(task := OnMeta(make), data, weights_path=tmp_path)
    assert_identical(task.state_dict(), before)
