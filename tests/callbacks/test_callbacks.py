"""The default callbacks."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from harness import checkpoint_of
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import Toy, points, trainer

from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data


class Scripted(Toy):
    """Its validation scores come from a list, by a step count that is part of its weights."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores
        self.register_buffer("steps", torch.tensor(0))

    def training_step(self, batch):
        self.steps += 1
        return super().training_step(batch)

    def validation_step(self, batch):
        return {"score": self.scores[int(self.steps) - 1], "steps": self.steps}


SCORES = st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, math.nan, math.inf]), min_size=1, max_size=7)


@settings(max_examples=40)
@given(SCORES, st.sampled_from(["min", "max"]), st.sampled_from([-1, 1, 2, 3]))
def test_the_top_k_are_the_best_finite_scores(scores, mode, k):
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), Data(points(8), points(2), points(2))
        callbacks = [ModelCheckpoint("val/score", mode, k)]
        fit = trainer(max_epochs=len(scores)).fit
        result = fit(Scripted(scores), data, callbacks=callbacks, folder=folder)
        finite = [epoch for epoch, score in enumerate(scores) if math.isfinite(score)]
        ranked = sorted(finite, key=scores.__getitem__, reverse=mode == "max")
        kept = {f"epoch_{e:03d}-step_{e + 1:06d}" for e in (ranked if k < 0 else ranked[:k])}
        names = {path.stem for path in folder.glob("checkpoints/*")}
        assert names == kept | {"last"} | ({"best"} if ranked else set())
        assert checkpoint_of(folder)["global_step"] == len(scores)
        best = ranked[0] + 1 if ranked else len(scores)
        assert result.metrics["test/steps"] == result.metrics["val/steps"] == best


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([3, 2, 2, 2, 1, 1], {"patience": 2, "mode": "min"}, 4),
        ([3, 2, 2, 1, 1, 1, 1], {"patience": 2, "mode": "min"}, 6),
        ([1, 1.2, 1.4, 1.6, 1.7, 1.8, 1.9, 9], {"patience": 3, "mode": "max", "min_delta": 0.5}, 7),
        ([math.nan, 1, math.inf, 2, 0, 0, 9], {"patience": 2, "mode": "max"}, 6),
    ],
)
def test_early_stopping_watches_its_own_metric(tmp_path, scores, options, epochs):
    callbacks = [EarlyStopping("val/score", **options), ModelCheckpoint("val/steps", "min")]
    fit = trainer(max_epochs=len(scores)).fit
    result = fit(Scripted(scores), Data(points(8), points(2)), callbacks=callbacks, folder=tmp_path)
    assert (result.global_step, result.best_step) == (epochs, 1)


@pytest.mark.parametrize("goes_on_in", ["run", "branch"])
@pytest.mark.parametrize(("deleted", "best"), [("epoch*", 2), ("best*", 2), ("[be]*", 4)])
def test_the_best_weights_count_while_any_of_their_names_is_left(
    tmp_path, goes_on_in, deleted, best
):
    def fit(epochs, **where):
        data, callbacks = Data(points(8), points(2)), [ModelCheckpoint("val/score", "max")]
        return trainer(max_epochs=epochs).fit(
            Scripted([1, 9, 2, 3]), data, callbacks=callbacks, **where
        )

    fit(3, folder=(run := tmp_path / "run"))
    for path in run.glob(f"checkpoints/{deleted}"):
        path.unlink()
    assert fit(4, folder=tmp_path / goes_on_in, ckpt_path=run).best_step == best
    assert checkpoint_of(tmp_path / goes_on_in, "best")["state_dict"]["steps"] == best


def test_saves_by_the_clock(tmp_path):
    class Saves(Callback):
        steps = ()

        def on_save(self, context):
            self.steps += (context.progress.step,)

    saves, data = Saves(), Data(points(), batch_size=16)
    callbacks = [ModelCheckpoint(every_minutes=1e-9), saves]
    trainer(max_epochs=1).fit(Toy(), data, callbacks=callbacks, folder=tmp_path)
    assert saves.steps == (1, 2, 3, 4)


def test_freeze_holds_weights_and_statistics():
    task = Toy(batch_norm=True)
    before = {name: value.clone() for name, value in task.state_dict().items()}
    task.freeze("net.[01]")
    trainer().fit(task, Data(points(), points()))
    changed = [name for name, x in task.state_dict().items() if not torch.equal(x, before[name])]
    assert changed == ["net.4.weight", "net.4.bias"]
    task.unfreeze()
    assert task.net[1].training and task.net[0].weight.requires_grad
