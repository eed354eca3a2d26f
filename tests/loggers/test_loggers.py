"""Loggers that are down, a late metric, and a TensorBoard that watches a run continue."""

import pytest
from harness import column_of, rows_of
from parts import Rows, Toy, points, trainer
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, outbox
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger


def fit(loggers, *callbacks, **options):
    data = Data(points(), batch_size=8)
    return trainer(log_every_n_steps=1).fit(
        Toy(), data, callbacks=callbacks, loggers=loggers, seed=0, **options
    )


class Flaky(Rows):
    """Down for its first calls."""

    def __init__(self, failures, error=ConnectionError):
        super().__init__()
        self.failures, self.error, self.calls = failures, error, 0

    def start(self, folder, config, source):
        self.answer()

    def log_scalars(self, scalars, step, epoch):
        self.answer()
        super().log_scalars(scalars, step, epoch)

    def answer(self):
        self.calls += 1
        if self.calls in self.failures:
            raise self.error("no answer")


@pytest.mark.parametrize("failures", [[1], [4], range(1, 100), range(4, 100)])
def test_rows_wait_for_a_tracker_that_is_down(caplog, failures):
    fit([flaky := Flaky(failures), rows := Rows()])
    assert caplog.text.count("no answer") == 1
    if len(failures) == 1:
        assert flaky.rows == rows.rows
    else:  # one try when it went down, and one at the end
        assert flaky.calls == failures[0] + 1
        assert f"misses {len(rows.rows) - len(flaky.rows)} row" in caplog.text


def test_rows_follow_as_soon_as_the_pause_is_over(monkeypatch):
    class Look(Callback):
        def on_fit_end(self, context):
            self.rows = len(flaky.rows)

    monkeypatch.setattr(outbox, "FIRST_PAUSE", 1e-9)
    fit([flaky := Flaky(range(1, 6)), rows := Rows()], look := Look())
    assert flaky.rows == rows.rows and look.rows == len(rows.rows)


def test_a_logger_that_fails_slowly_is_paused(monkeypatch):
    monkeypatch.setattr(outbox, "SLOW_FAILURE", 0)
    fit([flaky := Flaky(range(2, 100), RuntimeError)])
    assert flaky.calls == 3


def test_a_mistake_at_the_start_is_an_error():
    with pytest.raises(ValueError, match="no answer"):
        fit([Flaky([1], ValueError)])


@pytest.mark.parametrize("step", [4, 11])
def test_a_running_tensorboard_shows_one_curve_after_the_first_resume(tmp_path, step):
    class Crash(Callback):
        def on_step_end(self, context):
            if context.progress.step == step:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit([TensorBoardLogger()], ModelCheckpoint(), Crash(), folder=tmp_path)
    watching = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    resume = tmp_path if step > 7 else None  # before that, there is no checkpoint
    fit([TensorBoardLogger()], ModelCheckpoint(), folder=tmp_path, ckpt_path=resume)
    assert [each.step for each in watching.Reload().Tensors("train/loss_step")] == [*range(1, 15)]


def test_the_csv_takes_a_metric_that_appears_late(tmp_path):
    class Late(Callback):
        def on_epoch_end(self, context):
            if context.progress.epoch == 1:
                context.log("late, one", 0.1)

    trainer().fit(Toy(), Data(points()), callbacks=[Late()], loggers=[CSVLogger()], folder=tmp_path)
    assert [row["late, one"] for row in rows_of(tmp_path / "metrics.csv")] == ["", "0.1"]
    assert len(column_of(tmp_path, "train/loss")) == 2
