"""Orders and splits that are computed, for sets too large to list."""

from itertools import islice

import numpy as np
import pytest
import torch
from harness import assert_identical, assert_same_run, checkpoint_of, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from parts import Noisy, SignalAt, Toy, fit_with_stops, points, trainer
from scipy import stats
from torch.utils.data import Dataset

from torchbed.data.custom import Custom
from torchbed.data.splits import Splitter
from torchbed.engine import Data, rng
from torchbed.engine import order as orders
from torchbed.engine.order import ComputedOrder, Permutation, StoredOrder
from torchbed.loggers.csv import CSVLogger
from torchbed.utils.errors import Interrupted


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(orders, "LARGEST_STORED", 10)


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_a_permutation_takes_each_sample_once(size, seed):
    order = Permutation(size, seed)
    whole = order(range(size)).tolist()
    assert sorted(whole) == list(range(size))
    assert order(range(size // 3, size // 2)).tolist() == whole[size // 3 : size // 2]


def test_a_permutation_is_well_mixed():
    size, count = 10**9 + 7, 50_000
    first, second = (Permutation(size, seed)(range(count)) for seed in (0, 1))
    assert stats.kstest(first / size, "uniform").pvalue > 1e-3
    assert stats.chisquare(np.bincount(first % 1000)).pvalue > 1e-3
    for other in (second[1:], first[:-1], np.arange(count - 1)):
        assert abs(np.corrcoef(first[1:], other)[0, 1]) < 4 / count**0.5


def test_without_shuffling_the_computed_order_is_the_stored_one():
    size = 600_000
    stored, computed = (
        StoredOrder(size, False, None, 5, rng.CPU),
        ComputedOrder(size, False, 5, rng.CPU),
    )
    for places in (range(3), range(3, 70), range(100, 101), range(size - 50, size)):
        assert_identical(computed.take(places), stored.take(places))


@given(st.integers(2, 1200), st.floats(0.001, 0.7), st.integers(0, 9))
def test_a_computed_split_has_each_sample_on_one_side_in_order(size, fraction, seed):
    kept, held = map(list, Splitter(val_fraction=fraction, seed=seed).split_large(Data(), size))
    assert len(held) == max(1, round(size * fraction))
    assert kept == sorted(kept) and held == sorted(held)
    assert sorted(kept + held) == list(range(size))


def test_a_computed_split_favours_no_class_of_a_periodic_set():
    held, other = (
        Splitter(val_fraction=0.15, seed=n).split_large(Data(), 10**9)[1] for n in (0, 1)
    )
    indices = np.array(list(islice(held, 5000)))
    assert stats.chisquare(np.bincount(indices % 20)).pvalue > 1e-3
    assert list(islice(other, 50)) != indices[:50].tolist()
    assert held[-1] > 10**9 - 300


class Billion(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.full((4,), index % 3.0), index % 3


def test_a_billion_samples_train_and_validate():
    data, task = Custom(Billion(), num_classes=3), Toy()
    result = trainer(max_steps=5, limit_val_batches=2).fit(task, data, seed=0)
    assert (len(data.train), len(data.val)) == (9 * 10**8, 10**8)
    assert result.global_step == 5 and "val/loss" in result.metrics
    assert len({index // 10**8 for index in data.whole.loaded}) == 10


def make():
    return Toy(dropout=0.2), Custom(Noisy(60), batch_size=8), []


@pytest.mark.usefixtures("small_is_large")
def test_a_computed_order_continues_bit_for_bit(tmp_path):
    fit_with_stops(tmp_path / "a", make)
    fit_with_stops(tmp_path / "b", make, stops=[3, 7, 9])
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert checkpoint_of(tmp_path / "b")["spec"]["computed_split"]


def samples_seen():
    before, orders.LARGEST_STORED = orders.LARGEST_STORED, 10
    try:
        trainer().fit(task := Toy(), Data(Noisy(), batch_size=8), seed=0)
    finally:
        orders.LARGEST_STORED = before
    return [batch[0] for batch in task.seen]


def test_ranks_share_a_computed_order_with_its_augmentation():
    by_rank = on_ranks(2, samples_seen)
    assert_identical([torch.cat(shares) for shares in zip(*by_rank, strict=True)], samples_seen())


@pytest.mark.parametrize("options", [{}, {"overfit_batches": 4}])
def test_a_large_run_of_the_first_release_keeps_its_order_and_split(tmp_path, monkeypatch, options):
    fit_with_stops(tmp_path / "a", make, **options)
    task, data, _ = make()
    with pytest.raises(Interrupted):
        plug_ins = {"callbacks": [SignalAt([3])], "loggers": [CSVLogger()]}
        trainer(log_every_n_steps=1, **options).fit(
            task, data, folder=tmp_path / "b", seed=0, **plug_ins
        )
    saved = checkpoint_of(tmp_path / "b")
    del saved["ranks"][0]["cursor"]["kept"], saved["revision"]
    torch.save(saved, tmp_path / "b/checkpoints/last.ckpt")

    monkeypatch.setattr(orders, "LARGEST_STORED", 10)
    fit_with_stops(tmp_path / "b", make, stops=[6], **options)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    score = trainer().validate(*make()[:2], tmp_path / "b")
    monkeypatch.undo()
    assert score == trainer().validate(*make()[:2], tmp_path / "a")


def test_a_set_of_ordinary_size_keeps_the_released_order():
    data, task = Data(points(), batch_size=50), Toy()
    trainer(max_epochs=1).fit(task, data, seed=3)
    generator = torch.Generator().manual_seed(rng.derive(3, "train", 0))
    assert_identical(
        task.seen[0][0], data.train.tensors[0][torch.randperm(50, generator=generator)]
    )
    assert orders.LARGEST_STORED == 2**24
