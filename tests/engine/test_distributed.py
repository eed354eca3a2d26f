"""More processes change the speed and nothing else."""

import logging
import os
import re
import signal
from contextlib import suppress
from functools import partial

import pytest
import torch
from harness import assert_identical, assert_same_run, checkpoint_of, on_ranks
from parts import (
    CountCollectives,
    Noisy,
    SignalAt,
    Stream,
    Toy,
    fit_with_stops,
    points,
    rank,
    trainer,
)
from sklearn.metrics import accuracy_score, f1_score, log_loss, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

from torchbed.callbacks.freeze import Freeze
from torchbed.engine import Callback, Data
from torchbed.engine.ddp import synchronize_batch_norms
from torchbed.engine.devices import find_devices
from torchbed.engine.rendezvous import connecting
from torchbed.tasks.classifier import Classifier
from torchbed.utils.errors import Interrupted, SystemFault, UsageError


def numbered(size):
    inputs, labels = points(size).tensors
    return TensorDataset(inputs, labels, torch.arange(size))


def ids(task):
    return [batch[2].tolist() for batch in task.seen]


def train_numbered(make_split=lambda: numbered(43), sharded=None):
    task = Toy()
    trainer().fit(task, Data(make_split(), batch_size=7, sharded=sharded), seed=0)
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
    task, data = Scored(Toy().net, metrics=metrics), Data(test=split, batch_size=8, sharded=False)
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
    data = Data(Stream(dataset) if streamed else dataset, batch_size=7, sharded=False)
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
    results = on_ranks(3, train_numbered, unequal_stream, True)
    assert sorted(i for own, _ in results for batch in own for i in batch) == sorted(
        [*range(40)] * 2
    )
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def fit_unsharded_loader(folder, batch_size, stops=(), **options):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger().addHandler(handler)
    logging.getLogger().setLevel("INFO")

    def make():
        return Toy(), Data(DataLoader(Noisy(43), batch_size, shuffle=True), sharded=False), []

    task, _ = fit_with_stops(folder, make, stops, **options)
    logging.getLogger().removeHandler(handler)
    return dict(task.state_dict()), " ".join(messages)


@pytest.mark.parametrize("limit", [1.0, 7])
def test_a_loader_that_is_not_sharded_is_divided_by_batch(tmp_path, caplog, limit):
    def on(size, name, *arguments, **options):
        fit = partial(fit_unsharded_loader, limit_train_batches=limit, **options)
        return on_ranks(size, fit, tmp_path / name, 4, *arguments)

    caplog.set_level("INFO")  # This also puts the level back afterwards.
    ((expected, _),) = on(1, "one", accumulate_grad_batches=3)
    for weights, _ in (results := on(3, "three")):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    assert "global batch is 3 of them, or 12 samples" in results[0][1]
    on(3, "broken", [1, 3, 5])
    assert_same_run(tmp_path / "three", tmp_path / "broken")


def resume_as_released(folder):
    """Then, each rank trained on all of a loader that wasn't sharded, as with a sharded one."""

    def fit(name, sharded, **options):
        make = lambda: (Toy(), Data(DataLoader(points(), 8, True), sharded=sharded), [])  # noqa: E731
        fit_with_stops(folder / name, make, **options)

    fit("unbroken", True)
    fit("stored", True, max_steps=3)
    if rank() == 0:
        saved = checkpoint_of(folder / "stored") | {"revision": 1}
        for own in saved["ranks"]:
            own["cursor"]["layout"]["shards"] = 1
            del own["cursor"]["kept"], own["task_metrics"]
        torch.save(saved, folder / "stored/checkpoints/last.ckpt")
    torch.distributed.barrier()
    fit("stored", None, stops=[9])


def test_a_stored_run_goes_on_reading_its_loader_as_it_did(tmp_path):
    on_ranks(2, resume_as_released, tmp_path)
    assert_identical(*(checkpoint_of(tmp_path / x)["state_dict"] for x in ("stored", "unbroken")))


def train_on_own_dataset():
    with pytest.raises(UsageError, match="divides a Dataset itself"):
        trainer().fit(Toy(), Data(points(seed=rank()), sharded=True))


def test_a_dataset_that_is_called_sharded_is_refused():
    on_ranks(2, train_on_own_dataset)


def refusals_of_loaders():
    plain, found = DataLoader(points(), 8), []
    padded = DataLoader(points(51), 8, sampler=DistributedSampler(points(51)))
    for splits in ([plain], [Stream(points())], [[points()[:]]], [padded, plain], [padded, padded]):
        with pytest.raises(UsageError) as caught:
            trainer().fit(task := Toy(), Data(*splits))
        found.append(re.search(r"data\.\w+ (needs data.sharded|repeats)", str(caught.value))[0])
        assert not task.seen
    return found


def test_on_several_ranks_a_loader_says_whether_it_is_sharded():
    expected = [f"data.{name} needs data.sharded" for name in ("train", "train", "train", "val")]
    assert on_ranks(2, refusals_of_loaders) == [[*expected, "data.val repeats"]] * 2


class Thawing(Toy):
    def __init__(self):
        super().__init__()
        self.net[0].weight.requires_grad_(False)

    def training_step(self, batch):
        self.net[0].weight.requires_grad_(self.progress.step > 0)
        return super().training_step(batch)


class InitialisedByTheBatch(Toy):
    def training_step(self, batch):
        if self.progress.step == 0:
            self.net[0].bias.data -= self.net[0](batch[0]).mean(0)
        return super().training_step(batch)


class Renormed(Toy):
    def __init__(self):
        super().__init__()
        self.net.append(nn.Identity())
        self.net[-1].table = nn.Embedding(3, 3, max_norm=0.1)

    def training_step(self, batch):
        return super().training_step(batch) + self.net[-1].table(batch[1][:1] * 0 + rank()).sum()


class FrozenByTheBatch(InitialisedByTheBatch):
    def __init__(self):
        super().__init__()
        self.net[0].bias.requires_grad_(False)


def drift(folder):
    found = []
    for task in (InitialisedByTheBatch(), FrozenByTheBatch(), Renormed(), Thawing()):
        with pytest.raises(UsageError, match="ranks hold different values") as caught:
            trainer().fit(task, Data(points(), batch_size=10), folder=folder)
        found.append((str(caught.value).split()[6], len(task.seen)))
    return found


def test_ranks_whose_weights_differ_end_the_run_before_a_save(tmp_path):
    for found in on_ranks(2, drift, tmp_path):
        assert found[:2] == [("net.0.bias,", 1)] * 2
        assert found[2:] == [("net.5.table.weight,", 1), ("net.0.weight,", 10)]
    assert not list(tmp_path.rglob("*.ckpt"))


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


class StopAt(Callback):
    def __init__(self, step, ranks):
        self.step, self.ranks = step, ranks

    def on_step_end(self, context):
        if context.progress.step == self.step and rank() in self.ranks:
            context.request_stop()


def stop_steps():
    task = Toy()
    with pytest.raises(Interrupted) as caught:
        trainer().fit(task, Data(points(), batch_size=8), callbacks=[SignalAt([3], on_rank=1)])
    steps = [
        trainer().fit(Toy(), Data(points(), batch_size=8), callbacks=[stop]).global_step
        for stop in (StopAt(3, [0, 1]), StopAt(3, [0]), StopAt(7, [1]))
    ]
    chunked = Toy()
    chunked.training_step = lambda batch, hidden: Toy.training_step(chunked, batch)
    fitting = trainer(truncated_bptt_steps=4)
    steps += [
        fitting.fit(chunked, Data(points(), batch_size=8), callbacks=[StopAt(3, [0])]).global_step
    ]
    return len(task.seen), caught.value.signum, steps


def test_all_ranks_stop_at_one_step_and_late_only_if_some_did_not_ask():
    assert on_ranks(2, stop_steps) == [(4, signal.SIGTERM, [3, 4, 7, 4])] * 2


def stop_streams_anywhere(folder):
    """The streams run out at different steps, and each rank gets a signal at every other one."""

    def make():
        stream = Stream(numbered(40), [range(5), range(5, 16), range(16, 24)][rank()])
        return Toy(batch_norm=True), Data(stream, batch_size=6, sharded=True), []

    options = {"accumulate_grad_batches": 2, "max_epochs": 3}
    fit_with_stops(folder / "unbroken", make, **options)
    for signalled in range(3):
        for step in (1, 2):
            task, data, _ = make()
            run = folder / f"{signalled}-{step}"
            callbacks = [SignalAt([step], on_rank=signalled)]
            with pytest.raises(Interrupted):
                trainer(**options).fit(task, data, callbacks=callbacks, folder=run, seed=0)
            fit_with_stops(run, make, **options)


def test_a_late_stop_on_unequal_streams_continues_bit_for_bit(tmp_path):
    on_ranks(3, stop_streams_anywhere, tmp_path)
    runs = [checkpoint_of(run)["state_dict"] for run in tmp_path.iterdir()]
    assert_identical(runs, runs[:1] * 7)


class Tokens(Toy):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "weight": (batch[1] > 0).sum()}


def count_collectives():
    counts = []
    for split in (points(400), DataLoader(points(400), 4, sampler=DistributedSampler(points(400)))):
        for micro_batches in (1, 4):
            counter = CountCollectives(3, 6)
            fitting = trainer(max_steps=7, accumulate_grad_batches=micro_batches)
            fitting.fit(Tokens(), Data(split, batch_size=8), callbacks=[counter])
            counts.append([name.removeprefix("c10d::") for name, _ in counter.calls])
    return counts


def test_an_update_has_two_small_collectives_beside_the_gradients():
    update = ["allgather_", "_allgather_base_", "allreduce_"]  # status, weights, gradients
    assert on_ranks(2, count_collectives) == [[3 * update] * 4] * 2


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def test_sync_batchnorm_keeps_what_a_network_computes_or_refuses():
    net, inputs = Toy(batch_norm=True).eval(), points().tensors[0]
    net.net[1].register_forward_hook(lambda module, args, output: output + 1)
    before = net(inputs)
    synchronize_batch_norms(net, "the group")
    assert type(net.net[1]) is nn.SyncBatchNorm and net.net[1].process_group == "the group"
    assert_identical(net(inputs), before)
    with pytest.raises(UsageError, match=r"can't convert 0 \(Activated\)"):
        synchronize_batch_norms(nn.Sequential(Activated(2)), None)


def test_nccls_own_cause_stays_in_the_error():
    text = "NCCL error in: NCCLUtils.cpp\nLast error:\nError while creating /dev/shm/nccl-a"
    with pytest.raises(SystemFault, match="/dev/shm/nccl-a"), connecting("nccl"):
        raise torch.distributed.DistBackendError(text)


def test_asking_for_too_many_devices_says_what_there_is():
    with pytest.raises(UsageError, match=rf"has {torch.cuda.device_count()} CUDA.*ddp_sim"):
        find_devices("gpu", os.cpu_count() + 100)
