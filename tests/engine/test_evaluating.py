"""Callbacks inside an evaluation, what can be logged, and which way a metric is better."""

from functools import partial

import numpy as np
import pytest
import torch
from harness import assert_identical, checkpoint_of, column_of, on_ranks, rows_of
from matplotlib import pyplot
from parts import (
    TEXT,
    Noisy,
    Reporter,
    Rows,
    Stream,
    Toy,
    fit_with_stops,
    points,
    rank,
    small_net,
    trainer,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassHammingDistance, MulticlassMatthewsCorrCoef

from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.ema import EMA
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, UsageError
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger
from torchbed.tasks.classifier import Classifier
from torchbed.utils.monitor import infer_mode


class Probe(Callback):
    """Scores the stage again, samples, and counts its calls."""

    calls = 0

    def on_evaluate(self, context):
        self.calls += 1
        inputs, labels = map(torch.cat, zip(*context.batches(context.stage), strict=True))
        assert not torch.is_grad_enabled()
        context.log("own_loss", cross_entropy(context.task(inputs), labels))
        context.log("noise", torch.rand(()) + rank())
        context.log("bank", sum(len(labels) for _, labels in context.batches("train")))
        context.log("val/step", context.progress.step)
        context.task.train()(inputs)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def probed(folder):
    data = Data(Noisy(), points(21, 1), points(9, 2), batch_size=8, drop_last=True)

    def parts():
        callbacks = [EMA(0.9), Probe(), ModelCheckpoint("val/own_loss")]
        return Toy(dropout=0.5, batch_norm=True), data, callbacks

    _, result = fit_with_stops(folder, parts, [8], max_epochs=3)
    again = trainer().test(parts()[0], data, folder, callbacks=[Probe()])
    return result.metrics, again


@pytest.mark.parametrize("size", [1, 2])
def test_on_evaluate_sees_what_is_scored_and_can_be_monitored(tmp_path, size):
    for metrics, again in on_ranks(size, probed, tmp_path):
        for stage in ("val", "test"):
            assert metrics[f"{stage}/own_loss"] == pytest.approx(metrics[f"{stage}/loss"])
        assert metrics["test/step"] == checkpoint_of(tmp_path, "best")["global_step"]
        assert metrics["val/bank"] == 50 and metrics["val/noise"] < 1
        assert again == {name: x for name, x in metrics.items() if name.startswith("test/")}
    assert metrics["val/own_loss"] == min(x for _, x in column_of(tmp_path, "val/own_loss"))
    assert checkpoint_of(tmp_path)["state"]["callback/Probe"] == {"calls": 3}


def sampler(hook, part):
    def sample(self, context):
        part(context.task).eval()(torch.ones(3, 4) if hook == "on_step_end" else torch.randn(3, 4))

    return type("Sampler", (Callback,), {hook: sample})()


@pytest.mark.parametrize(
    "train", [Noisy, lambda: DataLoader(Noisy(), 8, True, generator=torch.Generator())]
)
def test_a_callback_that_samples_changes_no_weight(tmp_path, caplog, train):
    def weights(name, *callbacks):
        parts = lambda: (Toy(dropout=0.5), Data(train(), points(), batch_size=8), callbacks)  # noqa: E731
        return fit_with_stops(tmp_path / name, parts, val_check_interval=3)[0].state_dict()

    expected = weights("plain")
    hooks = ("on_fit_start", "on_step_end", "on_evaluate", "on_validation_end", "on_epoch_end")
    for hook in hooks:
        assert_identical(weights(hook, sampler(hook, lambda task: task)), expected)
    of_net = [sampler(hook, lambda task: task.net) for hook in hooks[2:]]
    assert_identical(weights("net", *of_net, Probe()), expected)
    assert not caplog.text
    weights("left", sampler("on_step_end", lambda task: task.net))
    assert caplog.text.count("net trains in eval mode") == 1


@pytest.mark.parametrize("hook", ["on_evaluate", "on_validation_end", "on_step_end", None])
def test_gradients_from_outside_an_update_reach_no_weight(hook):
    def attack(task):
        with torch.enable_grad():
            (loss := task(torch.ones(2, 4)).sum()).backward()
        return loss

    task, plain, data = Toy(), Toy(), Data(points(), points(), batch_size=16)
    attacker = type("Attacker", (Callback,), {hook or "unused": lambda _, c: attack(c.task)})()
    if not hook:
        task.validation_step = lambda batch: attack(task)
    trainer().fit(task, data, callbacks=[attacker], seed=0)
    trainer().fit(plain, data, seed=0)
    assert_identical(task.state_dict(), plain.state_dict())


def test_a_training_stream_is_not_read_beside_the_training():
    with pytest.raises(UsageError, match="Pass it a Dataset"):
        trainer().fit(Toy(), Data(Stream(points()), points()), callbacks=[Probe()])


class Reporting(Toy):
    def reduce_epoch(self, stage, means, outputs):
        return {"../number": "1", "note": stage, "matrix": np.eye(2), "one": torch.ones(1, 1)}


def test_texts_and_figures_reach_the_loggers(tmp_path, caplog):
    rows, data = Rows(), Data(points(), points())
    loggers = [CSVLogger(), TensorBoardLogger(), rows]
    fit = partial(trainer().fit, callbacks=[Reporter(), ModelCheckpoint()], loggers=loggers)
    metrics = fit(Reporting(), data, folder=tmp_path).metrics
    assert set(metrics) == {"train/loss", "train/one", "val/loss", "val/one"}
    assert set(rows_of(tmp_path / "metrics.csv")[0]) == {"step", "epoch", *metrics}
    assert (tmp_path / "media/val/sample/00000002.txt").read_text("utf-8") == TEXT
    assert (tmp_path / "media/train/note/00000001.txt").read_text() == "train"
    assert (tmp_path / "media/val/_./number/00000001.txt").read_text() == "1"
    plot = Image.open(tmp_path / "media/val/plot/00000001.png")
    assert plot.size == (20, 10) and plot.getpixel((3, 3)) == (255, 128, 0)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    (text,) = events.Tensors("val/sample/text_summary")[0].tensor_proto.string_val
    assert text.decode() == "    " + TEXT.replace("\n", "\n    ")
    assert events.Images("val/plot")[0].width == 20
    assert dict(rows.images)["val/matrix"].tolist() == [[[1, 0], [0, 1]]]
    assert not pyplot.get_fignums() and not caplog.text


def test_what_cannot_be_logged_is_named():
    task = Toy()
    task.reduce_epoch = lambda stage, means, outputs: {"per_class": torch.ones(3)}
    with pytest.raises(UsageError, match=r"val/per_class \(shaped \(3,\)\)"):
        trainer().fit(task, Data(points(), points()))


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "val/loss train/recon_loss val/neg/loss error_rate loss_total log_loss val/MAE"),
        ("max", "val/acc top5_acc acc_top5 top-1_acc precision@10 f1_score macro_f1 f1_2 r2"),
        (None, "val/neg_loss negative_mse -loss 1-acc one_minus_acc inv_ppl acc_drop loss_g"),
        (None, "loss_scale reduction_in_loss delta_acc iou_loss score elbo 5 val/"),
    ],
)
def test_only_plain_names_tell_a_direction(mode, names):
    assert {name: infer_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


class Negated(Toy):
    def training_step(self, batch):
        loss = super().training_step(batch)
        return {"loss": loss, "neg_loss": -loss}


def test_an_unclear_name_asks_but_a_stored_run_keeps_its_direction(tmp_path, caplog):
    def fit(mode, epochs):
        data = Data(points(), points())
        parts = lambda: (Negated(), data, [ModelCheckpoint("val/neg_loss", mode)])  # noqa: E731
        return fit_with_stops(tmp_path, parts, max_epochs=epochs)[1]

    with pytest.raises(UsageError, match="less or more better"):
        fit("auto", 2)
    fit("min", 2)
    saved = checkpoint_of(tmp_path)  # as the first release wrote it
    saved["state"]["monitors"] = {"callbacks.ModelCheckpoint.monitor": "val/neg_loss"}
    del saved["revision"]
    torch.save(saved, tmp_path / "checkpoints/last.ckpt")
    assert [fit("auto", epochs).best_step for epochs in (3, 4)] == [1, 1]
    assert "has ranked val/neg_loss with mode=min" in caplog.text


@pytest.mark.parametrize(
    ("name", "choose"),
    [("val/error", max), ("val/acc_0", min), ("val/both_a", max), ("val/both_b", min)],
)
def test_higher_is_better_decides(tmp_path, caplog, name, choose):
    caplog.set_level("INFO")
    high, low = MulticlassMatthewsCorrCoef(3), MulticlassHammingDistance(3, average=None)
    both = MetricCollection({"a": high.clone(), "b": MulticlassHammingDistance(3)})
    task = Classifier(
        small_net(),
        metrics={"error": high, "acc": low, "both": both},
        optimizer=partial(torch.optim.SGD, lr=0.3),
    )
    callbacks = [ModelCheckpoint(name), EarlyStopping(name)]
    data = Data(points(), points(40, 1))
    _, result = fit_with_stops(tmp_path, lambda: (task, data, callbacks), max_epochs=6)
    scores = [score for _, score in column_of(tmp_path, name)]
    assert result.metrics[name] == choose(scores) and len(set(scores)) > 1
    way = "higher" if choose is max else "lower"
    assert caplog.text.count(f"{name}: {way} is better, by its higher_is_better") == 1


def test_a_plateau_is_held_against_higher_is_better():
    options = {"scheduler": ReduceLROnPlateau, "scheduler_monitor": "val/mcc"}
    task = Classifier(small_net(), metrics={"mcc": MulticlassMatthewsCorrCoef(3)}, **options)
    with pytest.raises(UsageError, match="mode=max"):
        trainer().fit(task, Data(points(), points()))


@pytest.mark.parametrize("order", [("loss", "newest", "worst"), ("newest", "loss", "worst")])
def test_further_checkpoint_callbacks_leave_the_first_ones_files(tmp_path, order):
    def parts():
        made = {
            "loss": ModelCheckpoint("val/loss"),
            "newest": ModelCheckpoint(None),
            "worst": ModelCheckpoint("val/loss", "max", save_top_k=2),
        }
        task = Toy(lambda net: torch.optim.SGD(net.parameters(), 0.1, maximize=True))
        return task, Data(points(), points(), points()), [made[name] for name in order]

    _, result = fit_with_stops(tmp_path, parts, [2], max_epochs=5)
    files = tmp_path.glob("checkpoints/*")
    steps = {path.stem: checkpoint_of(tmp_path, path.stem)["global_step"] for path in files}
    kept = {f"epoch_{step - 1:03d}-step_{step:06d}": step for step in (1, 4, 5)}
    assert steps == {"best": 1, "best-ModelCheckpoint_2": 5, "last": 5, **kept}
    assert result.best_step == 1 and result.metrics["test/loss"] == result.metrics["val/loss"]
