"""Cross-validation, balanced sampling and class weights."""

from collections import Counter
from functools import partial

import parts
import pytest
import torch
from harness import assert_identical, on_ranks
from sklearn.utils.class_weight import compute_class_weight
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from torchbed.data.custom import Custom
from torchbed.data.digits import Digits
from torchbed.engine import UsageError
from torchbed.tasks.classifier import Classifier


def skewed(size=60):
    inputs = parts.points(size).tensors[0]
    return TensorDataset(inputs, torch.tensor([0] * (size - 15) + [1] * 10 + [2] * 5))


def validation_of(dataset, **options):
    (data := Custom(dataset, **options)).setup(None)
    return data.val


def test_custom_and_built_in_sets_are_stratified_by_the_split_seed():
    held = [validation_of(skewed(), fold=fold) for fold in range(5)]
    assert sorted(index for each in held for index in each.indices) == [*range(60)]
    assert all(Counter(int(y) for _, y in each) == {0: 9, 1: 2, 2: 1} for each in held)
    assert validation_of(skewed(), fold=0, split_seed=1).indices != held[0].indices
    sets = [Digits(folds=3, fold=fold) for fold in range(3)]
    for each in sets:
        each.setup(None)
    assert sum(len(each.val) for each in sets) == len(sets[0].train) + len(sets[0].val) == 1438
    assert_identical(sets[0].test.images, sets[2].test.images)
    assert (sets[0].val.labels.bincount() - sets[1].val.labels.bincount()).abs().max() <= 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"folds": 3}, "data.fold=0,1,2"),
        ({"fold": 5}, "from 0 to 4"),
        ({"folds": 61, "fold": 0}, "more than there are samples"),
        ({"fold": 0, "val": skewed()}, "data.val=null"),
    ],
)
def test_impossible_folds_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        validation_of(skewed(), **options)


def test_balanced_sampling_draws_each_class_alike():
    task, data = parts.Toy(), Custom(skewed(600), balanced=True, fold=1, batch_size=480)
    parts.trainer(max_epochs=5).fit(task, data, seed=0)
    drawn = torch.cat([labels for _, labels in task.seen if len(labels) == 480]).bincount()
    assert (drawn / drawn.sum()).tolist() == pytest.approx([1 / 3] * 3, abs=0.04)


def fit_weighted(weights, batch_size):
    optimizer = partial(torch.optim.SGD, lr=0.5)
    task = Classifier(parts.small_net(), 0.1, weights, optimizer=optimizer)
    data = Custom(skewed(), val=skewed(), batch_size=batch_size, shuffle=False)
    trainer = parts.trainer(accumulate_grad_batches=60 // batch_size, precision=64)
    return trainer.fit(task, data, seed=0).metrics, task.net.state_dict()


@pytest.mark.parametrize(
    ("weights", "ranks", "batch_size"),
    [("balanced", 2, 20), ([0.01, 0.003, 0.02], 1, 5), ({1: 3, "2": 9}, 1, 60)],
)
def test_class_weights_train_as_a_plain_loop_on_whole_batches(weights, ranks, batch_size):
    inputs, labels = skewed().tensors
    balanced = compute_class_weight("balanced", classes=labels.unique().numpy(), y=labels.numpy())
    listed = {str: balanced, list: weights, dict: [1, 3, 9]}[type(weights)]
    net, weight = parts.small_net().double(), torch.tensor(listed).float().double()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        loss = cross_entropy(net(inputs.double()), labels, weight, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
    metrics, trained = on_ranks(ranks, fit_weighted, weights, batch_size)[0]
    torch.testing.assert_close(trained, net.state_dict(), rtol=1e-9, atol=1e-9)
    logits = net(inputs.double())
    assert metrics["train/loss"] == pytest.approx(loss.item())
    assert metrics["val/loss"] == pytest.approx(cross_entropy(logits, labels).item())
    assert metrics["val/acc"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())


@pytest.mark.parametrize(
    ("weights", "words"), [([1, 2], "3 classes"), ({"3": 1}, "no class 3"), ([1, 0, 1], "above 0")]
)
def test_class_weights_that_miss_the_classes_are_refused(weights, words):
    with pytest.raises(UsageError, match=words):
        fit_weighted(weights, 60)
