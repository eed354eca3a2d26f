"""What data can say, and how the samples in a batch are counted."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from harness import assert_identical, assert_same_run, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from parts import Noisy, Stream, Toy, fit_with_stops, points, rank, small_net, trainer
from test_resume import Bookmarked
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.classification import MulticlassF1Score

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.data.custom import Custom
from torchbed.engine import Data, Task, UsageError
from torchbed.engine.batches import count_samples
from torchbed.tasks.classifier import Classifier


@dataclass
class Record:
    sequences: object
    labels: torch.Tensor


def labels_of(samples):
    return torch.stack([label for _, label in samples])


def sequences_of(samples):
    return [sequence for sequence, _ in samples]


LAYOUTS = {
    "batch first": lambda b: (pad_sequence(sequences_of(b), True), labels_of(b)),
    "time first": lambda b: (pad_sequence(sequences_of(b)), labels_of(b)),
    "lists": lambda b: tuple(zip(*b, strict=True)),
    "list and labels": lambda b: [sequences_of(b), labels_of(b)],
    "texts": lambda b: {"text": ["a"] * len(b), "scale": torch.tensor(2.0), "y": labels_of(b)},
    "packed": lambda b: Record(pack_sequence(sequences_of(b), False), labels_of(b)),
    "two views": lambda b: ([pad_sequence(sequences_of(b), True)] * 2, labels_of(b)),
    "with a mask": lambda b: {
        "mask": torch.ones(3, 3),
        "x": torch.ones(len(b), 3),
        "y": labels_of(b),
    },
    "detection": lambda b: (sequences_of(b), [{"boxes": x, "label": y} for x, y in b]),
}


@given(
    st.sampled_from(list(LAYOUTS)),
    st.lists(st.integers(1, 5), min_size=1, max_size=5),
    st.integers(1, 5),
    st.sampled_from([None, 0, 1, 3]),
)
def test_a_count_is_right_or_unknown(layout, lengths, width, dropped):
    batch = LAYOUTS[layout]([(torch.zeros(n, width), torch.tensor(1)) for n in lengths])
    size = count_samples(batch, None if dropped is None else len(lengths) + dropped)
    assert size == len(lengths) or (size is None and dropped != 0)


class Numbers(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.zeros(5 + index % 3, 9), torch.tensor(float(index**2))


class MeanLabel(Task):
    def training_step(self, batch):
        if isinstance(batch, dict | Record):
            return (batch["y"] if isinstance(batch, dict) else batch.labels).mean()
        return torch.stack([y["label"] if isinstance(y, dict) else y for y in batch[1]]).mean()


class CountingLabels(MeanLabel):
    def batch_size(self, batch):
        is_record = isinstance(batch, Record)
        return len(batch.labels if is_record else batch["y" if isinstance(batch, dict) else 1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dropped", [(), (0, 1, 2, 3, 4, 9)])
def test_means_are_by_the_samples_that_are_there(layout, dropped):
    def collate(samples):
        kept = [each for each in samples if round(each[1].sqrt().item()) not in dropped]
        return LAYOUTS[layout](kept) if kept else None

    squares = [index**2 for index in range(11) if index not in dropped]
    expected = {"test/loss": pytest.approx(sum(squares) / len(squares))}
    is_certain = not dropped or layout in ("batch first", "list and labels", "texts", "packed")
    for split in (Numbers(), Stream(Numbers()), DataLoader(Numbers(), 4, collate_fn=collate)):
        data = Data(test=split, batch_size=4, collate_fn=collate)
        assert trainer().test(CountingLabels(), data) == expected
        with nullcontext() if is_certain else pytest.raises(UsageError, match="batch_size"):
            assert trainer().test(MeanLabel(), data) == expected


def test_a_count_in_doubt_is_refused_unless_the_step_says_it():
    task, time_first = Task(), lambda b: (torch.zeros(7, len(b)), torch.zeros(7, len(b)))
    task.batch_size = 4  # A task may use the name for something else.
    data = Data(test=Numbers(), batch_size=4, collate_fn=time_first)
    task.test_step = lambda batch: {"loss": batch[0].shape[1], "weight": batch[0].shape[1]}
    assert trainer().test(task, data)["test/loss"] == pytest.approx((16 + 16 + 9) / 11)
    task.test_step = lambda batch: torch.tensor(1.0)
    with pytest.raises(UsageError, match=r'batch_size\(batch\).*"weight"'):
        trainer().test(task, data)


class Graph:
    """As with PyTorch Geometric's, its length is the number of its attributes."""

    def __init__(self, nodes):
        self.is_right = torch.tensor(nodes) < 64

    def __len__(self):
        return 4


def test_an_object_counts_by_the_samples_that_went_into_it():
    task, loader = Task(), DataLoader(range(72), 64, collate_fn=Graph)
    task.test_step = lambda graph: {"acc": graph.is_right.float().mean()}
    assert trainer().test(task, Data(test=loader))["test/acc"] == pytest.approx(64 / 72)
    ready = list(loader)  # These count by the first dimension that their tensors share.
    assert trainer().test(task, Data(test=ready))["test/acc"] == pytest.approx(64 / 72)
    ready[0].edges = torch.ones(2, 9)
    with pytest.raises(UsageError, match="batch_size"):
        trainer().test(task, Data(test=ready))


@pytest.mark.parametrize(
    ("batch", "given", "expected"),
    [
        ({"x": torch.ones(8, 16), "mask": torch.ones(16, 16)}, 8, 8),
        ([torch.ones(3, 4, 4)] * 8, 8, 8),
        ([torch.ones(3, 4, 4)] * 5, 8, None),
        ([torch.ones(4)] * 8, 8, None),
        ([{"image": torch.ones(3, 4, 4), "label": 1}] * 5, 8, None),
        (["a text"] * 5, 8, 5),
        ([torch.ones(8, 3)] * 6, 8, 8),  # six crops
        ({"x": torch.ones(30, 5), "edges": torch.ones(2, 60), "y": torch.ones(8)}, 8, 8),
        ({"x": torch.ones(5, 3), "y": torch.ones(5), "class_weights": torch.ones(8)}, 8, None),
        ({"x": torch.ones(20, 5), "edges": torch.ones(2, 60), "y": torch.ones(5)}, 8, None),
        (([torch.ones(8, 3)] * 2,), None, None),  # two views
        ({"nodes": torch.ones(30, 5), "graph": torch.ones(30)}, 8, None),
        ([torch.ones(1, 5), torch.ones(1)], 2, 1),  # One of two samples was dropped.
        (object(), None, None),
    ],
)
def test_counts_of_less_usual_batches(batch, given, expected):
    assert count_samples(batch, given) == expected


def test_lists_of_one_channel_images_train_with_batch_norm(caplog):
    caplog.set_level("INFO")
    task, step = Toy(batch_norm=True), Toy.training_step
    task.training_step = lambda batch: step(task, (torch.cat(batch[0]), torch.stack(batch[1])))
    samples = [(x[None], y) for x, y in points(13)]
    trainer().fit(task, Data(DataLoader(samples, 4, collate_fn=LAYOUTS["lists"])))
    assert [len(labels) for _, labels in task.seen] == [4, 4, 4] * 2
    assert caplog.text.count("one sample is left out") == 1
    trainer().fit(Toy(), Data([points()[:]]))
    assert "data.train is a list" in caplog.text


def numbered(size=43):
    return TensorDataset(*points(size).tensors, torch.arange(size))


def ids(task):
    return [batch[2].tolist() for batch in task.seen]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Stream])
def test_drop_last(tmp_path, wrap):
    parts = lambda: (Toy(), Data(wrap(numbered()), numbered(), batch_size=8, drop_last=True), [])  # noqa: E731
    task, result = fit_with_stops(tmp_path / "a", parts)
    assert [len(batch) for batch in ids(task)] == [8] * 10
    assert result.metrics["val/loss"] == pytest.approx(task.training_step(numbered()[:]).item())
    fit_with_stops(tmp_path / "b", parts, [4, 5, 7])
    assert_same_run(tmp_path / "a", tmp_path / "b")
    with pytest.raises(UsageError, match="drop_last"):
        trainer().fit(Toy(), Data(wrap(numbered(7)), batch_size=8, drop_last=True))


def mixup(samples):
    inputs, labels = default_collate(samples)
    share, labels = torch.rand(()), one_hot(labels, 3).float()
    return inputs.lerp(inputs.flip(0), share), labels.lerp(labels.flip(0), share)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Stream])
def test_only_training_batches_are_mixed(tmp_path, wrap):
    def parts():
        splits = [wrap(Noisy()), wrap(points(20, 1)), wrap(points(20, 1))]
        return Toy(), Custom(*splits, batch_size=8, train_collate_fn=mixup), []

    task, result = fit_with_stops(tmp_path / "a", parts)
    assert len({batch[1][batch[1] < 1].max().item() for batch in task.seen}) > 12
    clean = task.training_step(points(20, 1)[:]).item()
    assert result.metrics["val/loss"] == result.metrics["test/loss"] == pytest.approx(clean)
    fit_with_stops(tmp_path / "b", parts, [2, 9])
    assert_same_run(tmp_path / "a", tmp_path / "b")


def draw_balanced(folder, stops=()):
    index, seen = torch.arange(600), []
    weights = torch.where(index < 30, 18.0, (index < 570).double())  # and the last 30 never

    def parts():
        task = Toy()
        task.seen = seen
        return task, Custom(numbered(600), batch_size=100, sample_weights=weights), []

    task, _ = fit_with_stops(folder, parts, stops)
    return ids(task)


def test_a_weighted_draw_is_balanced_sharded_and_continued(tmp_path):
    batches = draw_balanced(tmp_path / "a")
    drawn = torch.tensor([index for batch in batches for index in batch])
    assert len(drawn) == 2 * 540 and drawn.max() < 570 and batches[0] != batches[6]
    assert (drawn < 30).float().mean() == pytest.approx(0.5, abs=0.06)
    (unweighted := Custom(numbered(600))).setup(None)
    assert not set(drawn.tolist()) & set(unweighted.val.indices)
    shares = on_ranks(3, draw_balanced, tmp_path / "b", [2, 7])
    assert [a + b + c for a, b, c in zip(*shares, strict=True)] == batches


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([1, 2, 3], "one weight for each"),
        ([0] * 50, "not all 0"),
        ([-1, 1] * 25, "negative"),
        ("a", "numbers"),
    ],
)
def test_bad_sample_weights_are_refused(weights, words):
    with pytest.raises(UsageError, match=words):
        trainer().fit(Toy(), Data(points(), sample_weights=weights))


class Counted(IterableDataset):
    """Gives another order at each pass, as a stream that reshuffles itself does."""

    passes = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.passes += 1
        return (numbered(24)[(index + self.passes) % 24] for index in range(24))


def train_on_shards():
    shard, seen = [*[0] * 16, *range(1 + rank(), 9, 2)], {}  # The ranks' first samples are alike.
    for sharded in (True, ["train"], False):
        task, stream = Toy(), Stream(numbered(), shard) if sharded else Counted()
        trainer().fit(task, Custom(stream, batch_size=4, sharded=sharded))
        seen[str(sharded)] = Counter(index for batch in ids(task) for index in batch)
    return seen


def test_a_stream_says_whether_it_is_sharded():
    first, second = on_ranks(2, train_on_shards)
    shards = {0: 2 * 2 * 16, **dict.fromkeys(range(1, 9), 2)}
    assert first["True"] + second["True"] == first["['train']"] + second["['train']"] == shards
    assert first["False"] + second["False"] == dict.fromkeys(range(24), 2)


class OwnShuffle(IterableDataset):
    def __iter__(self):
        order = torch.randperm(20, generator=torch.Generator().manual_seed(rank()))
        return ((torch.ones(4), rank() + index % 2) for index in order.tolist())


def describe_shards():
    return Custom(OwnShuffle(), sharded=True).setup(None)["num_classes"]


def test_the_ranks_pool_their_labels():
    assert on_ranks(2, describe_shards) == [3, 3]


class GoesOn(Stream):
    """A new pass goes on where the last was left, and the position is reset at the end."""

    done = 0

    def __iter__(self):
        for index in self.indices[self.done :]:
            self.done += 1
            yield self.dataset[index]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StartsAgain(GoesOn):
    """A new pass starts at 0, unless a state was loaded. At the end, the position stays there."""

    start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for index in self.indices[self.done :]:
            self.done += 1
            yield self.dataset[index]

    def load_state_dict(self, state):
        self.done = self.start = state["done"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("size", "limit"), [(14, None), (12, None), (22, 2), (12, 3)])
@pytest.mark.parametrize("in_loader", [False, True])
@pytest.mark.parametrize("kind", [GoesOn, StartsAgain])
def test_a_stateful_stream_gives_a_plain_loops_batches(tmp_path, kind, in_loader, size, limit):
    def parts():
        task, stream = Toy(), kind(numbered(size))
        task.seen = seen
        source = StatefulDataLoader(stream, 4) if in_loader else stream
        return task, Custom(source, batch_size=4), []

    loader, epochs = DataLoader(kind(numbered(size)), 4), 1 if (kind, limit) == (GoesOn, 3) else 3
    expected = [batch[2].tolist() for _ in range(epochs) for batch in islice(loader, limit)]
    options = {"limit_train_batches": limit or 1.0, "max_epochs": epochs}
    for name, stops in (("unbroken", ()), ("broken", range(1, len(expected)))):
        seen = []
        assert ids(fit_with_stops(tmp_path / name, parts, stops, **options)[0]) == expected


@pytest.mark.parametrize("loader", [None, DataLoader, StatefulDataLoader])
def test_a_stream_is_iterated_once_per_epoch(tmp_path, loader):
    stream = Counted()
    data = Data(loader(stream, 8) if loader else stream, batch_size=8)
    parts = lambda: (Toy(), data, [ModelCheckpoint("train/loss")])  # noqa: E731
    task, _ = fit_with_stops(tmp_path, parts, max_epochs=3)
    firsts = [batch[0] for batch in ids(task)]
    assert stream.passes == 3 and firsts == [1, 9, 17, 2, 10, 18, 3, 11, 19]


@pytest.mark.parametrize(
    "make", [GoesOn, lambda x: DataLoader(GoesOn(x), 4), lambda x: iter([x[:]])]
)
def test_a_source_that_would_lose_samples_is_not_read_for_its_shapes(make):
    task = Toy()
    trainer(max_epochs=1).fit(task, Custom(make(numbered(9))))
    assert [index for batch in ids(task) for index in batch] == list(range(9))
    task.net[0] = nn.LazyLinear(8)
    with pytest.raises(UsageError, match="Give it its sizes"):
        trainer().fit(task, Data(make(numbered(9))))


class WithStatefulIterator(IterableDataset):
    """Its iterator has the state, and an order that no replay would find again."""

    def __iter__(self):
        return Shuffler()


class Shuffler:
    def __init__(self):
        self.left = torch.randperm(24, generator=Shuffler.generator).tolist()

    generator = torch.Generator()

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return numbered(24)[self.left.pop()]

    def state_dict(self):
        return {"left": list(self.left)}

    def load_state_dict(self, state):
        self.left = list(state["left"])


def test_a_state_in_the_streams_iterator_is_used(tmp_path):
    seen = []

    def parts():
        task = Toy()
        task.seen = seen
        return task, Data(StatefulDataLoader(WithStatefulIterator(), 4)), []

    task, _ = fit_with_stops(tmp_path, parts, [2, 3], max_epochs=1)
    assert sorted(index for batch in ids(task) for index in batch) == list(range(24))


@pytest.mark.parametrize("limit", [1.0, 4])
@pytest.mark.parametrize(
    "make",
    [
        Stream,
        Bookmarked,
        lambda x: StatefulDataLoader(Bookmarked(x), 4),
        lambda x: DataLoader(Stream(x), 4),
    ],
)
def test_what_was_read_early_changes_nothing(tmp_path, make, limit):
    def run(name, kind, stops=()):
        parts = lambda: (Toy(), kind(make(Noisy(24)), batch_size=4), [])  # noqa: E731
        fit_with_stops(tmp_path / name, parts, stops, limit_train_batches=limit)

    run("plain", Data)
    run("looked at", Custom, [1, 3, 6, 7])
    assert_same_run(tmp_path / "plain", tmp_path / "looked at")


@pytest.mark.parametrize(
    "make",
    [
        lambda: StatefulDataLoader(numbered(), 4, True),
        lambda: DataLoader(numbered(), 4, True, generator=torch.Generator()),
        Counted,
    ],
)
def test_overfitting_repeats_the_batches_of_any_source(tmp_path, make):
    def parts():
        torch.manual_seed(0)
        return Toy(), Data(make(), batch_size=4), []

    options = {"overfit_batches": 2, "max_epochs": 3, "val_check_interval": 1}
    task, result = fit_with_stops(tmp_path / "a", parts, **options)
    assert_identical(task.seen[:2] * 3, task.seen)
    both = [torch.cat(parts) for parts in zip(*task.seen[:2], strict=True)]
    assert result.metrics["val/loss"] == pytest.approx(task.training_step(both).item())
    fit_with_stops(tmp_path / "b", parts, [1, 4], **options)
    assert_same_run(tmp_path / "a", tmp_path / "b")


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, input_ids, attention_mask=1):
        return SimpleNamespace(logits=self.net(input_ids * attention_mask))


class Texts(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        inputs, label = points()[index]
        return {"attention_mask": inputs > 0, "input_ids": inputs, "sentiment": label}


def test_the_inputs_of_a_dict_are_named_or_a_warning_says_which_are_dropped(caplog):
    task, (inputs, labels) = Classifier(Masked()), points().tensors
    data = partial(Custom, Texts(), test=Texts(), label_key="sentiment")
    loss = (
        trainer().fit(task, data(input_keys=["input_ids", "attention_mask"])).metrics["test/loss"]
    )
    assert loss == pytest.approx(cross_entropy(task.net(inputs, inputs > 0).logits, labels).item())
    assert "attention_mask" not in caplog.text and task.spec["num_classes"] == 3
    batches = [{"input_ids": inputs, "attention_mask": inputs > 0, "labels": labels}]
    trainer().fit(Classifier(Masked()), Data(batches))
    assert caplog.text.count("not attention_mask") == 1 and "data.input_keys" in caplog.text
    with pytest.raises(UsageError, match="Did you mean input_ids"):
        trainer().fit(Classifier(Masked()), data(input_keys=["input_id"]))


@pytest.mark.parametrize(
    ("ignored", "dtype"), [(255, torch.uint8), (-1, torch.long), (0, torch.int32)]
)
def test_an_ignored_label_is_no_class_and_does_not_count(caplog, ignored, dtype):
    torch.manual_seed(0)
    images, masks = torch.randn(9, 2, 3, 3), torch.randint(3, (9, 3, 3))
    masks[torch.rand(9, 3, 3) < 0.4] = ignored
    pairs = TensorDataset(images, masks.to(dtype))
    task = Classifier(lambda num_classes: nn.Conv2d(2, num_classes, 1))
    metrics = trainer().fit(task, Custom(pairs, pairs, batch_size=4, ignore_index=ignored)).metrics
    logits, known = task(images), masks != ignored
    assert logits.shape[1] == 3 and "ignore_index" not in caplog.text
    assert metrics["val/loss"] == pytest.approx(
        cross_entropy(logits, masks, ignore_index=ignored).item()
    )
    assert metrics["val/acc"] == pytest.approx((logits.argmax(1) == masks)[known].float().mean())
    if ignored == 255:
        assert Custom(pairs).setup(None)["num_classes"] == 256 and "ignore_index=255" in caplog.text
    if ignored == -1:
        with pytest.raises(UsageError, match="ignore_index=-1"):
            Custom(pairs).setup(None)


def test_masks_without_a_label_have_metrics_and_predictions():
    masks = torch.tensor([255, 0, 1, 1]).view(4, 1, 1).expand(4, 2, 2)
    pairs = TensorDataset(torch.ones(4, 2, 2, 2), masks)
    task = Classifier(nn.Conv2d(2, 2, 1), metrics={"micro": MulticlassF1Score(2, average="micro")})
    data = Custom(pairs, pairs, pairs, batch_size=1, ignore_index=255)
    metrics = trainer().fit(task, data).metrics
    assert metrics["test/micro"] == pytest.approx(metrics["test/acc"])
    assert torch.equal(
        trainer().predict(task, data)[0].output["label"], task(pairs[:1][0]).argmax(1)
    )


def test_fractional_labels_are_no_classes():
    with pytest.raises(UsageError, match="no whole numbers"):
        trainer().fit(Classifier(small_net()), Data(TensorDataset(torch.ones(4, 4), torch.rand(4))))
