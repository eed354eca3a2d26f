"""Held-out samples stay held out, in every kind of data."""

import json
import random
from functools import partial

import kinds
import numpy as np
import parts
import pytest
import torch
from harness import ROOT, assert_identical, need_extra, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from released import check_out
from sklearn.model_selection import StratifiedGroupKFold
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

from docs import blocks_of
from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.data import draws, hashes, scanning
from torchbed.data.custom import Custom
from torchbed.data.described import Groups, Samples
from torchbed.data.splits import Splitter
from torchbed.engine import Data, Task, UsageError
from torchbed.tasks.classifier import Classifier


class Witness(Task):
    """Notes the contents that each stage gets."""

    def __init__(self, read):
        super().__init__()
        self.weight, self.read = torch.nn.Parameter(torch.zeros(1)), read
        self.seen = {"train": [], "val": [], "test": []}

    def step(self, stage, batch):
        self.seen[stage] += (contents := self.read(batch))
        return {"loss": self.weight.sum(), "weight": len(contents)}

    def training_step(self, batch):
        return self.step("train", batch)

    def validation_step(self, batch):
        return self.step("val", batch)

    def test_step(self, batch):
        return self.step("test", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(kind, data, folder, epochs, limit=1.0, **start):
    task, limits = Witness(kind.read), {"limit_val_batches": limit, "limit_test_batches": limit}
    trainer = parts.trainer(max_epochs=epochs, num_sanity_val_steps=0, **limits)
    trainer.fit(task, data, folder=folder, seed=0, **start)
    return task.seen


def draw_samples(generator, contents, copies=0):
    """A copy is the whole sample again, mostly in its own group."""
    samples = [(x, generator.randrange(2), generator.randrange(30)) for x in contents]
    for content, label, group in generator.choices(samples, k=copies):
        samples.append((content, label, group if generator.random() < 0.9 else group + 1))
    generator.shuffle(samples)
    return samples


@pytest.mark.parametrize("kind", kinds.KINDS)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    copies=st.sampled_from([0, 3, 40]),
    group=st.booleans(),
    fold=st.sampled_from([None, 0, 2]),
    limit=st.sampled_from([1.0, 1, 0.5]),
    as_weights=st.booleans(),
)
def test_no_scored_sample_nor_a_copy_of_one_was_trained_on(
    tmp_path_factory, kind, seed, copies, group, fold, limit, as_weights
):
    folder, generator = tmp_path_factory.mktemp("run"), random.Random(seed)
    kind, group = kind(folder), group and kind.has_groups
    options = {"group": group, "fold": fold, "val_fraction": 0.2, "split_seed": seed}
    options |= {"batch_size": 4} | ({"test_fraction": 0.2} if kind.has_test else {})
    samples, trained, trained_groups = draw_samples(generator, range(80), copies), set(), set()
    start = {}
    for number in range(3):
        run = folder / str(number)
        seen = fit(kind, kind.build(samples, **options), run, number + 1, limit, **start)
        trained |= set(seen["train"])
        assert seen["val"] and (seen["test"] or not kind.has_test)
        assert not trained & {*seen["val"], *seen["test"]} and not {*seen["val"]} & {*seen["test"]}
        if group:
            trained_groups |= {x for content, _, x in samples if content in seen["train"]}
            assert not trained_groups & {x for content, _, x in samples if content in seen["val"]}
        # Some samples go, and new ones come in between, with further copies of old ones.
        samples = generator.sample(samples, len(samples) - 3)
        samples += draw_samples(generator, range(100 + 20 * number, 110 + 20 * number))
        samples += generator.choices(samples, k=copies // 8)
        start = {"weights_path" if as_weights else "ckpt_path": run}


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_added_samples_join_the_training_and_a_resumed_run_keeps_that(tmp_path, kind, caplog):
    kind, generator, run = kind(tmp_path), random.Random(0), tmp_path / "run"
    samples, options = draw_samples(generator, range(60)), {"val_fraction": 0.2}
    first = fit(kind, kind.build(samples, **options), run, 1)
    samples += draw_samples(generator, range(100, 103))
    for epochs in (2, 3):
        later = fit(kind, kind.build(samples, **options), run, epochs, ckpt_path=run)
        assert (later["val"], later["test"]) == (first["val"], first["test"])
        assert sorted(later["train"]) == sorted([*first["train"], 100, 101, 102])
    assert caplog.text.count("3 new samples join the training") == 1
    assert "start anew" not in caplog.text


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_few_values_that_come_often_need_the_key(tmp_path, kind):
    samples = [(n % 4, n % 2, 0) for n in range(100)]
    with pytest.raises(UsageError, match=r"only 4 different.*data.independent_repeats=true"):
        kind(tmp_path).build(samples).setup(None)
    data = kind(tmp_path).build(samples, independent_repeats=True, val_fraction=0.2)
    data.setup(None)
    assert len(data.val) in range(17, 21)


def test_other_settings_for_the_split_are_refused_or_with_weights_path_counted(tmp_path, caplog):
    kind, samples = kinds.Own(tmp_path), draw_samples(random.Random(0), range(50))
    fit(kind, kind.build(samples, fold=0), run := tmp_path / "run", 1)
    with pytest.raises(UsageError, match="trained on 10 of the samples"):
        parts.trainer().validate(Witness(kind.read), kind.build(samples, fold=1), run)
    fit(kind, kind.build(samples, fold=1), None, 1, weights_path=run)
    assert "trained on 10 of the samples" in caplog.text
    fit(kind, kind.build(samples, fold=1), later := tmp_path / "later", 1, weights_path=run)
    caplog.clear()
    parts.trainer().validate(Witness(kind.read), kind.build(samples, fold=1), later)
    assert "trained on 10 of the samples" in caplog.text


def test_a_set_that_is_not_read_must_keep_its_length(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "FIRST_SAMPLES", 1)
    kind, samples = kinds.Own(tmp_path), draw_samples(random.Random(0), range(100))
    fit(kind, kind.build(samples[1:], independent_repeats=True), run := tmp_path / "run", 1)
    with pytest.raises(UsageError, match="had 99 samples and has 100"):
        fit(kind, kind.build(samples, independent_repeats=True), run, 2, ckpt_path=run)


def folds_of(labels, groups=None, folds=5, seed=0):
    """Each sample's fold."""
    samples, found = Samples(len(labels), targets=labels, groups=groups), np.full(len(labels), -1)
    for fold in range(folds):
        split = Splitter(folds=folds, fold=fold, seed=seed).split(Data(), samples)
        assert (found[split["val"]] == -1).all()
        assert sorted([*split["train"], *split["val"]]) == [*range(len(labels))]
        found[split["val"]] = fold
    return found


@settings(max_examples=40)
@given(st.lists(st.integers(0, 4), min_size=7, max_size=80), st.integers(2, 7), st.integers(0, 9))
def test_each_sample_is_validated_once_and_each_class_is_spread_evenly(labels, folds, seed):
    counts = np.zeros((folds, 5))
    np.add.at(counts, (found := folds_of(np.array(labels), None, folds, seed), labels), 1)
    assert found.min() == 0 and np.ptp(counts, axis=0).max() <= 1 and np.ptp(counts.sum(1)) <= 1


@pytest.mark.filterwarnings("ignore:The least populated")
@pytest.mark.parametrize(("count", "classes"), [(8, 2), (30, 2), (40, 5), (200, 3), (200, 20)])
def test_groups_of_several_classes_keep_the_shares_as_well_as_in_scikit_learn(count, classes):
    def unevenness(folds, labels):  # This is what scikit-learn minimises.
        counts = np.zeros((5, classes))
        np.add.at(counts, (folds, labels), 1)
        return (counts / counts.sum(0).clip(1)).std(0).mean()

    errors = []
    for seed in range(8):
        generator = np.random.default_rng(seed)
        sizes = np.ceil(generator.lognormal(2, 1, count)).astype(int)
        mixes = generator.dirichlet(np.full(classes, 0.3), count)
        labels = np.concatenate([generator.choice(classes, n, p=p) for n, p in zip(sizes, mixes)])  # noqa: B905
        groups, theirs = np.repeat(np.arange(count), sizes), np.zeros(len(labels), int)
        for fold, (_, held) in enumerate(StratifiedGroupKFold(5).split(labels, labels, groups)):
            theirs[held] = fold
        ours = folds_of(labels, Groups.of(map(str, groups)), seed=seed)
        assert len(set(zip(groups, ours, strict=True))) == count
        errors.append([unevenness(ours, labels), unevenness(theirs, labels)])
    ours, theirs = np.mean(errors, axis=0)
    assert ours <= theirs


@given(st.lists(st.integers(0, 30), min_size=30, max_size=90, unique=False), st.booleans())
def test_the_latest_samples_are_held_out_and_one_time_stays_in_one_split(times, has_groups):
    times = np.array([*times, *range(10, 20)])
    groups = Groups.of(str(n // 2) for n in range(len(times))) if has_groups else None
    splitter = Splitter(draw="stratified", test_fraction=0.1, val_fraction=0.1)
    try:
        split = splitter.split(Data(), Samples(len(times), times=times, groups=groups))
    except UsageError:
        assert has_groups  # All of a split's groups may have begun earlier.
        return
    train, val, test = (split[stage] for stage in ("train", "val", "test"))
    assert times[train].max() < times[val].min() and times[val].max() < times[test].min()
    if has_groups:
        assert not set(train // 2) & {*val // 2, *test // 2} and not {*val // 2} & {*test // 2}
    else:
        assert len(train) + len(val) + len(test) == len(times) and len(test) >= len(times) // 10


def test_a_dataset_names_its_times_by_an_attribute():
    dataset = parts.points(50)
    dataset.days = np.datetime64("2024-01-01") + np.arange(50)[::-1]
    (data := Custom(dataset, time="days")).setup(None)
    assert data.val.indices == [*range(5)]
    with pytest.raises(UsageError, match=r"give data\.train an attribute dates"):
        Custom(dataset, time="dates").setup(None)
    with pytest.raises(UsageError, match="future"):
        Custom(dataset, time="days", fold=0).setup(None)


@pytest.mark.parametrize("kind", kinds.KINDS)
@pytest.mark.parametrize(
    ("metric", "is_refused"),
    [
        (partial(MulticlassAUROC), True),
        (MulticlassF1Score(2), True),
        (partial(MulticlassAccuracy, average="micro"), False),
    ],
)
def test_a_split_must_have_each_class_that_its_metric_needs(tmp_path, kind, metric, is_refused):
    data = kind(tmp_path).build([(n, int(n == 0), 0) for n in range(50)])
    data.task_needs = Classifier(parts.small_net(), metrics={"score": metric}).data_needs()
    if is_refused:
        with pytest.raises(UsageError, match=r"no sample of the class c?1, which model.metrics.sc"):
            data.setup(None)
    else:
        assert data.setup(None)["num_classes"] == 2


@pytest.mark.parametrize("as_tensors", [True, False])
def test_samples_that_given_splits_share_are_counted(caplog, as_tensors):
    def dataset(contents):
        samples = [(content, 0, 0) for content in contents]
        tensors = torch.tensor(contents).float()[:, None], torch.zeros(len(contents)).long()
        return TensorDataset(*tensors) if as_tensors else kinds.Patients(samples)

    Custom(dataset(range(20)), dataset(range(20, 30)), dataset(range(17, 27))).setup(None)
    assert "3 of 10 samples of the test split are in the training" in caplog.text
    assert "of the val split" not in caplog.text


def test_hashes_follow_values_and_not_memory(tmp_path):
    rows = torch.tensor([[1.0, 2], [-1, -2], [2, 1], [1, 2]], dtype=torch.float64)
    for found in (hashes.of_rows(rows), hashes.of_bytes(map(hashes.as_bytes, rows))):
        assert len(set(found[:3])) == 3 and found[0] == found[3]
    assert hashes.as_bytes([rows[0], rows[0]]) == hashes.as_bytes([rows[0], rows.T[:, 3]])
    for name, place in (("a", 9000), ("b", 9001), ("c", 9000)):  # No probe reaches that far.
        (tmp_path / name).write_bytes(bytes(place) + b"x" + bytes(99_000 - place))
    a, b, c = hashes.of_files([str(tmp_path / name) for name in "abc"])
    assert a == c != b


def test_workers_find_the_same_copies():
    samples = draw_samples(random.Random(0), range(100), copies=50)
    sets = [Custom(kinds.Patients(samples), num_workers=count) for count in (0, 2)]
    for each in sets:
        each.setup(None)
    assert sets[0].val.indices == sets[1].val.indices
    assert_identical(sets[0].split_record["keys"], sets[1].split_record["keys"])


class Counted(parts.Stream):
    def __len__(self):
        return len(self.dataset)


def scored_with_a_limit(form, limit, seed, batch_size=20):
    dataset = TensorDataset(torch.arange(800), torch.arange(800) // 200)
    split = {
        "dataset": dataset,
        "loader": DataLoader(dataset, batch_size),
        "stream": Counted(dataset),
        "list": list(DataLoader(dataset, batch_size)),
    }[form]
    task, data = Witness(lambda batch: batch[0].tolist()), Data(dataset, split, split, batch_size)
    data.sharded = False
    limits = {"limit_val_batches": limit, "limit_test_batches": limit, "limit_train_batches": 1}
    parts.trainer(num_sanity_val_steps=0, **limits).fit(task, data, seed=seed)
    return task.seen


@pytest.mark.parametrize("form", ["dataset", "loader", "stream", "list"])
@pytest.mark.parametrize("limit", [0.1, 4])
def test_a_limit_scores_one_fixed_sample_of_the_whole_set(form, limit):
    seen, other = (scored_with_a_limit(form, limit, seed) for seed in (0, 1))
    assert np.bincount(np.array(seen["test"]) // 200).tolist() == [20] * 4
    assert seen["val"] == seen["test"] * 2 == other["val"] and len(set(seen["test"])) == 80
    assert np.bincount(np.array(seen["test"]) % 2).min() >= 25  # Classes may take turns, too.


@pytest.mark.parametrize("form", ["dataset", "loader", "stream"])
def test_ranks_share_that_sample(form):
    ranks = on_ranks(2, scored_with_a_limit, form, 3, 0)
    assert sorted(ranks[0]["test"] + ranks[1]["test"]) == scored_with_a_limit(form, 3, 0)["test"]


def test_other_validation_data_starts_the_best_the_patience_and_a_plateau_anew(tmp_path):
    def fit(dataset, epochs, **start):
        plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=99)
        optimizer = partial(torch.optim.SGD, lr=0.3)
        task = Classifier(parts.small_net(), optimizer=optimizer, scheduler=plateau)
        callbacks = [ModelCheckpoint("val/loss"), EarlyStopping("val/loss", patience=3)]
        data, trainer = Custom(dataset, val_fraction=0.3), parts.trainer(max_epochs=epochs)
        return trainer.fit(task, data, callbacks=callbacks, folder=tmp_path, seed=0, **start)

    first = fit(parts.points(300), 20)
    inputs, labels = parts.points(300, seed=1).tensors  # They pass for edits of the first.
    later = fit(TensorDataset(inputs, (labels + 1) % 3), first.epoch + 6, ckpt_path=tmp_path)
    assert later.metrics["val/loss"] > first.metrics["val/loss"]
    assert later.best_step == later.global_step == first.global_step + 5 * 4
    saved = torch.load(tmp_path / "checkpoints/last.ckpt")["state"]["optimizer/0"]["scheduler"]
    assert saved["best"] == pytest.approx(later.metrics["val/loss"])


SPLITS_OF_ALL_KINDS = """
import json, pathlib, sys
import torch
from torchbed.data.custom import Custom
from torchbed.data.digits import Digits
if sys.argv[1] == "release":
    from torchbed.data.image_folder import ImageFolder
    from torchbed.data.table import Table
    from torchbed.data.text_table import TextTable
else:
    from torchbed.extras.huggingface.text_table import TextTable
    from torchbed.extras.image_folder.data import ImageFolder
    from torchbed.extras.tables.data import Table

def members(split):
    if hasattr(split, "images"):
        return split.images.flatten(1).sum(1).tolist()
    if hasattr(split, "places") or hasattr(split, "paths"):
        return [*map(str, split.places if hasattr(split, "places") else split.paths)]
    return [str(split[n]) for n in range(len(split))]

found = []
for options in ({}, {"split_seed": 3, "val_fraction": 0.23}, {"folds": 3, "fold": 1}):
    own = torch.utils.data.TensorDataset(torch.arange(97.0), torch.arange(97) % 3)
    sets = [Digits(**options), Custom(own, **options), ImageFolder("images", 1, **options)]
    sets += [Table("a.csv", "y", numeric=["x"], ignore=["g"], **options)]
    sets += [Table("a.csv", "x", regression=True, numeric=["id"], group="g", **options)]
    if "fold" not in options:
        columns = {"text_column": "x", "label_column": "y"}
        sets += [TextTable("a.csv", test_fraction=0.17, **columns, **options)]
    for data in sets:
        data.setup(None)
        found += [members(x) for x in (data.train, data.val, data.test) if x is not None]
pathlib.Path(sys.argv[1] + ".json").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_a_set_without_copies_is_split_as_the_release_split_it(shell):
    need_extra("huggingface")
    check_out("d4d9e36", shell.folder / "release")
    for kind in (kinds.Table, kinds.Images):
        kind(shell.folder).build(draw_samples(random.Random(0), range(131)))
    shell.python("-c", SPLITS_OF_ALL_KINDS, "release", PYTHONPATH="release/src").succeeds()
    shell.python("-c", SPLITS_OF_ALL_KINDS, "now").succeeds()
    then, now = (json.loads((shell.folder / f"{x}.json").read_text()) for x in ("release", "now"))
    assert len(then) == 48 and now == then


def test_the_docs_data_class_keeps_copies_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs, labels = parts.points(100).tensors
    np.savez("recordings.npz", inputs=inputs.repeat(2, 1), labels=labels.repeat(2))
    exec(blocks_of(ROOT / "docs/splits.md", "python")[0], names := {})
    data = names["Recordings"]()
    assert data.setup(None) == {"input_shape": [4], "num_classes": 3}
    found = [{n % 100 for n in split.indices} for split in (data.train, data.val, data.test)]
    assert [len(each) for each in found] == [72, 8, 20] and len(set().union(*found)) == 100


def test_a_set_with_a_generator_of_its_own_keeps_its_split_by_places(tmp_path, caplog):
    class Flipping(kinds.Patients):
        def __getitem__(self, index):
            return torch.tensor([index, random.SystemRandom().random() < 0.5]).float(), 0

    kind, dataset, run = kinds.Own(tmp_path), Flipping([(0, 0, 0)] * 100), tmp_path / "run"
    first = fit(kind, Custom(dataset), run, 1)
    assert fit(kind, Custom(dataset), run, 2, ckpt_path=run)["val"] == first["val"]
    assert "copies can't be found" in caplog.text and "has changed" not in caplog.text


def test_images_keep_their_splits_when_they_are_renumbered_or_all_saved_anew(tmp_path):
    kind, run = kinds.Images(tmp_path), tmp_path / "run"
    samples = [(n, n % 2, 0) for n in range(100)]
    first = fit(kind, kind.build(samples), run, 1)
    renumbered = fit(kind, kind.build(samples[::-1]), tmp_path / "a", 2, ckpt_path=run)
    assert sorted(renumbered["test"]) == sorted(first["test"])
    edited = [(n + 100, label, 0) for n, label, _ in samples] + [(250, 0, 0), (251, 1, 0)]
    assert fit(kind, kind.build(edited), None, 2, ckpt_path=run)["test"] == [
        n + 100 for n in first["test"]
    ]


@pytest.mark.parametrize("kind", [kinds.Table, kinds.Texts, kinds.Own])
@pytest.mark.parametrize("edited", [70, 100])
def test_data_whose_samples_were_mostly_edited_is_refused_unless_they_keep_their_places(
    tmp_path, kind, edited
):
    kind, run, options = kind(tmp_path), tmp_path / "run", {"val_fraction": 0.3}
    samples = draw_samples(random.Random(0), range(100))
    first = fit(kind, kind.build(samples, **options), run, 1)
    samples = [(n + 100 * (n < edited), label, group) for n, label, group in samples]
    later = fit(kind, kind.build(samples, **options), None, 2, ckpt_path=run)
    assert [n % 100 for n in later["val"]] == first["val"] * 2  # It repeats the last validation.
    is_told_from_other_data = edited < 100 or not isinstance(kind, kinds.Own)
    for start in ["ckpt_path", "weights_path"][: 1 + is_told_from_other_data]:
        with pytest.raises(UsageError, match="may be edited ones"):
            fit(kind, kind.build(samples[2:], **options), None, 2, **{start: run})


def test_independent_repeats_keep_their_splits_in_another_order(tmp_path):
    kind, run = kinds.Own(tmp_path), tmp_path / "run"
    samples = draw_samples(random.Random(0), range(100))
    first = fit(kind, kind.build(samples, independent_repeats=True), run, 1)
    later = fit(kind, kind.build(samples[::-1], independent_repeats=True), run, 2, ckpt_path=run)
    assert later["val"] == first["val"][::-1]


def test_trained_rows_that_were_moved_into_a_test_file_are_refused(tmp_path, caplog):
    kind, run = kinds.Table(tmp_path), tmp_path / "run"
    samples = draw_samples(random.Random(0), range(100))
    moved = len(
        {n for n, _, _ in samples[:20]} & {*fit(kind, kind.build(samples), run, 1)["train"]}
    )
    kind.build(samples[:20])
    test_path = str((tmp_path / "a.csv").rename(tmp_path / "b.csv"))
    with pytest.raises(UsageError, match=f"trained on {moved} samples of the test split"):
        parts.trainer().test(Witness(kind.read), kind.build(samples[20:], test_path=test_path), run)
    fit(kind, kind.build(samples[20:], test_path=test_path), None, 1, weights_path=run)
    assert f"trained on {moved} samples of the test split" in caplog.text


@given(
    st.integers(2, 300),
    st.one_of(st.floats(0.01, 0.99).map(lambda x: [1 - x, x]), st.just([1] * 5)),
)
def test_single_samples_are_dealt_as_groups_of_one_are(size, shares):
    labels, counts, expected = np.arange(size) % 3, [0] * len(shares), np.empty(size, int)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0)).tolist()
    for index in sorted(order, key=labels.__getitem__):
        part = min(range(len(shares)), key=lambda n: (counts[n] + 0.5) / shares[n])
        expected[index], counts[part] = part, counts[part] + 1
    assert draws.deal(np.arange(size), labels, shares, 0).tolist() == expected.tolist()
