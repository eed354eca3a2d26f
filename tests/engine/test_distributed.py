"""More processes change the speed and nothing else."""

import logging
import os
import signal
from contextlib import suppress

import pytest
import torch
from harness import on_ranks
from parts import Noisy, SignalAt, Stream, Toy, points, rank, trainer
from sklearn.metrics import accuracy_score, f1_score, log_loss, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

from torchbed.callbacks.freeze import Freeze
from torchbed.engine import Data
from torchbed.engine.devices import find_devices
from torchbed.tasks.classifier import Classifier
from torchbed.utils.errors import Interrupted, UsageError


def numbered(size):
    inputs, labels = points(size).tensors
    return TensorDataset(inputs, labels, torch.arange(size))


def ids(task):
    return [batch[2].tolist() for batch in task.seen]


def train_numbered(make_split=lambda: numbered(43)):
    task = Toy()
    trainer().fit(task, Data(make_split(), batch_size=7), seed=0)
    return ids(task), dict(task.state_dict())


@pytest.mark.parametrize("size", [2, 3, 4])
def test_global_batches_and_weights_match_one_process(size):
    expected, weights = train_numbered()
    results = on_ranks(size, train_numbered)
    for batch in expected:  # the last has one sample, so most ranks sit it out
        assert [i for own, _ in results[: len(batch)] for i in own.pop(0)] == batch
    for own, ranks_weights in results:
        assert not own
        torch.testing.assert_close(ranks_weights, weights, rtol=0, atol=1e-5)


def draws():
    task, masks = Toy(dropout=0.5), []
    task.net[3].register_forward_hook(lambda module, inputs, output: masks.append(output == 0))
    same = Noisy(8)
    same.points = [same.points[0]] * 8
    trainer(max_steps=1).fit(task, Data(same, batch_size=8), seed=0)
    return masks[0], task.seen[0][0]


def test_ranks_draw_different_masks_and_augmentations():
    first, second = on_ranks(2, draws)
    assert not torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])


class Scored(Classifier):
    def validation_step(self, batch):
        return {**super().validation_step(batch), "outputs": batch[2]}

    def reduce_epoch(self, stage, means, outputs):
        order = torch.cat(outputs)
        return {"count": len(order), "in_order": order.tolist() == sorted(set(order.tolist()))}

    def predict_step(self, batch):
        return batch[2], self(batch[0])


def score(count, form):
    metrics = {"auroc": MulticlassAUROC(3), "f1": MulticlassF1Score(3)}
    dataset = numbered(count)
    split = {"set": dataset, "stream": Stream(dataset), "loader": DataLoader(dataset, 8)}[form]
    task, data = Scored(Toy().net, metrics=metrics), Data(test=split, batch_size=8)
    return trainer().test(task, data), [each.output for each in trainer().predict(task, data)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("size", "count", "form"),
    [(1, 101, "set"), (2, 101, "set"), (3, 101, "stream"), (2, 101, "loader"), (4, 3, "set")],
)
def test_every_sample_is_scored_once_as_scikit_learn_does(size, count, form):
    labels = numbered(count).tensors[1]
    for metrics, predictions in on_ranks(size, score, count, form):
        assert torch.cat([order for order, _ in predictions]).tolist() == list(range(count))
        chances = torch.cat([logits for _, logits in predictions]).double().softmax(1)
        assert (metrics["test/count"], metrics["test/in_order"]) == (count, 1)
        assert metrics["test/acc"] == pytest.approx(accuracy_score(labels, chances.argmax(1)))
        assert metrics["test/loss"] == pytest.approx(log_loss(labels, chances, labels=range(3)))
        assert metrics["test/f1"] == pytest.approx(
            f1_score(labels, chances.argmax(1), average="macro")
        )
        if count > 3:
            auroc = roc_auc_score(labels, chances, multi_class="ovr")
            assert metrics["test/auroc"] == pytest.approx(auroc)


def train_with_batch_norm(count):
    task = Toy(batch_norm=True)
    trainer(max_epochs=1).fit(task, Data(numbered(count), batch_size=8))
    return ids(task)


@pytest.mark.parametrize(("size", "count"), [(1, 17), (2, 17), (3, 19)])
def test_batch_norm_never_gets_a_lone_sample(size, count):
    parts = [part for own in on_ranks(size, train_with_batch_norm, count) for part in own]
    assert min(map(len, parts)) > 1
    assert sorted(index for part in parts for index in part) == list(range(count))


def train_until(folder, stop, streamed):
    task, dataset = Toy(), numbered(43)
    data = Data(Stream(dataset) if streamed else dataset, batch_size=7)
    resume = folder if (folder / "checkpoints").exists() else None
    with suppress(Interrupted):
        trainer().fit(
            task, data, callbacks=[SignalAt([stop])], folder=folder, seed=0, ckpt_path=resume
        )
    return [index for batch in ids(task) for index in batch], dict(task.state_dict())


@pytest.mark.parametrize("streamed", [False, True])
def test_a_run_continues_on_another_number_of_processes(tmp_path, streamed):
    seen = []
    for size, stop in [(2, 3), (3, 9), (1, 99)]:
        results = on_ranks(size, train_until, tmp_path / "a", stop, streamed)
        seen += [index for own, _ in results for index in own]
    assert sorted(seen) == sorted([*range(43)] * 2)
    expected = train_until(tmp_path / "b", 99, streamed)[1]
    torch.testing.assert_close(results[0][1], expected, rtol=0, atol=1e-5)


def unequal_stream():
    return Stream(numbered(40), [range(3), range(3, 40), ()][rank()])


def test_streams_of_unequal_length_end_cleanly():
    results = on_ranks(3, train_numbered, unequal_stream)
    assert sorted(i for own, _ in results for batch in own for i in batch) == sorted(
        [*range(40)] * 2
    )
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def warnings_about(sharded):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger().addHandler(handler)
    sampler = DistributedSampler(points()) if sharded else None
    trainer().fit(Toy(), Data(DataLoader(points(), 8, shuffle=not sharded, sampler=sampler)))
    return " ".join(messages)


def test_a_loader_that_is_not_sharded_gets_a_warning():
    assert "Pass its Dataset" in on_ranks(2, warnings_about, False)[0]
    assert not on_ranks(2, warnings_about, True)[0]


def unfreeze_within_a_step():
    class Thawing(Toy):
        def training_step(self, batch):
            next(self.parameters()).requires_grad_(self.progress.step > 0)
            return super().training_step(batch)

    next((task := Thawing()).parameters()).requires_grad_(False)
    with pytest.raises(UsageError) as caught:
        trainer().fit(task, Data(points()))
    return str(caught.value)


def test_unfreezing_within_a_step_is_refused():
    assert all("can't unfreeze weights" in x for x in on_ranks(2, unfreeze_within_a_step))


def train_with_spare_layer(find_unused):
    task = Toy()
    task.net[0].spare = nn.Linear(1, 1)
    try:
        return trainer(find_unused_parameters=find_unused).fit(task, Data(points())).global_step
    except UsageError as error:
        return str(error)


def test_unused_parameters():
    assert on_ranks(2, train_with_spare_layer, True) == [2, 2]
    message = on_ranks(2, train_with_spare_layer, False)[0]
    assert "spare.weight" in message and "trainer.find_unused_parameters=true" in message


def train_unfreezing():
    task, callbacks = Toy(), [Freeze(["net.0"], unfreeze_at_epoch=1)]
    trainer().fit(task, Data(points(), batch_size=8), callbacks=callbacks, seed=0)
    return dict(task.state_dict())


def test_unfrozen_parameters_join_the_sum_of_gradients():
    for weights in on_ranks(2, train_unfreezing):
        torch.testing.assert_close(weights, train_unfreezing(), rtol=0, atol=1e-5)


def stop_step():
    task = Toy()
    with pytest.raises(Interrupted) as caught:
        trainer().fit(task, Data(points(), batch_size=8), callbacks=[SignalAt([3], on_rank=1)])
    return len(task.seen), caught.value.signum


def test_a_signal_to_one_rank_stops_all_at_the_same_step():
    assert on_ranks(2, stop_step) == [(3, signal.SIGTERM)] * 2


def test_asking_for_too_many_devices_says_what_there_is():
    with pytest.raises(UsageError, match=rf"has {torch.cuda.device_count()} CUDA.*ddp_sim"):
        find_devices("gpu", os.cpu_count() + 100)
