"""Folders of images as people really have them."""

import os
import random
import shutil
import struct
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_identical, result_of, rows_of
from PIL import Image

from torchbed.data.image_files import decode
from torchbed.extras.image_folder.data import ImageFolder
from torchbed.utils.errors import UsageError

COLOURS = {"=red, ripe": (220, 30, 30), "grün": (30, 200, 30), "青": (30, 30, 220)}


def fill(root, count=10, classes=COLOURS):
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(count):
            colour = tuple(value + index for value in COLOURS.get(name, (0, 0, len(name))))
            Image.new("RGB", (20 + index, 30), colour).save(root / name / f"{index}.png")
    return root


def load(root, **options):
    data = ImageFolder(str(root), image_size=8, **options)
    spec = data.setup(None)
    splits = {name: split for name in ("train", "val", "test") if (split := getattr(data, name))}
    everything = lambda split: split.load_batch(*[torch.arange(len(split))] * 2)  # noqa: E731
    return spec["classes"], {name: everything(split) for name, split in splits.items()}


def test_one_folder_per_class_is_split_by_class_and_seed(tmp_path):
    classes, splits = load(fill(tmp_path), val_fraction=0.25)
    assert classes == sorted(COLOURS)
    for name, count in (("train", 7), ("val", 2), ("test", 1)):
        assert Counter(splits[name][1].tolist()) == dict.fromkeys(range(3), count)
    assert len(torch.cat([images for images, _ in splits.values()]).unique(dim=0)) == 30
    assert not torch.equal(
        load(tmp_path, val_fraction=0.25, split_seed=1)[1]["val"][0], splits["val"][0]
    )


def test_a_messy_folder_equals_a_clean_one(tmp_path, monkeypatch):
    expected = load(fill(tmp_path / "clean"))
    root = fill(tmp_path / "messy")
    red, green, blue = (root / name for name in COLOURS)
    for litter in (
        ".DS_Store",
        "青/._1.png",
        "青/Thumbs.db",
        "青/notes.txt",
        "__MACOSX/a.png",
        "desktop.ini",
    ):
        (root / litter).parent.mkdir(exist_ok=True)
        (root / litter).write_text("no image")
    shutil.copytree(red, root / ".ipynb_checkpoints")
    shutil.copytree(red, blue / ".ipynb_checkpoints")
    (root / "empty").mkdir()
    (red / "1.png").rename(red / "1 a,b.PNG")
    (red / "2").mkdir()
    (red / "2.png").rename(red / "2/深い.png")
    Image.open(red / "3.png").save(red / "3.TIFF")
    (red / "3.png").unlink()
    (red / "4.png").rename(tmp_path / "linked.png")
    (red / "4.png").symlink_to(tmp_path / "linked.png")
    (red / "loop").symlink_to(root)
    blue.rename(tmp_path / "elsewhere")
    blue.symlink_to(tmp_path / "elsewhere")
    green.rename(root / unicodedata.normalize("NFD", green.name))
    listing = os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda path: sorted(listing(path), key=lambda _: random.random())
    )
    classes, splits = load(root)
    assert classes == expected[0]
    assert_identical(splits, expected[1])


@pytest.mark.parametrize(("val", "test"), [("valid", "Test"), ("VALIDATION", None), (None, "test")])
def test_splits_in_their_spellings_with_classes_missing(tmp_path, val, test):
    fill(tmp_path / "Train")
    for name in filter(None, (val, test)):
        fill(tmp_path / name, 2, ["青"])
        (tmp_path / name / "grün").mkdir()
    _, splits = load(tmp_path)
    assert splits["val"][1].tolist() == ([2, 2] if val else [0, 1, 2])
    assert splits["test"][1].tolist() == [2, 2] if test else "test" not in splits


def test_a_class_may_be_called_train(tmp_path):
    for names in (["car", "train"], ["bullet_train", "test_tube"]):
        assert load(fill(tmp_path / names[0], 3, names))[0] == names


def test_splits_never_become_classes(tmp_path):
    fill(tmp_path / "seg_train"), fill(tmp_path / "seg_test")
    with pytest.raises(UsageError, match="seg_train and seg_test look like splits"):
        load(tmp_path)
    for name in ("train", "test"):
        (tmp_path / f"seg_{name}").rename(tmp_path / name)
    (tmp_path / "annotations").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "train/preview.png")
    assert load(tmp_path)[0] == sorted(COLOURS)


def test_a_class_that_training_never_saw(tmp_path):
    fill(tmp_path / "train")
    fill(tmp_path / "val", 1, ["grun"])
    with pytest.raises(UsageError, match=r"never saw the class grun.*Did you mean grün"):
        load(tmp_path)


RAMP = np.linspace(10, 240, 64).reshape(8, 8).round()


@pytest.mark.parametrize(
    ("ending", "make"),
    [
        *(("tiff", lambda grey, mode=mode: grey.convert(mode)) for mode in ("CMYK", "I", "F")),
        *(("png", lambda grey, mode=mode: grey.convert(mode)) for mode in ("L", "LA", "P", "RGBA")),
        *(
            (ending, lambda _: Image.fromarray((RAMP * 257).astype(np.uint16)))
            for ending in ("png", "tiff", "pgm")
        ),
        ("tiff", lambda _: Image.fromarray((RAMP / 255).astype(np.float32))),
        ("tiff", lambda grey: grey.convert("RGB").convert("LAB")),
        ("gif", lambda grey: grey),
        ("bmp", lambda grey: grey),
    ],
)
def test_every_pixel_format_keeps_its_tones(tmp_path, ending, make):
    make(Image.fromarray(RAMP.astype(np.uint8))).save(tmp_path / f"a.{ending}")
    for channels in (1, 3):
        pixels = decode(str(tmp_path / f"a.{ending}"), (channels, 8, 8))
        assert np.abs(pixels - RAMP[..., None]).max() <= 2


def test_rotation_and_transparency(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RAMP).astype(np.uint8)).save(
        tmp_path / "a.jpg", exif=exif, quality=100
    )
    assert np.abs(decode(str(tmp_path / "a.jpg"), (1, 8, 8))[..., 0] - RAMP).max() <= 2
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert decode(str(tmp_path / "a.png"), (3, 8, 8)).min() == 255


def giant_png():
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">2I5B", 11_000, 11_000, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda _: b"", "no image"),
        (lambda png: png[:50], "truncated"),
        (lambda _: giant_png(), "100,000,000"),
    ],
)
def test_a_damaged_image_is_named_or_skipped(tmp_path, caplog, content, words):
    expected = load(fill(tmp_path))[1]
    (tmp_path / "青/0 bad.png").write_bytes(content((tmp_path / "青/0.png").read_bytes()))
    with pytest.raises(UsageError, match=rf"青/0 bad\.png.*{words}.*skip_unreadable"):
        load(tmp_path)
    assert_identical(load(tmp_path, skip_unreadable=True)[1], expected)
    assert "0 bad.png" in caplog.text


def test_from_a_folder_to_predictions_without_the_training_data(shell):
    root = fill(shell.folder / "my photos, 2")
    options = ("data=image_folder", f"data.root={root}", "data.image_size=16", "data.num_workers=2")
    shell.train(
        *options,
        "model=cnn",
        "optimized_metric=val/loss",
        "data.batch_size=4",
        "seed=0",
        "trainer.max_epochs=5",
        "hydra.run.dir=run",
    ).succeeds()
    new = root.rename(shell.folder / "new")
    (new / "broken\x1b.jpg").write_text("")
    output = shell.eval("ckpt_path=run", "mode=predict", "input=new", "hydra.run.dir=out").exits(1)
    assert "broken\\x1b.jpg" in output and result_of(shell.folder / "out")["status"] == "failed"
    rows = rows_of(shell.folder / "out/predictions.csv")
    assert len(rows) == 30 and list(rows[0]) == ["path", "label", "confidence"]
    assert all(row["label"].lstrip("'") == Path(row["path"]).parent.name for row in rows)
    assert rows[0]["label"] == "'=red, ripe"
    shell.eval("ckpt_path=run", "mode=predict", "input=new", "data.skip_unreadable=true").succeeds()
    shell.eval("ckpt_path=run", "mode=export").succeeds()
    shell.eval("ckpt_path=run", "data.root=new").succeeds()


def test_a_missing_root_is_refused(shell):
    shell.train("data=image_folder").is_refused("data.root")
    shell.train("data=image_folder", "data.root=nowhere").is_refused("does not exist")


def test_a_pattern_finds_each_images_group(tmp_path):
    for path in list(fill(tmp_path, 20).glob("*/*.png")):
        path.rename(path.with_name(f"patient{int(path.stem) // 2}_{path.name}"))
    (data := ImageFolder(str(tmp_path), group=r"(patient\d+)_")).setup(None)
    splits = data.train, data.val, data.test
    patients = [{Path(path).name.partition("_")[0] for path in each.paths} for each in splits]
    assert [len(each) for each in patients] == [8, 1, 1] and len(set().union(*patients)) == 10
    for pattern, words in (("visit", "finds nothing in"), ("(", "no regular expression")):
        with pytest.raises(UsageError, match=words):
            ImageFolder(str(tmp_path), group=pattern).setup(None)
