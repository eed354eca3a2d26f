"""Finding image files and decoding them."""

import logging
import os
import time
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from torchbed.data.preprocessing import Preprocessing
from torchbed.engine import BatchedDataset, UsageError
from torchbed.utils.errors import warn_once
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_PIXELS = 100_000_000
ADVICE = " Remove it, or set data.skip_unreadable=true."
_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "icon\r", "thumbs.db", "desktop.ini"),
    *("$recycle.bin", "system volume information"),
}
# Pillow knows these by name, but reads them only through other programs or not at all.
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


class ImageFiles(BatchedDataset):
    def __init__(
        self,
        paths: Sequence[str],
        labels: Sequence[int],
        shape: Sequence[int],
        preprocess: Preprocessing,
    ) -> None:
        self.paths, self.labels = paths, torch.tensor(labels, dtype=torch.long)
        self.shape, self.preprocess = shape, preprocess
        self.unreadable: list[str] = []  # files that were asked for, and left out
        self.any_size = True  # whether `image` keeps each file's size

    def __len__(self) -> int:
        return len(self.paths)

    def load_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        pixels = np.stack([decode(self.paths[index], self.shape) for index in indices.tolist()])
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        return self.preprocess(images, seeds), self.labels[indices]

    def image(self, index: int) -> Tensor:
        """For transforms."""
        pixels = decode(self.paths[index], self.shape[:1] if self.any_size else self.shape)
        return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


def read_unlabelled(location: str, shape: Sequence[int], preprocess: Preprocessing) -> ImageFiles:
    """An image, or a folder's images, less those that can't be read."""
    ignored: Counter[str] = Counter()
    paths = list(walk(location, ignored)) if os.path.isdir(location) else [location]
    report_ignored(ignored)
    unreadable = find_unreadable(paths, shape)
    if not (good := [path for path in paths if path not in unreadable]):
        raise UsageError(next(iter(unreadable.values()), f"input={location} holds no images."))
    for message in unreadable.values():
        log.warning("Skipped: %s", message)
    images = ImageFiles(good, [0] * len(good), shape, preprocess)
    images.unreadable = list(unreadable)
    return images


def entries(folder: str) -> list[os.DirEntry[str]]:
    """A folder's visible entries, in an order that no filesystem changes."""
    try:
        found = list(os.scandir(folder))
    except OSError as error:
        raise UsageError(f"{printable(folder)} can't be read: {error.strerror}.") from None
    visible = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    return sorted(visible, key=lambda entry: (name_of(entry), entry.name))


def name_of(entry: os.DirEntry[str]) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents apart


def is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_image(entry: os.DirEntry[str]) -> bool:
    return os.path.splitext(entry.name)[1].lower() in _extensions()


def walk(folder: str, ignored: Counter[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images below a folder, also behind links. `ignored` counts the other extensions."""
    real = os.path.realpath(folder)
    if any((visited + os.sep).startswith(real + os.sep) for visited in above):
        return  # a link back to where it was reached from
    for entry in entries(folder):
        if is_folder(entry):
            yield from walk(entry.path, ignored, (*above, real))
        elif is_image(entry):
            yield entry.path
        else:
            ignored[os.path.splitext(entry.name)[1].lower() or "no extension"] += 1


def report_ignored(ignored: Counter[str]) -> None:
    if ignored:
        kinds = ", ".join(f"{count} {printable(kind)}" for kind, count in ignored.most_common(5))
        log.warning("Left out files that Pillow doesn't read as images: %s", kinds)


def with_progress(what: str, items: Iterator[T]) -> Iterator[T]:
    shown = time.monotonic()
    for count, item in enumerate(items, 1):
        if count % 25_000 == 0 or time.monotonic() - shown > 2:
            log.info("%s: %d files", what, count)
            shown = time.monotonic()
        yield item


def find_unreadable(paths: Sequence[str], shape: Sequence[int] | None) -> dict[str, str]:
    """Each bad file with its message. Without a `shape`, only the headers are read."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        messages = (pool.map if shape else map)(partial(_problem, shape=shape), paths)
        checked = with_progress("Checking", zip(paths, messages, strict=True))
        return {path: message for path, message in checked if message}


def decode(path: str, shape: Sequence[int] | None) -> np.ndarray:
    """The image's middle as height x width x channels, in 8 bits. All of it for [channels]."""
    try:
        if not os.path.isfile(path):
            raise OSError("it is a broken link or no regular file")
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _pixels(image, *shape) if shape else np.empty(0)
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        reason = "it is no image"
    except Exception as error:  # Pillow's decoders raise errors of many types
        reason = str(error)
    raise UsageError(f"{printable(path)} can't be read: {printable(reason)}.{ADVICE}")


def _problem(path: str, shape: Sequence[int] | None) -> str | None:
    try:
        decode(path, shape)
    except UsageError as error:
        return str(error).removesuffix(ADVICE)
    return None


def _pixels(image: Image.Image, channels: int, height: int = 0, width: int = 0) -> np.ndarray:
    if side := max(height, width):
        image.draft(None, (side, side))  # a large JPEG is decoded at a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert("RGB").convert(mode)
    if side:
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(image.height, image.width, channels)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float64))
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        white = 65535.0
    else:  # 32-bit formats state no range, so take the smallest usual one that fits
        ranges = [1.0] * (image.mode == "F") + [255.0, 65535.0, 2.0**31 - 1]
        white = next((limit for limit in ranges if values.max() <= limit), values.max())
        warn_once(
            "32-bit images state no range, so each is scaled by the smallest usual range that "
            "holds it. To scale all alike, convert them to 8 or 16 bits."
        )
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


@cache
def _formats() -> list[str]:
    Image.init()
    usual_first = sorted(Image.ID, key=lambda name: name not in ("JPEG", "PNG"))
    return [name for name in usual_first if name not in _NOT_IMAGES]


@cache
def _extensions() -> set[str]:
    readable = {*_formats(), "MPO"}
    return {ending for ending, name in Image.registered_extensions().items() if name in readable}
