"""`mode=predict`: from what a step returns to the rows of `predictions.csv`."""

import json
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import parts
import pytest
import torch
from harness import on_ranks, rows_of
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from torchbed.app import predict
from torchbed.data.custom import Custom
from torchbed.engine import Data, Trainer, UsageError
from torchbed.engine.evaluate import Prediction
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier


class Detector(Classifier):
    def predict_step(self, batch):
        labels = batch[1].tolist()
        found = [{"boxes": torch.ones(n % 3, 4), "score": torch.tensor(np.nan)} for n in labels]
        nested = {"label": batch[1], "name": ['"ü"'] * len(labels)}
        return {"found": found, "nested": nested, "label": list(batch[1])}


def test_lists_and_dicts_are_predicted_as_json(shell):
    own = ("model._target_=test_predict.Detector", "trusted_targets=[torchbed,torch,test_predict]")
    shell.train(*own, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    shell.eval("ckpt_path=run", own[1], "mode=predict", "hydra.run.dir=out").succeeds()
    rows = rows_of(shell.folder / "out/predictions.csv")
    assert len(rows) == 359
    for row in rows:
        label = int(row["label"])
        assert json.loads(row["found"]) == {"boxes": [[1] * 4] * (label % 3), "score": None}
        assert json.loads(row["nested"]) == {"label": label, "name": '"ü"'}


class Doubling(Trainer):
    def predict(self, *arguments):
        return [
            Prediction({"twice": 2 * x["confidence"]}, n) for x, n, _ in super().predict(*arguments)
        ]


def test_a_forks_own_predict_is_called(shell, trained):
    own = ("trainer._target_=test_predict.Doubling", "mode=predict", "hydra.run.dir=out")
    shell.eval(f"ckpt_path={trained}", *own).succeeds()
    assert max(float(row["twice"]) for row in rows_of(shell.folder / "out/predictions.csv")) > 1.9


def predicted_table(step, count=6, batch_size=2, paths=True, limit=1.0):
    """Of samples that are their own numbers."""
    task = Classifier(partial(MLP, hidden_sizes=[]), optimizer=partial(torch.optim.SGD, lr=0.1))
    task.predict_step = lambda batch: step(batch[0][:, 0].long())
    split = TensorDataset(torch.arange(count).float()[:, None], torch.arange(count) % 2)
    split.classes, split.paths = ["a", "b"], paths and [f"{n}.png" for n in range(count)]
    data = Custom(split, test=split, batch_size=batch_size)
    batches = parts.trainer(limit_test_batches=limit).predict(task, data)
    return predict._table(batches, split, takes_all=limit == 1)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize(("first", "second"), [*product([torch.clone, list], repeat=2)])
def test_a_tuple_of_tensors_or_lists_is_columns(batch_size, first, second):
    table = predicted_table(lambda n: (first(n), second(-n)), batch_size=batch_size)
    assert list(table) == ["path", "prediction_0", "prediction_1"]
    assert list(zip(*table.values(), strict=True)) == [(f"{n}.png", n, -n) for n in range(6)]


def test_a_tuple_with_a_member_for_each_sample_is_one_column():
    table = predicted_table(lambda n: torch.stack([n, -n], 1).unbind(), batch_size=4)
    assert table["prediction"] == [f"[{n}, {-n}]" for n in range(6)]
    assert predicted_table(lambda n: tuple(map(str, n.tolist())))["prediction"] == list("012345")


def flat_boxes(numbers):
    """As many as there are samples in all, but not in each batch."""
    return {"owner": numbers.repeat_interleave(numbers % 3)}


@pytest.mark.parametrize("limit", [1.0, 2])
def test_no_path_gets_anothers_prediction(limit):
    with pytest.raises(UsageError, match="1 entries for a batch of 2"):
        predicted_table(flat_boxes, limit=limit)
    with pytest.raises(UsageError, match="same columns"):
        predicted_table(lambda n: {"odd" if n[0] % 2 else "even": n}, batch_size=3, limit=limit)


def test_rows_that_are_no_samples_are_written_with_a_warning(caplog):
    assert predicted_table(torch.clone, paths=None)["prediction"] == list(range(6))
    assert "aren't samples" not in caplog.text
    assert predicted_table(flat_boxes, paths=None)["owner"] == [1, 2, 2, 4, 5, 5]
    assert "aren't samples" in caplog.text


def tables_of_loaders():
    numbers, task = TensorDataset(torch.arange(7)), parts.Toy()
    task.predict_step = lambda batch: batch[0]
    shuffled = BatchSampler(RandomSampler(numbers), 3, False)
    loaders = [
        DataLoader(numbers, batch_sampler=[[6, 1], [0, 2, 5], [4], [3]]),
        DataLoader(numbers, 2, shuffle=True, generator=torch.Generator()),
        DataLoader(numbers, None, sampler=shuffled),
        StatefulDataLoader(numbers, 2, shuffle=True),
        DataLoader(numbers, 2, sampler=[5, 2, 3]),
    ]
    tables = []
    for loader in loaders:
        batches = parts.trainer().predict(task, Data(test=loader, sharded=False))
        tables.append(predict._table(batches, loader, takes_all=True))
    return tables


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loaders_predictions_keep_their_samples_indices(ranks):
    expected = [{"index": x, "prediction": x} for x in [*[list(range(7))] * 4, [2, 3, 5]]]
    assert on_ranks(ranks, tables_of_loaders)[0] == expected


def test_rows_are_no_samples_if_collating_has_dropped_some(caplog):
    numbers, task = TensorDataset(torch.arange(6)), parts.Toy()
    task.predict_step = lambda batch: batch[0]
    data = Data(test=numbers, batch_size=3, collate_fn=lambda x: default_collate(x[1:]))
    predict._table(parts.trainer().predict(task, data), numbers, takes_all=True)
    assert "4 entries for 6 samples" in caplog.text


def test_paths_that_outnumber_the_samples_are_refused():
    with pytest.raises(UsageError, match="2 entries for 3 samples"):
        predict._table([Prediction([7, 8], 2)], SimpleNamespace(paths="abc"), takes_all=True)


def test_a_built_in_set_predicts_from_an_image_file(shell, trained):
    from torchbed.data.digits import Digits

    images, labels = Digits().read(train=False)
    picture = Image.fromarray((images[0, 0].numpy() / 16 * 255).astype(np.uint8))
    picture.resize((64, 64), Image.Resampling.NEAREST).convert("RGB").save(shell.folder / "a.png")
    shell.eval(
        f"ckpt_path={trained}", "mode=predict", "input=a.png", "hydra.run.dir=out"
    ).succeeds()
    assert rows_of(shell.folder / "out/predictions.csv")[0]["label"] == str(labels[0].item())
