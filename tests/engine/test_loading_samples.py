"""Loading a `Dataset` quickly gives the samples that seeding each one by itself would."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import Toy, points, trainer
from torch.utils.data import Dataset, Subset, default_collate

from torchbed.engine import Callback, Data, checksum, loading, rng

DRAWS = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.randn, "python": random.random}


class Sometimes(Dataset):
    """Each sample draws from the generators that are named for it."""

    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return index + sum(float(DRAWS[name]()) for name in self.names[index]) + 0.0

    def __getitems__(self, indices):
        return [self[index] for index in indices]


NAMES = st.lists(st.sampled_from(list(DRAWS)), max_size=2)


@given(st.lists(st.one_of(st.just([]), NAMES), min_size=12, max_size=12), NAMES)
def test_samples_are_those_of_seeding_every_generator_for_each(names, of_collate):
    def collate(samples):
        return default_collate(samples) + sum(float(DRAWS[name]()) for name in of_collate)

    dataset = Sometimes(names)
    loader = loading.BatchLoader(dataset, collate)
    for start in range(0, 12, 3):
        indices, samples = [*range(start, start + 3)], []
        with rng.isolated(0):
            for index in indices:
                rng.seed_everything(100 + index)
                samples.append(dataset[index])
            expected = collate(samples)
        with rng.isolated(1):
            assert loader.load((indices, [100 + index for index in indices])).equal(expected)
            afterwards = [draw() for draw in DRAWS.values()]
        with rng.isolated(1):
            assert afterwards == [draw() for draw in DRAWS.values()]


class ReadTogether(Sometimes):
    calls = 0

    def __getitems__(self, indices):
        self.calls += 1
        return [float(index) for index in indices]


class Doubled(ReadTogether):
    def __getitem__(self, index):
        return 2.0 * index


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __getitem__(self, index):
        return 2.0 * index


def test_getitems_is_used_unless_it_would_pass_over_getitem():
    def load(dataset):
        return loading.BatchLoader(dataset, None).load(([0, 1], [0, 0])).tolist()

    together = ReadTogether([[]] * 9)
    assert load(Subset(together, [5, 3])) == [5, 3] and together.calls == 1
    assert (
        load(Subset(Doubled([]), [5, 3])) == load(Subset(Forwarding(together), [5, 3])) == [10, 6]
    )


CURRICULUM = {"shift": 0}


def shifted(inputs):
    return torch.stack([value + CURRICULUM["shift"] for value in inputs])


class Tagged(Dataset):
    level = 0

    def __init__(self):
        self.points, self.scale, self.offsets = points(8), 1, np.zeros(8, np.float32)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        inputs, label = self.points[index]
        inputs = shifted(inputs)
        return inputs * self.scale + float(self.offsets[index]) + self.level, label, os.getpid()


CHANGES = {
    "nothing": lambda dataset: None,
    "an attribute": lambda dataset: setattr(dataset, "scale", 2),
    "a tensor": lambda dataset: dataset.points.tensors[0][7].zero_(),
    "an array": lambda dataset: dataset.offsets.put(3, 1),
    "its class": lambda dataset: setattr(Tagged, "level", 1),
    "a global variable": lambda dataset: CURRICULUM.update(shift=1),
}


@pytest.mark.parametrize("change", [*CHANGES, "too large"])
def test_workers_stay_until_the_set_changes(monkeypatch, change):
    class Change(Callback):
        def on_epoch_start(self, context):
            if context.progress.epoch == 1:
                CHANGES.get(change, CHANGES["a tensor"])(context.data.train)

    def fit(workers):
        monkeypatch.setattr(Tagged, "level", 0)
        monkeypatch.setitem(CURRICULUM, "shift", 0)
        task, data = Toy(), Data(Tagged(), batch_size=4, num_workers=workers)
        trainer(max_epochs=3).fit(task, data, callbacks=[Change()], seed=0)
        return [batch[0].tolist() for batch in task.seen], {int(x[2][0]) for x in task.seen}

    if change == "too large":
        monkeypatch.setattr(checksum, "LARGEST_CHECKED", 10)
    others = set(multiprocessing.active_children())
    samples, processes = fit(1)
    assert samples == fit(0)[0]
    assert len(processes) == {"nothing": 1, "too large": 3}.get(change, 2)
    assert set(multiprocessing.active_children()) <= others
