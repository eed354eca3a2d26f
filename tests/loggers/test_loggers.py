"""Loggers that fail, a late metric, and a TensorBoard that watches a run continue."""

import pytest
from harness import column_of, rows_of
from parts import Rows, Toy, points, trainer
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger


def fit(loggers, *callbacks, **options):
    data = Data(points(), batch_size=8)
    return trainer(log_every_n_steps=1).fit(
        Toy(), data, callbacks=callbacks, loggers=loggers, seed=0, **options
    )


class Broken(Rows):
    def log_scalars(self, scalars, step, epoch):
        raise RuntimeError("no answer")


def test_a_logger_that_fails_gets_one_warning(caplog):
    assert fit([Broken(), rows := Rows()]).global_step == 14
    assert len(rows.column("train/loss_step")) == 14 and caplog.text.count("no answer") == 1


def test_a_mistake_at_the_start_is_an_error():
    logger = Rows()
    logger.start = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit([logger])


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
