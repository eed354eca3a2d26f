"""Limits, validation times, and the forms that data may take."""

import time
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from harness import assert_identical, checkpoint_of
from parts import Noisy, Rows, Stream, Toy, points, trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.gradient_norm import GradientNorm
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.callbacks.progress_bar import ProgressBar
from torchbed.data.custom import Custom
from torchbed.data.digits import Digits
from torchbed.engine import Callback, Data, Optimization
from torchbed.engine.order import spread
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier
from torchbed.tasks.schedulers import WarmupCosine
from torchbed.utils.errors import UsageError


def run(callbacks=(), data=None, **options):
    task, rows = Toy(dropout=0.3, batch_norm=True), Rows()
    data = data or Data(Noisy(40), Noisy(20, 1), Noisy(20, 2), batch_size=4)
    result = trainer(**options).fit(task, data, callbacks=callbacks, loggers=[rows], seed=0)
    return task, rows, result


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({}, [10, 20]),
        ({"max_steps": 13}, [10, 13]),
        ({"max_steps": 33, "max_epochs": None}, [10, 20, 30, 33]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [20, 40, 50]),
        ({"val_check_interval": 7}, [7, 14, 20]),
        ({"val_check_interval": 0.5}, [5, 10, 15, 20]),
        ({"val_check_interval": 0.25, "max_epochs": 1}, [3, 5, 8, 10]),
        ({"validate_on_start": True}, [0, 10, 20]),
        ({"limit_train_batches": 3}, [3, 6]),
        ({"limit_train_batches": 0.5}, [5, 10]),
        ({"limit_train_batches": 1e-6}, [1, 2]),
        ({"limit_train_batches": 0}, [0]),
        ({"limit_val_batches": 0}, []),
    ],
)
def test_when_validation_runs(options, validated):
    assert [row["step"] for row in run(**options)[1].rows if "val/loss" in row] == validated


@pytest.mark.parametrize(
    "options",
    [
        {"num_sanity_val_steps": 5},
        {"validate_on_start": True},
        {"val_check_interval": 3},
        {"limit_val_batches": 0},
        {"log_every_n_steps": 1},
    ],
)
def test_extra_validation_changes_no_weight(options):
    expected = run(num_sanity_val_steps=0)[0].state_dict()
    assert_identical(run([ModelSummary()], **options)[0].state_dict(), expected)


def test_limits_of_evaluation():
    task, data = Toy(), Data(points(), points(20, 1), points(20, 2), batch_size=4)
    result = trainer(limit_val_batches=2, limit_test_batches=0).fit(task, data)
    sample = data.val[spread(range(8), 8, 20)]
    assert result.metrics["val/loss"] == pytest.approx(task.training_step(sample).item())
    assert "test/loss" not in result.metrics


def test_max_time_counts_all_starts(tmp_path):
    class Slow(Callback):
        def on_step_end(self, context):
            time.sleep(0.05)

    fit = partial(trainer(max_epochs=None, max_time=0.2).fit, callbacks=[Slow()], folder=tmp_path)
    steps = fit(Toy(), Data(points())).global_step
    assert 1 <= steps <= 4
    assert fit(Toy(), Data(points()), ckpt_path=tmp_path).global_step == steps
    assert trainer(max_time="01:02:03:04").max_seconds == 93784


def test_min_epochs_delays_early_stopping():
    assert run([EarlyStopping(patience=1, min_delta=9)], max_epochs=9)[2].epoch == 1
    assert run([EarlyStopping(patience=1, min_delta=9)], max_epochs=9, min_epochs=4)[2].epoch == 3


def test_overfitting_repeats_its_batches_and_validates_on_them():
    task, data = Toy(), Data(Noisy(40), Noisy(20, 1), batch_size=4)
    result = trainer(overfit_batches=2, max_epochs=3).fit(task, data)
    assert_identical(task.seen[:2] * 3, task.seen)
    both = [torch.cat(parts) for parts in zip(*task.seen[:2], strict=True)]
    assert result.metrics["val/loss"] == pytest.approx(task.training_step(both).item())


def test_data_with_only_a_training_split(tmp_path):
    callbacks = [ModelCheckpoint(), EarlyStopping(), ProgressBar()]
    result = trainer().fit(Toy(), Data(points()), callbacks=callbacks, folder=tmp_path)
    assert list(result.metrics) == ["train/loss"] and checkpoint_of(tmp_path)["global_step"] == 2
    assert not (tmp_path / "checkpoints/best.ckpt").exists()


def test_named_splits():
    splits = {"near": points(9, 1), "far": DataLoader(points(7, 2), batch_size=3)}
    task = Toy()
    metrics = (
        trainer().fit(task, Data(points(), splits, splits), callbacks=[EarlyStopping()]).metrics
    )
    for name, dataset in (("near", points(9, 1)), ("far", points(7, 2))):
        loss = pytest.approx(task.training_step(dataset.tensors).item())
        assert metrics[f"val/{name}/loss"] == metrics[f"test/{name}/loss"] == loss


def test_a_loader_that_is_rebuilt_every_epoch():
    class Growing(Data):
        def train_split(self, epoch):
            return DataLoader(points(8 * (epoch + 1)), batch_size=4)

    assert list(run(data=Growing(), max_epochs=3)[1].column("train/loss")) == [2, 6, 12]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, partial(DataLoader, batch_size=4)])
def test_a_split_that_grows_in_place(wrap):
    class Growing(Data):
        def train_split(self, epoch):
            dataset.tensors = points(8 * (epoch + 1)).tensors
            return self.train

    dataset = points(8)
    data = Growing(wrap(dataset), batch_size=4)
    assert list(run(data=data, max_epochs=3)[1].column("train/loss")) == [2, 6, 12]


@pytest.mark.parametrize("num_classes", [None, 3])
@pytest.mark.parametrize("batch_size", [8, 3, 2])
def test_unlabelled_samples_do_not_count(batch_size, num_classes):
    inputs, labels = points(8).tensors
    labels[:3] = -100
    data = Custom(TensorDataset(inputs, labels), num_classes=num_classes, val_fraction=0)
    task = Classifier(Toy().net)
    data.test, data.batch_size = data.train, batch_size
    logits = task(inputs[3:])
    loss = torch.nn.functional.cross_entropy(logits, labels[3:]).item()
    accuracy = (logits.argmax(1) == labels[3:]).float().mean().item()
    metrics = trainer().test(task, data)
    assert metrics == pytest.approx({"test/loss": loss, "test/acc": accuracy})
    whole = trainer(max_epochs=1, accumulate_grad_batches=4).fit(task, data)
    assert whole.metrics["train/loss"] == pytest.approx(loss)


def test_an_iterable_with_no_length():
    data = Data(Stream(points(10)), Stream(points(5, 1)), batch_size=4)
    task, rows, _ = run(data=data)
    assert [len(labels) for _, labels in task.seen] == [4, 4, 2] * 2
    assert list(rows.column("val/loss")) == [3, 6]
    with pytest.raises(UsageError, match="number of batches"):
        run(data=data, limit_train_batches=0.5)
    cosine = Toy(lambda net: Optimization(torch.optim.SGD(net.parameters()), WarmupCosine))
    with pytest.raises(UsageError, match="max_steps"):
        trainer().fit(cosine, data)


def test_a_generator_is_refused_when_it_runs_dry():
    with pytest.raises(UsageError, match="anew"):
        run(data=Data(iter([points()[:8]])))


@dataclass
class Pair:
    image: torch.Tensor
    label: torch.Tensor


@pytest.mark.parametrize("pack", [Pair, lambda x, y: {"id": list(range(len(y))), "y": y, "x": x}])
def test_batches_as_dicts_and_dataclasses(pack):
    def score(pack):
        split = [pack(*points()[start : start + 16]) for start in range(0, 50, 16)]
        return trainer(precision=64).fit(Classifier(Toy().net), Data(split, split)).metrics

    assert score(pack) == score(lambda x, y: (x, y))


def test_a_misspelt_hook_is_refused():
    class Foreign(Callback):
        def on_train_epoch_end(self, context): ...

    with pytest.raises(UsageError, match="Did you mean on_epoch_end"):
        run([Foreign()])


def test_the_host_reads_the_device_only_at_logging_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # else values are read at once

    class Reads(TorchDispatchMode, Callback):
        step, steps = 0, ()

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            waits = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}
            if operation.overloadpacket.__name__ in waits:
                self.steps = {*self.steps, self.step + 1}
            return operation(*args, **(kwargs or {}))

        def on_step_end(self, context):
            self.step = context.progress.step

    reads = Reads()
    callbacks = [ModelCheckpoint(), EarlyStopping(), ProgressBar(), LearningRate(), GradientNorm()]
    task = Classifier(partial(MLP, batch_norm=True, dropout=0.1), scheduler=WarmupCosine)
    options = {"log_every_n_steps": 10, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    with reads:
        data = Digits(flip=True, crop_padding=1, batch_size=16)
        trainer(max_epochs=1, **options).fit(
            task, data, callbacks=[*callbacks, reads], folder=tmp_path
        )
    assert reads.step == 41
    # The update after a logging step stands for the callbacks' own values, and 42 for the end.
    assert reads.steps <= {1, 10, 11, 20, 21, 30, 31, 40, 41, 42} and {10, 20} <= reads.steps
