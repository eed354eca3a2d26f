"""The confusion matrix."""

from functools import partial

import numpy as np
import parts
import pytest
import torch
from harness import on_ranks, result_of, rows_of
from PIL import Image
from sklearn import metrics
from torch.utils.data import TensorDataset

from torchbed.data.custom import Custom
from torchbed.extras.confusion_matrix.callback import ConfusionMatrix
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier

NAMES = ["=cat", "$d_o^g$", "bird, grün"]


def labelled(seed):
    inputs, labels = parts.points(41, seed).tensors
    dataset = TensorDataset(inputs, labels.masked_fill(torch.arange(41) % 9 == 0, -100))
    dataset.classes = NAMES
    return dataset


def fit_with_matrix(folder):
    data = Custom(labelled(0), test={"a": labelled(1), "b": labelled(2)}, batch_size=8)
    task = Classifier(partial(MLP, hidden_sizes=[]), optimizer=partial(torch.optim.SGD, lr=0.1))
    result = parts.trainer().fit(task, data, seed=0, folder=folder, callbacks=[ConfusionMatrix()])
    return result.metrics, {name: task(x.tensors[0]).argmax(1) for name, x in data.test.items()}


def test_the_confusion_matrix_of_two_ranks_is_scikit_learns(tmp_path):
    scores, predictions = on_ranks(2, fit_with_matrix, tmp_path)[0]
    assert not any("confusion" in name for name in scores)
    for seed, name in enumerate("ab", 1):
        labels = labelled(seed).tensors[1]
        pair = labels[labels >= 0], predictions[name][labels >= 0]
        rows = rows_of(tmp_path / f"confusion_matrix_{name}.csv")
        assert [row["true \\ predicted"] for row in rows] == ["'=cat", *NAMES[1:]]
        counts = [[int(cell) for cell in list(row.values())[1:4]] for row in rows]
        assert counts == metrics.confusion_matrix(*pair).tolist()
        for score in ("precision", "recall"):
            expected = getattr(metrics, f"{score}_score")(*pair, average=None)
            assert [float(row[score]) for row in rows] == pytest.approx(expected)
        assert Image.open(tmp_path / f"confusion_matrix_{name}.png").width > 500


def test_an_evaluation_adds_the_matrix_and_shows_no_entry_of_a_matrix_metric(shell, trained):
    metric = "model.metrics.cm._target_=torchmetrics.classification.MulticlassConfusionMatrix"
    options = (metric, "model.metrics.cm.num_classes=10")
    training = shell.train(*options, "trainer.max_epochs=1")
    typed = (f"ckpt_path={trained}", "callbacks=confusion_matrix", "hydra.run.dir=out")
    assert "cm_" not in shell.eval(*typed, *options).succeeds() + training.succeeds()
    scores, rows = result_of(out := shell.folder / "out"), rows_of(out / "confusion_matrix.csv")
    for true, predicted in np.ndindex(10, 10):
        assert int(rows[true][str(predicted)]) == scores["metrics"][f"test/cm_{true}_{predicted}"]
