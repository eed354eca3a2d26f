"""Several training sets, and batch samplers."""

import random
from collections import Counter
from functools import partial
from itertools import cycle

import pytest
import torch
from harness import assert_identical, assert_same_run, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import Noisy, Stream, Toy, fit_with_stops, points, small_net, trainer
from torch.nn.functional import cross_entropy
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.data.custom import Custom
from torchbed.engine import Data, UsageError


def joint_loss(net, batch):
    return cross_entropy(net(batch["a"][0]), batch["a"][1]) + net(batch["b"][0]).square().mean()


class Both(Toy):
    def training_step(self, batch):
        self.seen.append(batch)
        return joint_loss(self.net, batch)

    def validation_step(self, batch):
        return Toy.training_step(self, batch)


def plain_weights(batches, loss_of):
    optimizer = SGD((net := small_net()).parameters(), 0.1, 0.9)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(net, batch).backward()
        optimizer.step()
    return dict(net.state_dict())


def fit_two_sets(pieces):
    sets, task = {"b": points(25, 1), "a": points(17)}, Both()
    options = {"shuffle": False, "ends_epoch": "a", "batch_factors": {"b": 3}}
    data = Data(sets, batch_size=8 // pieces, **options)
    trainer(accumulate_grad_batches=pieces).fit(task, data)
    return dict(task.net.state_dict())


@pytest.mark.parametrize(("ranks", "pieces"), [(1, 1), (1, 4), (3, 2)])
def test_two_sets_equal_a_plain_loop_however_their_batches_are_divided(ranks, pieces):
    others, batches = cycle(range(25)), []
    for batch in 2 * list(DataLoader(points(17), 8)):
        indices = [next(others) for _ in range(3 * len(batch[0]))]
        batches.append({"a": batch, "b": points(25, 1)[indices]})
    for weights in on_ranks(ranks, fit_two_sets, pieces):
        torch.testing.assert_close(weights, plain_weights(batches, joint_loss))


def numbered(size):
    return TensorDataset(torch.arange(size)[:, None].expand(-1, 4) / 100, torch.zeros(size).long())


def numbers_in(batches):
    return [round(100 * row[0].item()) for inputs, _ in batches for row in inputs]


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 30), st.integers(1, 3), st.integers(1, 7))
def test_each_pass_over_a_set_has_each_sample_once(leading, following, factor, batch_size):
    sets, task = {"a": numbered(leading), "b": numbered(following)}, Both()
    data = Data(sets, batch_size=batch_size, ends_epoch="a", batch_factors={"b": factor})
    trainer(max_epochs=3).fit(task, data)
    for name, size in (("a", leading), ("b", following)):
        seen = numbers_in(batch[name] for batch in task.seen)
        assert len(seen) == 3 * leading * (factor if name == "b" else 1)
        assert all(
            max(Counter(seen[i : i + size]).values()) == 1 for i in range(0, len(seen), size)
        )


def test_two_loaders_equal_a_plain_loop():
    loaders = {"a": DataLoader(points(17), 4), "b": DataLoader(points(11, 1), 6)}
    trainer().fit(task := Both(), Data(loaders, ends_epoch="a"))
    epoch = [{"a": a, "b": b} for a, b in zip(loaders["a"], cycle(loaders["b"]))]
    torch.testing.assert_close(dict(task.net.state_dict()), plain_weights(2 * epoch, joint_loss))


def test_a_set_that_is_replaced_in_the_dict_is_that_epochs():
    class Changing(Data):
        def train_split(self, epoch):
            self.train["b"] = points(5, seed=epoch)
            return self.train

    trainer().fit(task := Both(), Changing({"a": points(5)}, shuffle=False))
    assert_identical([batch["b"] for batch in task.seen], [[*points(5, n).tensors] for n in (0, 1)])


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        ({"a": points(5), "b": points(6)}, {}, "data.ends_epoch=a or b"),
        ({"a": points(5)}, {"ends_epoch": "aa"}, "has no set aa. Did you mean a"),
        ({"a": points(5)}, {"batch_factors": {"a": 2}}, "a ends the epoch"),
        ({"a": points(5), "b": points(5)}, {"batch_factors": {"b": 0.5}}, "batch_factors.b"),
        ({"a": points(5), "b": points(0)}, {"ends_epoch": "a"}, "data.train.b is empty"),
        ({"a": points(5), "b": DataLoader(points(5))}, {}, "only Datasets, or only loaders"),
        ({"a": [1], "b": Stream(points())}, {"ends_epoch": "a"}, "only Datasets, or only loaders"),
        ({"a": [points()[:2]], "b": []}, {"ends_epoch": "a"}, "data.train.b gave no batch"),
    ],
)
def test_sets_that_cannot_be_combined_are_refused(sets, options, message):
    with pytest.raises(UsageError, match=message):
        trainer().fit(Both(), Data(sets, **options))


def test_custom_data_describes_the_first_set_and_holds_nothing_out():
    sets = {"a": points(), "b": TensorDataset(torch.ones(9, 7))}
    assert Custom(sets, points(), ends_epoch="a").setup(None)["input_shape"] == [4]
    with pytest.raises(UsageError, match=r"Give a data\.val"):
        Custom(sets)


class Buckets:
    """Batches of several sizes, whose number changes from epoch to epoch."""

    def __init__(self, dataset, batch_size):
        self.size, self.batch_size = len(dataset), batch_size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        indices = random.sample(range(self.size), self.size)
        while indices:
            size = random.randint(1, self.batch_size + self.epoch)
            yield indices[:size]
            indices = indices[size:]


def fit_sampled(sampler):
    task = Toy()
    result = trainer().fit(task, Data(points(30), batch_size=6, batch_sampler=sampler), seed=0)
    return dict(task.net.state_dict()), task.seen, result.metrics


def test_a_batch_sampler_equals_a_plain_loop_on_any_number_of_ranks():
    lists = [[7, 3, 9], [1], [2, 2, 5, 20, 29]]
    classify = lambda net, batch: cross_entropy(net(batch[0]), batch[1])  # noqa: E731
    batches = list(DataLoader(points(30), batch_sampler=lists))
    assert_identical(fit_sampled(lambda dataset: lists)[0], plain_weights(2 * batches, classify))

    weights, seen, metrics = fit_sampled(Buckets)
    assert_identical(weights, plain_weights(seen, classify))
    of_ranks = on_ranks(3, fit_sampled, Buckets)
    assert sum(len(batch[0]) for _, own, _ in of_ranks for batch in own) == 2 * 30
    for own_weights, _, own_metrics in of_ranks:
        torch.testing.assert_close(own_weights, weights)
        assert own_metrics == pytest.approx(metrics)


def make_sampled(workers):
    data = Custom(Noisy(33), batch_size=6, batch_sampler=Buckets, num_workers=workers)
    return Toy(dropout=0.2), data, [ModelCheckpoint()]


def make_sets(workers):
    options = {"ends_epoch": "a", "batch_factors": {"b": 2}, "batch_sampler": Buckets}
    data = Data({"a": Noisy(30), "b": Noisy(7, 1)}, points(), None, 6, workers, **options)
    return Both(dropout=0.2), data, [ModelCheckpoint()]


def make_loaders(workers):
    own = torch.Generator().manual_seed(0)
    loaders = {
        "a": DataLoader(Noisy(40), 4, True),
        "b": DataLoader(Noisy(9), 3, True, generator=own),
    }
    return Both(dropout=0.2), Data(loaders, ends_epoch="a", sharded=False), [ModelCheckpoint()]


MAKERS = (make_sampled, make_sets, make_loaders)


def stop_and_resume(folder, workers):
    for make in MAKERS:
        fit_with_stops(folder / make.__name__ / "unbroken", partial(make, 0))
        fit_with_stops(folder / make.__name__ / "broken", partial(make, workers), [2, 5, 8, 10])


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 0)])
def test_sets_and_samplers_resume_bit_for_bit(tmp_path, ranks, workers):
    on_ranks(ranks, stop_and_resume, tmp_path, workers)
    for make in MAKERS:
        assert_same_run(tmp_path / make.__name__ / "unbroken", tmp_path / make.__name__ / "broken")


def test_a_sampler_resumes_in_mid_epoch_only_with_its_batch_size(tmp_path):
    data = Data(points(30), batch_size=6, batch_sampler=Buckets)
    trainer(max_steps=1).fit(Toy(), data, folder=tmp_path)
    data.batch_size = 7
    with pytest.raises(UsageError, match="batch_size=6"):
        trainer().fit(Toy(), data, ckpt_path=tmp_path)


def test_a_sampler_follows_a_set_that_grows():
    class Growing(Data):
        def train_split(self, epoch):
            self.train.tensors = numbered(10 * (epoch + 1)).tensors
            return self.train

    trainer().fit(task := Toy(), Growing(numbered(1), batch_sampler=Buckets))
    assert sorted(numbers_in(task.seen)) == sorted([*range(10), *range(20)])


class OwnGenerator:
    def __init__(self, dataset):
        self.generator = random.Random(0)

    def __iter__(self):
        yield self.generator.sample(range(50), 20)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Data(points(), batch_sampler=OwnGenerator), "couldn't resume"),
        (lambda: Data(points(), batch_sampler=[[0]]), "a class or a function"),
        (lambda: Data(points(), batch_sampler=lambda _: [0, 1]), "must yield lists of indices"),
        (lambda: Data(points(), batch_sampler=lambda _: [[50]]), "indices below 50"),
        (
            lambda: Data(points(), batch_sampler=Buckets, drop_last=True),
            "chooses the batches alone",
        ),
        (
            lambda: Custom(points(), batch_sampler=lambda x: x.tensors),
            "Subset, which has no tensors",
        ),
    ],
)
def test_a_sampler_that_would_go_wrong_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        trainer().fit(Toy(), make())
