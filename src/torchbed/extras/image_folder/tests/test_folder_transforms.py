"""Transforms, MixUp and CutMix on images of any size."""

import json
from functools import partial

import numpy as np
import parts
import pytest
import torch
from harness import assert_identical, on_ranks, rows_of
from PIL import Image
from test_transforms import whole
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from torchbed.engine import Callback, UsageError
from torchbed.extras.image_folder.data import ImageFolder
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
V2 = "_target_:torchvision.transforms.v2"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(30):
        (folder := root / "abc"[index % 3]).mkdir(exist_ok=True)
        coarse = Image.fromarray(generator.integers(0, 256, (5, 5, 3), np.uint8))
        coarse.resize((40, 30 + index % 2 * 20)).save(folder / f"{index}.png")
    return str(root)


def folder(root, **options):
    data = ImageFolder(root, **{"image_size": 16, "mean": MEAN, "std": STD, **options})
    return data, data.setup(None)


def plain(paths, steps):
    ending = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    images = []
    for seed, path in enumerate(paths, 7):
        torch.manual_seed(seed)
        images.append(v2.Compose([v2.ToImage(), *steps, *ending])(Image.open(path)))
    return torch.stack(images)


@pytest.mark.parametrize("normalises", [False, True])
def test_each_split_gets_its_own_transforms_as_torchvision_runs_them(photos, normalises):
    training = [v2.RandomResizedCrop(12), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    evaluation = [v2.Resize(24), v2.CenterCrop(20)]
    options = {"transform": training, "eval_transform": v2.Compose(evaluation)}
    if normalises:  # in one of the two, and not as the keys say
        options |= {"transform": [*training, v2.Normalize(MEAN, STD)], "mean": [0], "std": [1]}
    data, spec = folder(photos, **options)
    assert (spec["input_shape"], spec["mean"], spec["std"]) == ([3, 20, 20], MEAN, STD)
    torch.testing.assert_close(whole(data.train)[0], plain(data.train.paths, training))
    for split in (data.val, data.test):
        torch.testing.assert_close(whole(split)[0], plain(split.paths, evaluation))


def test_evaluation_is_the_same_with_any_training_option(photos):
    data, _ = folder(photos, transform=v2.RandomInvert(1), mixup=1, cutmix=1, balanced=True)
    untouched, _ = folder(photos)
    assert whole(data.train)[0].shape[1:] == (3, 16, 16)
    assert_identical(whole(data.val), whole(untouched.val))
    assert_identical(whole(data.test), whole(untouched.test))


def test_an_export_follows_a_list_that_starts_with_to_image(photos):
    steps = [v2.ToImage(), v2.Resize([8, 8])]
    module = ImageFolder.preprocessor(folder(photos, eval_transform=steps)[1], steps)
    images = torch.rand(2, 3, 16, 16)
    expected = v2.Compose([*steps, v2.Normalize(MEAN, STD)])(images)
    torch.testing.assert_close(torch.export.export(module, (images,)).module()(images), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"transform": v2.MixUp()}, "data.mixup"),
        ({"transform": ["flip"]}, "data.transform.0._target_"),
        ({"transform": v2.Grayscale()}, "into both"),
        ({"transform": v2.ToDtype(torch.float32)}, "scale=true"),
        ({"transform": v2.FiveCrop(4)}, "return one"),
        ({"transform": v2.Normalize([0], [1]), "eval_transform": v2.Normalize([1], [1])}, "Match"),
        ({"transform": v2.RandomCrop(35)}, r"fails on .*\.png"),
    ],
)
def test_transforms_that_cannot_be_right_are_refused(photos, options, words):
    with pytest.raises(UsageError, match=words):
        whole(folder(photos, **options)[0].train)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mixed_label_is_each_classs_share_of_the_pixels(tmp_path, kind):
    for label, colour in enumerate(["red", "lime", "blue"]):
        (tmp_path / str(label)).mkdir()
        for index in range(20):
            Image.new("RGB", (8, 8), colour).save(tmp_path / f"{label}/{index}.png")
    data, _ = folder(str(tmp_path), mean=[0], std=[1], independent_repeats=True, **{kind: 1.0})
    images, labels = whole(data.train_split(0))
    torch.testing.assert_close(images.mean((2, 3)), labels)
    assert (labels.max(1).values < 0.95).float().mean() > 0.3
    assert set(images.round(decimals=4).unique().tolist()) == {0, 1} or kind == "mixup"
    assert (images.std((2, 3)) < 1e-6).all() == (kind == "mixup")


class Seen(Classifier):
    def training_step(self, batch):
        self.batches = [*getattr(self, "batches", []), batch]
        return super().training_step(batch)


def fit_augmented(root, workers=0, batch_size=12, ckpt_path=None, callbacks=(), run=None):
    transform = [partial(v2.RandomResizedCrop), v2.TrivialAugmentWide(), v2.RandomErasing()]
    options = {"mixup": 0.4, "cutmix": 1, "balanced": True, "flip": True, "num_workers": workers}
    data = ImageFolder(root, 8, transform=transform, batch_size=batch_size, **options)
    task = Seen(partial(MLP, hidden_sizes=[]), optimizer=partial(torch.optim.SGD, lr=0.01))
    trainer = parts.trainer(precision=64, accumulate_grad_batches=12 // batch_size)
    trainer.fit(task, data, seed=0, callbacks=callbacks, folder=run, ckpt_path=ckpt_path)
    return task.state_dict(), task.batches


class StopAt(Callback):
    def on_step_end(self, context):
        if context.progress.step == 1:
            context.request_save()
        elif context.progress.step == 2:
            raise KeyError


def test_augmentation_is_the_same_for_workers_ranks_accumulation_and_resuming(photos, tmp_path):
    expected, batches = fit_augmented(photos)
    assert not torch.equal(batches[-1][0], batches[-3][0])
    assert_identical(fit_augmented(photos, workers=2)[0], expected)
    with pytest.raises(KeyError):
        fit_augmented(photos, callbacks=[StopAt()], run=tmp_path)
    assert_identical(fit_augmented(photos, ckpt_path=tmp_path, run=tmp_path)[0], expected)
    weights, _ = on_ranks(2, fit_augmented, photos, 0, 6)[0]
    torch.testing.assert_close(weights, expected, rtol=1e-10, atol=1e-12)


def test_the_loss_of_mixed_labels_with_class_weights_is_torchs(photos):
    data = ImageFolder(photos, 8, mixup=1, batch_size=5)
    task = Seen(MLP, class_weights=[1, 2, 7], optimizer=partial(torch.optim.SGD, lr=0))
    metrics = parts.trainer(max_epochs=1).fit(task, data, seed=0).metrics
    images, labels = (torch.cat(each) for each in zip(*task.batches[-5:], strict=True))
    expected = cross_entropy(task(images), labels, torch.tensor([1.0, 2, 7]))
    assert len(labels) == 24 and metrics["train/loss"] == pytest.approx(expected.item())


def test_prediction_and_export_preprocess_as_the_test_does(shell, photos):
    evaluation = f"data.eval_transform=[{{{V2}.Resize,size:20}},{{{V2}.CenterCrop,size:12}}]"
    options = ("data=image_folder", f"data.root={photos}", "data/transform=trivial_augment")
    shell.train(*options, evaluation, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    modes = {"test": ["mode=predict"], "new": ["mode=predict", f"input={photos}"]}
    modes["export"] = ["mode=export", "export_shape=[3,30,40]"]
    for command in [shell.eval("ckpt_path=run", f"hydra.run.dir={n}", *modes[n]) for n in modes]:
        command.succeeds()
    new = {row["path"]: row for row in rows_of(shell.folder / "new/predictions.csv")}
    for row in rows_of(shell.folder / "test/predictions.csv"):
        assert row["label"] == new[row["path"]]["label"]
        assert float(row["confidence"]) == pytest.approx(float(new[row["path"]]["confidence"]))

    files = {"spec.json": ""}
    model = torch.export.load(shell.folder / "export/model.pt2", extra_files=files).module()
    assert json.loads(files["spec.json"])["input_shape"] == [3, 12, 12]
    paths = [path for path in new if Image.open(path).size == (40, 30)]
    pixels = torch.stack([v2.ToImage()(Image.open(path)) / 255 for path in paths])
    expected = [float(new[path]["confidence"]) for path in paths]
    assert model(pixels).softmax(1).amax(1).tolist() == pytest.approx(expected, abs=2e-3)
