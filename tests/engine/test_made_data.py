"""Data that the model makes, state that differs between ranks, and the hook after an update."""

import copy
import os
import signal
from collections import deque, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from harness import assert_identical, assert_same_run, checkpoint_of, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from parts import Rows, Toy, fit_with_stops, points, rank, small_net, trainer
from torch.nn.functional import cross_entropy
from torch.optim import SGD
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, Optimization, UsageError, checkpoints
from torchbed.engine.shards import whole
from torchbed.engine.states import differences, outline, pack_numpy, with_differences
from torchbed.utils.errors import Interrupted

POOL = points(40, seed=3).tensors[0]


def labelled_by(net, epoch):
    inputs = POOL[: 10 + 6 * epoch]
    return inputs, net(inputs).detach().argmin(1)


class SelfTraining(Data):
    """Its epochs grow, and it draws and counts, so that a repeated call would show."""

    made, calls, noise = None, 0, 0.0

    def start_epoch(self, epoch, task):
        inputs, labels = labelled_by(task.eval(), epoch)
        self.calls += 1
        self.made = inputs + self.noise * self.calls * torch.randn_like(inputs), labels

    def train_split(self, epoch):
        dataset = TensorDataset(*self.made)
        return DataLoader(dataset, 4, shuffle=True) if self.sharded else dataset

    def state_dict(self):
        return {"made": self.made, "calls": self.calls}

    def load_state_dict(self, state):
        self.made, self.calls = state["made"], state["calls"]


def self_train(strategy):
    task, data = Toy(), SelfTraining(batch_size=4, shuffle=False)
    trainer(max_epochs=3, strategy=strategy).fit(task, data, seed=0)
    return {name: whole(x) for name, x in task.net.state_dict().items()}, data.calls, task.training


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_data_from_the_model_equals_a_plain_loop(ranks, strategy):
    optimizer = SGD((net := small_net()).parameters(), 0.1, 0.9)
    for epoch in range(3):
        for inputs, labels in DataLoader(TensorDataset(*labelled_by(net, epoch)), 4):
            optimizer.zero_grad()
            cross_entropy(net(inputs), labels).backward()
            optimizer.step()
    for weights, calls, is_training in on_ranks(ranks, self_train, strategy):
        torch.testing.assert_close(weights, dict(net.state_dict()))
        assert calls == 3 and is_training


def stop_self_training(folder):
    def make(sharded):
        schedule = partial(OneCycleLR, max_lr=0.1)
        task = Toy(lambda net: Optimization(SGD(net.parameters(), 0.1), schedule), batch_norm=True)
        (data := SelfTraining(val=points(9), batch_size=4, sharded=sharded)).noise = 0.1
        return task, data, [ModelCheckpoint()]

    for name, sharded in (("divided", None), ("own", ["train"])):
        for run, stops in (("unbroken", []), ("broken", [1, 3, 5, 8])):
            limits = {"max_epochs": None, "max_steps": 11}
            fit_with_stops(folder / name / run, partial(make, sharded), stops, **limits)


@pytest.mark.parametrize("ranks", [1, 2])
def test_data_from_the_model_resumes_bit_for_bit(tmp_path, ranks):
    on_ranks(ranks, stop_self_training, tmp_path)
    for name in ("divided", "own"):
        assert_same_run(tmp_path / name / "unbroken", tmp_path / name / "broken")
        others = checkpoint_of(tmp_path / name / "broken")["ranks"][1:]
        assert all(("data" in each["differences"]) == (name == "own") for each in others)


def test_the_first_epochs_data_comes_from_the_loaded_weights(tmp_path):
    trainer(max_epochs=9).fit(first := Toy(), Data(points()), folder=tmp_path)
    trainer(max_epochs=1).fit(Toy(), data := SelfTraining(), weights_path=tmp_path)
    assert_identical(data.made, labelled_by(first.net, 0))
    assert not data.made[1].equal(labelled_by(small_net(), 0)[1])


def test_a_run_that_was_stopped_before_it_made_data_resumes(tmp_path):
    class Stops(Callback):
        def on_fit_start(self, context):
            os.kill(os.getpid(), signal.SIGTERM)

    def fit(**where):
        trainer().fit(task := Toy(), SelfTraining(), seed=0, **where)
        return task.state_dict()

    with pytest.raises(Interrupted):
        fit(folder=tmp_path, callbacks=[Stops()])
    assert_identical(fit(ckpt_path=tmp_path), fit())


def test_overfitting_makes_the_data_once():
    result = trainer(overfit_batches=1).fit(Toy(), data := SelfTraining(batch_size=4))
    assert data.calls == 1 and "val/loss" in result.metrics


def test_made_data_needs_a_state():
    class Forgetful(Data):
        def start_epoch(self, epoch, task):
            self.train = points()

        def state_dict(self):  # Nothing loads it.
            return {"train": self.train and self.train.tensors}

    with pytest.raises(UsageError, match="Forgetful has a start_epoch, so it needs a state_dict"):
        trainer().fit(Toy(), Forgetful())


class Collect(Callback):
    def __init__(self, how, restores=False):
        self.how, self.restores = how, restores

    def on_setup(self, context):
        if self.restores and context.parent:
            self.on_epoch_start(context)

    def on_epoch_start(self, context):
        new = points(6 + 3 * context.progress.epoch, seed=context.progress.epoch)
        if self.how == "replaced":
            context.data.train = new
        elif self.how == "in place":
            context.data.train.tensors = new.tensors
        else:
            context.data.train_split = lambda epoch: new


@pytest.mark.parametrize("how", ["replaced", "in place", "rebuilt"])
def test_data_that_a_callback_sets_is_that_epochs(how):
    task, data = Toy(), Data(points(40, seed=9), shuffle=False)
    trainer(max_epochs=3).fit(task, data, callbacks=[Collect(how)])
    assert_identical(task.seen, [list(points(6 + 3 * n, n).tensors) for n in range(3)])


def test_resuming_without_the_replaced_data_is_refused_until_it_is_back(tmp_path):
    def make(restores):
        return Toy(), Data(points(), batch_size=3), [Collect("replaced", restores)]

    with pytest.raises(UsageError, match="had replaced data"):
        fit_with_stops(tmp_path / "broken", partial(make, False), [3])
    fit_with_stops(tmp_path / "broken", partial(make, True))
    fit_with_stops(tmp_path / "unbroken", partial(make, False))
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_a_schedule_that_epochs_of_other_lengths_would_miss_gets_a_warning(caplog):
    task = Toy(lambda net: Optimization(SGD(net.parameters()), partial(OneCycleLR, max_lr=0.1)))
    trainer().fit(task, Data(points(), batch_size=3), callbacks=[Collect("replaced")])
    assert "The epochs differ in length" in caplog.text


def fit_unlike_sets():
    with pytest.raises(UsageError, match="processes have different samples"):
        trainer().fit(Toy(), Data(points(10 + rank())))

    class Redraw(Callback):
        def on_epoch_start(self, context):
            context.data.train = TensorDataset(*points()[torch.randperm(50)])

    with pytest.raises(UsageError, match="processes have different samples"):
        trainer().fit(Toy(), Data(points()), callbacks=[Redraw()], seed=0)


def test_ranks_with_different_sets_are_refused():
    on_ranks(2, fit_unlike_sets)


class Replay(Callback):
    """Each rank's own experience, of which the task's loss takes the mean."""

    def __init__(self):
        self.state = {"buffer": np.zeros((0, 2), np.float32), "same": torch.ones(9), "by_key": {}}

    def on_step_end(self, context):
        drawn = np.random.rand(1, 2).astype(np.float32)
        self.state["buffer"] = np.concatenate([self.state["buffer"], drawn])
        self.state["by_key"][int(torch.randint(10**6, ()))] = [drawn[0, 0]]
        context.task.scale = float(self.state["buffer"].mean())

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Remembering(Toy):
    scale = 1.0

    def training_step(self, batch):
        return super().training_step(batch) * self.scale

    def get_extra_state(self):
        return {"scale": np.array(self.scale)}

    def set_extra_state(self, state):
        self.scale = float(state["scale"])


def fit_with_replay(folder, stops, epochs=2, **options):
    made = []

    def make():
        made.append(Replay())
        callbacks = [made[-1], EMA(), ModelCheckpoint()]
        return Remembering(batch_norm=not options), Data(points(16), batch_size=8), callbacks

    task, _ = fit_with_stops(folder, make, stops, max_epochs=epochs, **options)
    return repr(made[-1].state), task.scale


def replay_both_ways(folder, options):
    return [fit_with_replay(folder / x, y, **options) for x, y in (("a", []), ("b", [1, 2]))]


@pytest.mark.parametrize("options", [{}, {"strategy": "fsdp"}, {"save_in_background": True}])
def test_each_rank_gets_its_own_state_back(tmp_path, options):
    trainer(**options)  # It skips the test in a fork without that extra.
    (unbroken, broken), (others_unbroken, others_broken) = on_ranks(
        2, replay_both_ways, tmp_path, options
    )
    assert unbroken == broken != others_broken == others_unbroken
    saved = checkpoints.read(tmp_path / "b", "last")
    stored = {n: [keys for keys, _ in x] for n, x in saved["ranks"][1]["differences"].items()}
    assert stored["callback/Replay"] == [["buffer"], ["by_key"]]
    assert all("running_" in name for (name,) in stored.get("callback/EMA", []))
    if not options:
        state, _ = fit_with_replay(tmp_path / "b", [], epochs=2)  # on one process
        assert state == unbroken[0]


TREES = st.recursive(
    st.integers(0, 2) | st.integers(0, 2).map(lambda n: torch.arange(n)) | st.just(np.ones(2)),
    lambda inner: st.dictionaries(st.sampled_from("ab"), inner) | st.lists(inner, max_size=2),
    max_leaves=6,
)


@given(TREES, TREES)
def test_the_differences_turn_one_ranks_state_into_anothers(mains, own):
    mains, own = pack_numpy(mains), pack_numpy(own)
    found = list(differences(own, outline(own), outline(mains)))
    assert repr(with_differences(copy.deepcopy(mains), found)) == repr(own)
    assert not list(differences(own, outline(own), outline(copy.deepcopy(own))))


class Keeps(Callback):
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


DTYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
SHAPES = arrays.array_shapes(min_dims=0, min_side=0)


@settings(max_examples=15)
@given(st.lists(arrays.arrays(DTYPES, SHAPES), max_size=5))
def test_numpys_values_come_back_as_they_were(tmp_path_factory, values):
    values = [*values, np.ones((3, 4)).T[::2], np.float32(0.1), np.float64(2), np.bool_(True)]
    folder, state = tmp_path_factory.mktemp("run"), (values, [np.float64(1)])
    trainer(max_epochs=1).fit(Toy(), Data(points(4)), callbacks=[Keeps(state)], folder=folder)
    checkpoint_of(folder)  # It loads without pickled objects.
    trainer().fit(Toy(), Data(points(4)), callbacks=[keeps := Keeps()], ckpt_path=folder)
    for before, after in zip([*values, *state[1]], [*keeps.value[0], *keeps.value[1]], strict=True):
        assert (type(after), after.shape, after.dtype) == (type(before), before.shape, before.dtype)
        assert repr(after) == repr(before)


Transition = namedtuple("Transition", "state")


@pytest.mark.parametrize(
    ("value", "word"),
    [
        (deque(), "collections.deque"),
        (np.array([{}]), "numpy"),
        (np.random.default_rng(0), "numpy.random"),
        (lambda: 0, "lambda"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_training(tmp_path, value, word):
    task = Toy()
    with pytest.raises(UsageError, match=f"The state of callback/Keeps holds .*{word}"):
        trainer().fit(task, Data(points()), callbacks=[Keeps(value)], folder=tmp_path)
    assert not task.seen


def test_a_state_that_exists_only_after_an_epoch_is_saved(tmp_path):
    class Stacks(Keeps):
        def on_epoch_end(self, context):
            self.value.append(torch.ones(2))

        def state_dict(self):
            return {"value": torch.stack(self.value)}

    trainer().fit(Toy(), Data(points()), callbacks=[Stacks([])], folder=tmp_path)
    assert_identical(
        checkpoint_of(tmp_path)["state"]["callback/Stacks"], {"value": torch.ones(2, 2)}
    )


def test_a_buffers_entries_are_refused_after_the_first_update(tmp_path):
    class Fills(Keeps):
        def on_step_end(self, context):
            self.value = [Transition(torch.ones(2))]

    task, data = Toy(), Data(points(), batch_size=5)
    # The process that resumes reads the checkpoint before it imports what has declared a class.
    with torch.serialization.safe_globals([Transition]):
        with pytest.raises(UsageError, match="Transition"):
            trainer().fit(task, data, callbacks=[Fills()], folder=tmp_path)
        assert Transition in torch.serialization.get_safe_globals()
    assert len(task.seen) == 1


class WithTeacher(Toy):
    def __init__(self):
        super().__init__()
        self.teacher, self.steps = copy.deepcopy(self.net).requires_grad_(False), []

    def training_step(self, batch):
        return None if self.progress.step == 1 else super().training_step(batch)

    def on_update_end(self):
        self.steps.append(self.progress.step)
        for teacher, student in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            teacher.lerp_(student, 0.5)


def test_the_tasks_hook_runs_once_for_each_update_that_was_made():
    task, data = WithTeacher(), Data(points(32), batch_size=4, shuffle=False)
    trainer(max_epochs=1, accumulate_grad_batches=2).fit(task, data)
    optimizer = SGD((net := small_net()).parameters(), 0.1, 0.9)
    teacher = copy.deepcopy(net.state_dict())
    for start in (0, 16, 24):
        optimizer.zero_grad()
        inputs, labels = data.train[start : start + 8]
        cross_entropy(net(inputs), labels).backward()
        optimizer.step()
        teacher = {name: (teacher[name] + x) / 2 for name, x in net.state_dict().items()}
    torch.testing.assert_close(dict(task.teacher.state_dict()), teacher)
    assert task.steps == [1, 3, 4]


class Episodes(Callback):
    def on_evaluate(self, context):
        context.log("return", -abs(context.task.progress.step - 2) + (context.stage == "test"))


def test_a_callbacks_score_picks_the_best_checkpoint_without_a_split(tmp_path):
    rows, callbacks = Rows(), [Episodes(), ModelCheckpoint("val/return", "max")]
    where = {"callbacks": callbacks, "loggers": [rows], "folder": tmp_path}
    result = trainer(max_epochs=4).fit(Toy(), Data(points()), **where)
    assert rows.column("val/return") == {1: -1, 2: 0, 3: -1, 4: -2}
    assert (result.best_step, result.metrics["val/return"], result.metrics["test/return"]) == (
        2,
        0,
        1,
    )
    assert trainer().validate(Toy(), Data(), tmp_path, [Episodes()]) == {"val/return": 0}


def test_a_callback_that_nothing_watches_still_needs_a_split(caplog):
    caplog.set_level("INFO")
    assert set(trainer().fit(Toy(), Data(points()), callbacks=[Episodes()]).metrics) == {
        "train/loss"
    }
    assert "optimized_metric=val/NAME" in caplog.text
