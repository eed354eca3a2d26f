"""The same samples as each kind of data. A sample is (content, label, group), all integers."""

import shutil

import torch
from harness import need_extra
from PIL import Image
from torch.utils.data import Dataset

from torchbed.data.custom import Custom
from torchbed.data.in_memory import InMemoryImages


class Kind:
    has_groups = has_test = True

    def __init__(self, folder):
        self.folder = folder

    def build(self, samples, group=False, **options):
        raise NotImplementedError

    def read(self, batch):
        """The samples' contents."""
        raise NotImplementedError


class Table(Kind):
    def build(self, samples, group=False, **options):
        need_extra("tables")
        from torchbed.extras.tables.data import Table

        lines = [f"{n},{content},c{label},g{x}" for n, (content, label, x) in enumerate(samples)]
        (path := self.folder / "a.csv").write_text("\n".join(["id,x,y,g", *lines]))
        named = {"group": "g"} if group else {"ignore": ["g"]}
        self.data = Table(str(path), "y", numeric=["x"], **named, **options)
        return self.data

    def read(self, batch):
        features = self.data.train.features
        return (batch[0][:, 0] * features.std[0] + features.mean[0]).round().long().tolist()


class Texts(Kind):
    def build(self, samples, group=False, **options):
        need_extra("huggingface")
        from torchbed.extras.huggingface.text_table import TextTable

        lines = [f"text {content},c{label},g{x}" for content, label, x in samples]
        (path := self.folder / "a.csv").write_text("\n".join(["text,label,g", *lines]))
        return TextTable(str(path), group="g" if group else None, **options)

    def read(self, batch):
        return [int(text.split()[1]) for text in batch["text"]]


class Images(Kind):
    def build(self, samples, group=False, **options):
        need_extra("image_folder")
        from torchbed.extras.image_folder.data import ImageFolder

        shutil.rmtree(root := self.folder / "images", ignore_errors=True)
        for n, (content, label, x) in enumerate(samples):
            (folder := root / f"c{label}/g{x}").mkdir(parents=True, exist_ok=True)
            Image.new("L", (1, 1), content).save(folder / f"{n}.png")
        scale = {"mean": [0], "std": [1 / 255], "image_size": 1}
        return ImageFolder(str(root), group="folder" if group else None, **scale, **options)

    def read(self, batch):
        return batch[0][:, 0, 0, 0].round().long().tolist()


class Patients(Dataset):
    """It augments at random, which must not hide its copies."""

    def __init__(self, samples):
        self.samples, self.patients = samples, [f"g{x}" for *_, x in samples]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        content, label, _ = self.samples[index]
        return content + 0.1 * torch.rand(1), label


class Own(Kind):
    has_test = False

    def build(self, samples, group=False, **options):
        return Custom(Patients(samples), group="patients" if group else None, **options)

    def read(self, batch):
        return batch[0][:, 0].round().long().tolist()


class Pixels(InMemoryImages):
    classes = ("c0", "c1")

    def read(self, train):
        contents, labels, _ = torch.tensor(self.samples if train else [(255, 0, 0)]).T
        return contents.byte().view(-1, 1, 1, 1), labels


class InMemory(Images):
    has_groups = has_test = False

    def build(self, samples, group=False, **options):
        data = Pixels(mean=[0], std=[1 / 255], **options)
        data.samples = samples
        return data


KINDS = [Table, Texts, Images, Own, InMemory]
