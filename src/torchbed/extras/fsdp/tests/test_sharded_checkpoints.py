"""Format 2: continuing from it and into it, its names, and what a kill or damage leaves."""

import json
import math
import os
import pickle
import shutil
import signal
from collections import Counter, OrderedDict
from contextlib import suppress
from functools import partial

import pytest
import torch
from harness import (
    assert_identical,
    assert_same_run,
    checkpoint_of,
    contents_of,
    on_ranks,
    shards_named_in,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import Noisy, SignalAt, Toy, fit_with_stops, points, rank, trainer
from safetensors.torch import load_file
from test_fsdp import Odd

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, UsageError, checkpoints
from torchbed.engine.shards import local, whole
from torchbed.extras import tagged_json
from torchbed.utils.errors import Interrupted, SystemFault

ADAM = lambda net: torch.optim.Adam(net.parameters(), 0.05, fused=True)  # noqa: E731


def noisy():
    task = Toy(ADAM, dropout=0.2, batch_norm=True)
    data = Data(train=Noisy(38), val=points(9, 1), test=points(9, 2), batch_size=12)
    return task, data, [ModelCheckpoint(save_top_k=2), EMA(0.5)]


def fit_noisy(folder, stops=(), **options):
    return fit_with_stops(folder, noisy, stops, **{"strategy": "fsdp", "max_epochs": 3, **options})


def unbroken_and_broken(folder):
    fit_noisy(folder / "unbroken")
    fit_noisy(folder / "broken", [2, 4, 5])
    fit_noisy(folder / "in background", [3, 8], save_in_background=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Of three ranks. Tests must not change them."""
    on_ranks(3, unbroken_and_broken, folder := tmp_path_factory.mktemp("sharded"))
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "unbroken", tmp_path / "run")


@pytest.mark.parametrize("name", ["broken", "in background"])
def test_a_stopped_run_continues_bit_for_bit(runs, name):
    assert_same_run(runs / "unbroken", runs / name)


def test_each_rank_writes_its_rows_as_safetensors(run):
    index = json.loads((run / "checkpoints/last.ckpt").read_text())
    files = [load_file(run / "checkpoints/shards" / index["shards"] / x) for x in index["files"]]
    rows = [each["state_dict.net.0.weight"] for each in files]
    assert index["format_version"] == 2 and [len(each) for each in rows] == [3, 3, 2]
    assert_identical(torch.cat(rows), checkpoint_of(run)["state_dict"]["net.0.weight"])


def test_loading_unpickles_nothing(run, monkeypatch):
    for module, name in (
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ):
        monkeypatch.setattr(module, name, None)
    task, data, _ = noisy()
    assert trainer().test(task, data, run)["test/loss"] > 0
    assert {path.suffix for path in contents_of(run / "checkpoints")} == {".ckpt", ".safetensors"}


def steady(folder, strategy, stop=0, **options):
    data = Data(train=points(37), val=points(9, 1), test=points(9, 2), batch_size=12)
    callbacks = [ModelCheckpoint(save_top_k=2), EMA(0.5), SignalAt([stop])]
    options.setdefault("ckpt_path", folder if folder.exists() else None)
    with suppress(Interrupted):
        fitting = trainer(strategy=strategy, max_epochs=4)
        return fitting.fit(Odd(), data, callbacks=callbacks, folder=folder, seed=0, **options)


def test_a_run_moves_between_ranks_and_strategies(tmp_path):
    expected, moved = steady(tmp_path / "alone", "ddp"), tmp_path / "moved"
    formats = []
    for size, strategy, stop in ((2, "ddp", 5), (3, "fsdp", 7), (2, "fsdp", 13), (2, "ddp", 0)):
        result = on_ranks(size, steady, moved, strategy, stop)[0]
        formats.append(checkpoint_of(moved)["format_version"])
    assert formats == [1, 2, 2, 1] and result.best_step == expected.best_step
    assert result.metrics == pytest.approx(expected.metrics, abs=1e-5)
    names = [sorted(x.stem for x in run.glob("*/*.ckpt")) for run in (tmp_path / "alone", moved)]
    assert names[0] == names[1]
    for name in names[0]:
        weights = [checkpoint_of(run, name)["state_dict"] for run in (tmp_path / "alone", moved)]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    assert {path.name for path in moved.glob("checkpoints/shards/*")} == shards_named_in(moved)


@pytest.mark.parametrize("place", ["checkpoints/keep", "outside"])
def test_a_run_deletes_only_the_shards_that_it_retired(run, place):
    """In a subfolder, the moved index names shards that the run then drops under other names."""
    names = {path: json.loads(path.read_text())["shards"] for path in run.glob("checkpoints/ep*")}
    best = json.loads((run / "checkpoints/best.ckpt").read_text())["shards"]
    index = next(path for path in names if (names[path] == best) == (place != "outside"))
    weights = checkpoints.read(index)["state_dict"]
    (run / place).mkdir()
    moved = index.rename(run / place / index.name)
    fit_noisy(run, strategy="ddp", max_epochs=8)
    left = {path.name for path in run.glob("checkpoints/shards/*")}
    assert left == {names[index], *shards_named_in(run)}
    assert names[index] not in shards_named_in(run)
    readable = moved.rename(index) if place == "outside" else moved
    assert_identical(checkpoints.read(readable)["state_dict"], weights)


def test_a_branch_outlives_its_source(run, tmp_path):
    task, data, callbacks = noisy()
    best = checkpoint_of(run, "best")
    trainer(max_epochs=3).fit(
        task, data, callbacks=callbacks, folder=tmp_path / "new", ckpt_path=run
    )
    shutil.rmtree(run)
    assert_identical(checkpoint_of(tmp_path / "new", "best")["state_dict"], best["state_dict"])


def start_from(sources):
    weights = []
    for source in sources:
        task, data, _ = noisy()
        trainer(strategy="fsdp", limit_train_batches=0).fit(task, data, weights_path=source)
        weights.append({name: whole(each) for name, each in task.state_dict().items()})
    return weights


@pytest.mark.parametrize("size", [1, 2])
def test_weights_path_takes_either_format(run, tmp_path, size):
    fit_noisy(tmp_path / "plain", strategy="ddp")
    sources = [run, tmp_path / "plain"]
    expected = [checkpoint_of(source, "best")["state_dict"] for source in sources]
    assert_identical(on_ranks(size, start_from, sources)[0], expected)


def best_shard(run):
    name = json.loads((run / "checkpoints/best.ckpt").read_text())["shards"]
    return max((run / "checkpoints/shards" / name).iterdir())


def rewrite(path, change):
    content = change(path.read_bytes())
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: rewrite(best_shard(run), lambda x: x[:-1]), "damaged: .*shard-00003"),
        (
            lambda run: rewrite(best_shard(run), lambda x: x[:-4] + b"four"),
            "damaged: .*shard-00003",
        ),
        (lambda run: best_shard(run).unlink(), "lacks its shard .*shard-00003"),
        (lambda run: shutil.rmtree(run / "checkpoints/shards"), "Copy that folder with it"),
        (lambda run: rewrite(run / "checkpoints/best.ckpt", lambda x: x[:999]), "damaged.*intact"),
        (
            lambda run: rewrite(
                run / "checkpoints/best.ckpt", lambda x: x.replace(b'"seed": 0', b'"seed": 1')
            ),
            "damaged",
        ),
    ],
)
def test_damage_is_named(run, damage, message):
    damage(run)
    with pytest.raises(UsageError, match=message):
        checkpoints.read(run)


class Holding(Callback):
    state = {  # noqa: RUF012
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.empty(0, 2),
        "strided": torch.arange(6).view(2, 3).T,
        "a.b": torch.tensor(True),
        "a": {"b": torch.ones(2, dtype=torch.bfloat16)},
    }

    def state_dict(self):
        return self.state


def fit_holding(folder, state=None):
    callback = Holding()
    callback.state = state or Holding.state
    fitting = trainer(strategy="fsdp", max_steps=1)
    fitting.fit(Toy(), Data(train=points()), callbacks=[callback], folder=folder)


def test_unusual_tensors_come_back_and_objects_are_refused(tmp_path):
    on_ranks(2, fit_holding, tmp_path / "run")
    assert_identical(checkpoint_of(tmp_path / "run")["state"]["callback/Holding"], Holding.state)
    with pytest.raises(AssertionError, match=r"callback/Holding holds pathlib.*PosixPath"):
        on_ranks(2, fit_holding, tmp_path / "other", {"x": tmp_path})


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.just("$") | st.tuples(st.text())
ATOMS = KEYS | st.floats() | st.complex_numbers() | st.binary()
ATOMS |= st.sampled_from(
    [torch.int8, torch.device("cuda", 1), torch.Size([2]), "\udc80", -math.inf]
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.sets(st.integers(0, 7)),
        *(st.dictionaries(KEYS, inner).map(kind) for kind in (dict, OrderedDict)),
        st.dictionaries(KEYS, st.integers()).map(Counter),
    ),
    max_leaves=10,
)


@settings(max_examples=40)
@given(VALUES)
def test_plain_values_keep_their_types(value):
    text = json.dumps(tagged_json.encode(value, "", None), allow_nan=False)
    assert repr(tagged_json.decode(json.loads(text), None)) == repr(value)


def fit_until_killed(folder, moment, background):
    """Dies at a call that makes a file last, gives a name, or removes one."""
    calls = 0

    def counted(function, *args, **kwargs):
        nonlocal calls
        if (calls := calls + 1) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    class Arm(Callback):
        def on_step_end(self, context):
            if context.progress.step == 9 and rank() == (moment == 1):
                for name in ("fsync", "replace", "unlink"):
                    setattr(os, name, partial(counted, getattr(os, name)))

    def make():
        task, data, callbacks = noisy()
        return task, data, [*callbacks, Arm()]

    fit_with_stops(folder, make, strategy="fsdp", max_epochs=3, save_in_background=background)


@pytest.mark.slow
@pytest.mark.parametrize("moment", [1, 2, 3, 4, 5, 6, 8])
def test_a_kill_in_mid_save_leaves_whole_checkpoints(runs, tmp_path, moment):
    with pytest.raises((FileNotFoundError, AssertionError)):
        on_ranks(3, fit_until_killed, tmp_path, moment, moment % 2 == 0)
    for path in tmp_path.glob("checkpoints/*.ckpt"):
        assert checkpoints.read(path)["global_step"] in (4, 8, 12)
    on_ranks(3, fit_noisy_quietly, tmp_path)
    for leftover in tmp_path.glob("checkpoints/.*.partial"):  # which train.py removes
        leftover.unlink()
    assert_same_run(runs / "unbroken", tmp_path)


def fit_noisy_quietly(folder, **options):
    fit_noisy(folder, **options)


def fit_on_full_disk(folder, background):
    import resource

    class Fill(Callback):
        def on_epoch_start(self, context):
            if context.progress.epoch == 2 and rank() == 1:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))

    task, data, callbacks = noisy()
    fitting = trainer(strategy="fsdp", max_epochs=3, save_in_background=background)
    with pytest.raises(SystemFault, match=r"Could not write.*too large.*intact"):
        fitting.fit(task, data, callbacks=[*callbacks, Fill()], folder=folder)


@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_failed_write_ends_all_and_leaves_nothing(tmp_path, background):
    on_ranks(2, fit_on_full_disk, tmp_path, background)
    assert checkpoint_of(tmp_path)["global_step"] in ((4, 8) if background else (8,))
    folders = {path.name for path in tmp_path.glob("checkpoints/shards/*") if path.is_dir()}
    assert folders == shards_named_in(tmp_path)


def fit_apart(folder):
    with pytest.raises(UsageError, match=r"Not every rank sees.*all nodes share"):
        fit_noisy(folder / str(rank()))


def test_a_folder_that_the_ranks_dont_share_is_refused(tmp_path):
    on_ranks(2, fit_apart, tmp_path)
    assert not list(tmp_path.rglob("*.ckpt"))


def keep_weights(folder):
    class Keeping(Callback):
        def __init__(self, kept):
            self.kept = kept

        def on_step_end(self, context):
            self.state = [self.kept(x.detach()).clone() for x in context.task.parameters()]

        def state_dict(self):
            return {"weights": getattr(self, "state", [])}

    def fit(kept):
        options = {"callbacks": [Keeping(kept)], "folder": folder / kept.__name__}
        trainer(strategy="fsdp", max_steps=1).fit(Toy(), Data(train=points()), **options)

    fit(whole)
    with pytest.raises(UsageError, match="callback/Keeping holds each rank's rows"):
        fit(local)


def test_a_callback_that_keeps_its_own_rows_is_refused(tmp_path):
    on_ranks(2, keep_weights, tmp_path)
    assert checkpoint_of(tmp_path / "whole")["global_step"] == 1
