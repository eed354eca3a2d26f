"""torchmetrics objects that a task keeps and updates itself, against scikit-learn."""

import pytest
import torch
from harness import assert_same_run, column_of, need_extra, on_ranks
from parts import Toy, fit_with_stops, points, trainer
from sklearn.metrics import f1_score, recall_score, roc_auc_score
from torch.nn.functional import cross_entropy
from torch.optim import LBFGS, SGD
from torch.utils.data import TensorDataset
from torchmetrics import ClasswiseWrapper, MeanMetric, MetricCollection, PearsonCorrCoef
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Data, Mean, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # A batch may lack a class.


def by_class(size, seed):
    """Sorted as an image folder is, so that a mean of the batches' scores is far off."""
    inputs, labels = points(size, seed).tensors
    return TensorDataset(inputs[labels.argsort()], labels.sort().values)


class Ported(Toy):
    """One step and one set of objects serve all stages."""

    def __init__(self, rate=0.0):
        super().__init__(lambda net: SGD(net.parameters(), rate))
        self.auroc, self.f1, self.count = MulticlassAUROC(3), MulticlassF1Score(3), MeanMetric()
        self.metrics = MetricCollection({"recall": MulticlassRecall(3)})
        self.per_class, self.pearson = MulticlassF1Score(3, average=None), PearsonCorrCoef()

    def training_step(self, batch):
        logits, labels = self.net(batch[0]), batch[1]
        chances = logits.detach().softmax(1)
        self.f1.update(chances, labels)
        self.count.update(labels.float())
        self.pearson.update(chances[:, 0], labels.float())
        return {
            "loss": cross_entropy(logits, labels),
            "auroc": Mean(self.auroc(chances, labels).detach(), len(labels)),
            "f1": self.f1,
            "pearson": self.pearson,
            "class": self.per_class(chances, labels),
            **self.metrics(chances, labels),
        }

    def reduce_epoch(self, stage, means, outputs):
        return {"label": self.count.compute()}


def exact_scores(split, prefix):
    inputs, labels = split.tensors
    chances = Toy()(inputs).detach().double().softmax(1)
    guesses = chances.argmax(1)
    scores = {
        "auroc": roc_auc_score(labels, chances, multi_class="ovr"),
        "f1": f1_score(labels, guesses, average="macro"),
        "class_1": f1_score(labels, guesses, average=None)[1],
        "recall": recall_score(labels, guesses, average="macro"),
        "pearson": torch.stack([chances[:, 0], labels]).corrcoef()[0, 1].item(),
        "label": labels.float().mean().item(),
    }
    return {prefix + name: score for name, score in scores.items()}


SPLITS = {"train/": by_class(41, 0), "val/a/": by_class(33, 1), "val/b/": by_class(25, 2)}


def fit(folder, stops=(), rate=0.0, options=None):
    def make():
        train, a, b = SPLITS.values()
        data = Data(train, {"a": a, "b": b}, batch_size=8, shuffle=False)
        return Ported(rate), data, [ModelCheckpoint("val/a/pearson", "max")]

    return fit_with_stops(folder, make, stops, val_check_interval=4, **options or {})[1].metrics


def assert_exact(folder):
    for prefix, split in SPLITS.items():
        for name, score in exact_scores(split, prefix).items():
            logged = [value for _, value in column_of(folder, name)]
            assert len(logged) > 1 and logged == pytest.approx([score] * len(logged), abs=1e-5)


@pytest.mark.parametrize(
    ("size", "strategy"), [(1, "ddp"), (3, "ddp"), pytest.param(2, "fsdp", marks=pytest.mark.slow)]
)
def test_every_stage_gets_the_exact_scores(tmp_path, size, strategy):
    need_extra(*["fsdp"] * (strategy == "fsdp"))
    first, *others = on_ranks(size, fit, tmp_path, (), 0.0, {"strategy": strategy})
    assert others == [first] * (size - 1)
    assert_exact(tmp_path)


@pytest.mark.parametrize("size", [1, 2])
def test_a_run_resumes_in_mid_epoch_with_their_states(tmp_path, size):
    on_ranks(size, fit, tmp_path / "a", (), 0.1)
    on_ranks(size, fit, tmp_path / "b", [2, 4, 9], 0.1)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_their_states_are_kept_on_another_number_of_ranks(tmp_path):
    for size, steps in ((3, 2), (2, 9), (1, 12)):
        on_ranks(size, fit, tmp_path, (), 0.0, {"max_steps": steps})
    assert_exact(tmp_path)


def test_a_closure_counts_each_batch_once():
    task = Ported()
    task.optimizers = lambda net: LBFGS(net.parameters(), max_iter=3)
    task.reduce_epoch = lambda stage, means, outputs: {"samples": task.count.weight}
    assert trainer().fit(task, Data(points(), batch_size=8)).metrics["train/samples"] == 50


def test_one_object_for_two_uses_is_refused():
    task = Ported()
    task.test_step = lambda batch: {x: task.f1(batch[0][:, :3], batch[1]) for x in ("a", "b")}
    with pytest.raises(UsageError, match="calls f1 several times"):
        trainer().test(task, Data(test=points()))


def scored(step, reduce_epoch=lambda task: {}):
    task = Ported()
    task.by_name = {"f1": MulticlassF1Score(3)}
    task.classwise = ClasswiseWrapper(MulticlassF1Score(3, average=None))
    task.test_step = lambda batch: step(task, task(batch[0]).softmax(1), batch[1])
    task.reduce_epoch = lambda stage, means, outputs: reduce_epoch(task)
    return trainer().test(task, Data(test=SPLITS["val/a/"], batch_size=8))


DERIVED = {
    "item": lambda task, *batch: {"x": task.f1(*batch).item()},
    "percent": lambda task, *batch: {"x": 100 * task.f1(*batch)},
    "index": lambda task, *batch: {"x": task.per_class(*batch)[1]},
    "wrapper": lambda task, *batch: task.classwise(*batch),
    "compute": lambda task, *batch: task.f1.update(*batch) or {"x": task.f1.compute()},
    "collection": lambda task, *batch: task.metrics.update(*batch) or task.metrics.compute(),
    "differentiable": lambda task, x, y: {"x": task.pearson(x[:, 0], x[:, 1]).item()},
}


@pytest.mark.parametrize("form", DERIVED)
def test_a_mean_over_batches_does_not_pass_for_the_score(form):
    with pytest.raises(UsageError, match="Return the object itself"):
        scored(DERIVED[form])


def test_a_batch_value_may_stand_beside_the_exact_score():
    scores = scored(DERIVED["percent"], reduce_epoch=lambda task: {"f1": task.f1.compute()})
    assert scores["test/f1"] == pytest.approx(exact_scores(SPLITS["val/a/"], "")["f1"])


def scored_from_a_dict():
    return scored(lambda task, *batch: {"f1": task.by_name["f1"](*batch)})


@pytest.mark.parametrize("size", [1, 2])
def test_an_object_in_a_plain_dict_is_exact_too(size):
    for scores in on_ranks(size, scored_from_a_dict):
        assert scores["test/f1"] == pytest.approx(exact_scores(SPLITS["val/a/"], "")["f1"])


@pytest.mark.parametrize("kind", [dict, MetricCollection])
def test_preds_without_a_target_are_refused(kind):
    task = Toy()
    task.metrics = kind({"recall": MulticlassRecall(3)})
    task.validation_step = lambda batch: {"loss": torch.zeros(()), "preds": task.net(batch[0])}
    with pytest.raises(UsageError, match="It lacks `target`"):
        trainer().fit(task, Data(points(), points(9, 1)))
