"""A save in the background keeps every promise of a plain one."""

import errno
import os
import threading
import time

import pytest
import torch
from harness import assert_same_run, checkpoint_of, on_ranks
from parts import Noisy, SignalAt, Toy, fit_with_stops, points, trainer

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data
from torchbed.utils.errors import Interrupted, SystemFault


def parts():
    task = Toy(lambda net: torch.optim.Adam(net.parameters(), 0.3), dropout=0.2, batch_norm=True)
    data = Data(train=Noisy(), val=points(9, 1), batch_size=10)
    return task, data, [ModelCheckpoint(save_top_k=2, keep_every_n_steps=3), EMA(0.5)]


def fit(folder, *callbacks, **options):
    task, data, usual = parts()
    fitting = trainer(save_in_background=True, **options)
    return fitting.fit(task, data, callbacks=[*usual, *callbacks], folder=folder, seed=0)


@pytest.fixture
def slow_disk(monkeypatch):
    def save(*args, save=torch.save):
        time.sleep(0.1)
        save(*args)

    monkeypatch.setattr(torch, "save", save)


def both_ways(folder):
    fit_with_stops(folder / "plain", parts, max_epochs=4)
    fit_with_stops(folder / "background", parts, [3, 7], max_epochs=4, save_in_background=True)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_kept_checkpoint_is_that_of_a_plain_run(tmp_path, slow_disk, size):
    on_ranks(size, both_ways, tmp_path)
    assert_same_run(tmp_path / "plain", tmp_path / "background")


def test_training_goes_on_and_on_save_sees_the_saved_step(tmp_path, monkeypatch):
    may_write, seen = threading.Event(), []

    def save(*args, save=torch.save):
        assert may_write.wait(60)
        save(*args)

    class Watch(Callback):
        def on_step_end(self, context):
            if context.progress.step == 5:  # two updates after the first save began
                assert not list(tmp_path.glob("checkpoints/*.ckpt"))
                may_write.set()

        def on_save(self, context):
            seen.append((context.progress.step, checkpoint_of(tmp_path)["global_step"]))

    monkeypatch.setattr(torch, "save", save)
    assert fit(tmp_path, Watch()).global_step == 10
    assert seen == [(step, step) for step in (3, 5, 6, 9, 10)]


def test_a_stop_signal_waits_for_the_write(tmp_path, slow_disk):
    with pytest.raises(Interrupted):
        fit(tmp_path, SignalAt([6]))
    assert checkpoint_of(tmp_path)["global_step"] == 6
    assert checkpoint_of(tmp_path, "step_000006")["global_step"] == 6


def test_an_error_waits_for_the_write_and_its_names(tmp_path, slow_disk):
    class Failing(Callback):
        def on_step_end(self, context):
            assert context.progress.step < 6

    with pytest.raises(AssertionError):
        fit(tmp_path, Failing())
    assert checkpoint_of(tmp_path, "best")["global_step"] == 5


@pytest.mark.parametrize("failing", [2, 5])  # in mid-run, and the last
def test_a_failed_write_ends_the_run_and_names_nothing(tmp_path, monkeypatch, failing):
    steps = []

    def save(checkpoint, file, save=torch.save):
        steps.append(checkpoint["global_step"])
        if len(steps) == failing:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(checkpoint, file)

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(SystemFault, match="No space left"):
        fit(tmp_path)
    kept = [checkpoint_of(tmp_path, x.stem)["global_step"] for x in tmp_path.glob("checkpoints/*")]
    assert len(steps) == failing and max(kept) == steps[-2]
