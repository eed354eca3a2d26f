"""Files of token ids. They are memory-mapped, so they may be larger than the memory."""

import logging
import re
from bisect import bisect_right
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbed.data.samples import UNLABELLED
from torchbed.data.text import read_prompts
from torchbed.engine import BatchedDataset, Data, Fixed, Role, Spec, UsageError
from torchbed.utils.errors import missing_extra
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES, SHAPES_WEIGHTS
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

STAGE_WORDS = {"val": {"val", "valid", "validation", "dev"}, "test": {"test"}}
LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # by the first number of llm.c's header
LLM_C_HEADER = 1024  # bytes

Dtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]


class Span(NamedTuple):
    """Tokens that follow each other in a file."""

    path: Path
    dtype: np.dtype[Any]
    offset: int  # in bytes
    size: int

    def cut(self, start: int, stop: int) -> "Span":
        size = min(stop, self.size) - start
        return self._replace(offset=self.offset + start * self.dtype.itemsize, size=size)

    def read(self) -> np.ndarray:
        # Mapped anew each time: a lasting map would keep all that was read in this process.
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.size,)).astype(np.int64)


class TokenSequences(BatchedDataset):
    """Pieces of one length, each with its next tokens. A span's last piece is padded."""

    def __init__(self, spans: list[Span], length: int, vocabulary_size: int) -> None:
        self.spans, self.length, self.vocabulary_size = spans, length, vocabulary_size
        counts = [-(-(span.size - 1) // length) for span in spans]
        self.starts = [0, *accumulate(counts)]  # the index of each span's first piece

    def __len__(self) -> int:
        return self.starts[-1]

    def load_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        inputs = np.zeros((len(indices), self.length), np.int64)
        targets = np.full_like(inputs, UNLABELLED)
        for row, index in enumerate(indices.tolist()):
            tokens = self._read(index)
            inputs[row, : len(tokens) - 1], targets[row, : len(tokens) - 1] = (
                tokens[:-1],
                tokens[1:],
            )
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def _read(self, index: int) -> np.ndarray:
        number = bisect_right(self.starts, index) - 1
        span, start = self.spans[number], (index - self.starts[number]) * self.length
        tokens = span.cut(start, start + self.length + 1).read()
        if (unknown := tokens[(tokens < 0) | (tokens >= self.vocabulary_size)]).size:
            raise UsageError(
                f"{span.path}, read as {span.dtype}, holds the token {unknown[0]}, but the "
                f"vocabulary has {self.vocabulary_size}. Check data.vocabulary_size and data.dtype."
            )
        return tokens


class Tokens(Data):
    """A file, or a folder of them. A split without a file of its own comes from the end."""

    def __init__(
        self,
        path: Annotated[str, Role.INPUT_PATH, Role.SCORING],
        tokenizer: Annotated[str | None, Role.PATH, SHAPES_WEIGHTS] = None,
        vocabulary_size: Annotated[Positive | None, SHAPES_WEIGHTS] = None,
        dtype: Annotated[Dtype | None, Fixed("it decides what the tokens are")] = None,
        sequence_length: Annotated[Positive, PLACES_SAMPLES] = 256,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.01,
        test_fraction: Annotated[Fraction, Role.SPLIT] = 0.0,
        batch_size: Positive = 32,
        num_workers: Count = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(batch_size=batch_size, num_workers=num_workers, drop_last=drop_last)
        self.path, self.tokenizer, self.vocabulary_size = Path(path), tokenizer, vocabulary_size
        self.dtype, self.sequence_length = dtype, sequence_length
        self.fractions = {"test": test_fraction, "val": val_fraction}

    def setup(self, trained_on: Spec | None) -> Spec:
        spec = dict(trained_on or self._describe_vocabulary())
        splits = self._splits()
        counts = {stage: sum(span.size for span in spans) for stage, spans in splits.items()}
        if spec.setdefault("token_counts", counts) != counts:
            log.warning("The run had other numbers of tokens: %s.", spec["token_counts"])
        for stage, spans in splits.items():
            sequences = TokenSequences(spans, self.sequence_length, spec["vocabulary_size"])
            setattr(self, stage, sequences if spans else None)
            if spans:
                kinds = " and ".join(sorted({str(span.dtype) for span in spans}))
                files = spans[0].path.name if len(spans) == 1 else f"{len(spans)} files"
                log.info("%s: %s tokens of %s, from %s.", stage, f"{counts[stage]:,}", kinds, files)
        return spec | {"input_shape": [self.sequence_length], "integer_input": True}

    @classmethod
    def read_inputs(cls, path: str, spec: Spec) -> Any:
        return read_prompts(path)

    def _describe_vocabulary(self) -> Spec:
        if self.tokenizer:
            tokenizer = _load_tokenizer(self.tokenizer)
            size = self.vocabulary_size or tokenizer.get_vocab_size()
            return {"vocabulary_size": size, "tokenizer": tokenizer.to_str()}
        if not self.vocabulary_size:
            raise UsageError("data=tokens needs data.tokenizer, or else data.vocabulary_size.")
        return {"vocabulary_size": self.vocabulary_size}

    def _splits(self) -> dict[str, list[Span]]:
        splits: dict[str, list[Span]] = {"train": [], "val": [], "test": []}
        if self.path.is_dir():
            for path in sorted(self.path.glob("[!.]*")):
                if path.suffix in (".bin", ".npy"):
                    splits[_stage_of(path)].append(_open(path, self.dtype))
        else:
            splits["train"].append(_open(self.path, self.dtype))
        total = sum(span.size for span in splits["train"])
        for stage, fraction in self.fractions.items():
            if not splits[stage]:
                splits["train"], splits[stage] = _cut_end(splits["train"], round(total * fraction))
        splits = {stage: [x for x in spans if x.size > 1] for stage, spans in splits.items()}
        if not splits["train"]:
            raise UsageError(
                f"data.path={self.path} leaves no tokens to train on. Give a .bin or .npy file, "
                "or a folder of them, or lower data.val_fraction and data.test_fraction."
            )
        return splits


def encode(text: str, spec: Spec) -> list[int]:
    """By the spec's characters or tokenizer. With neither, the text is a row of token ids."""
    if "tokenizer" in spec:
        return _parse_tokenizer(spec["tokenizer"]).encode(text, add_special_tokens=False).ids
    if "vocabulary" in spec:
        return [spec["vocabulary"].index(character) for character in text]
    ids = text.split()
    if not all(each.isdecimal() and int(each) < spec["vocabulary_size"] for each in ids):
        raise UsageError(
            f"This run has no data.tokenizer, so a prompt is a row of token ids below "
            f"{spec['vocabulary_size']}, and not: {printable(text[:40])}"
        )
    return [int(each) for each in ids]


def decode(tokens: list[int], spec: Spec) -> str:
    if "tokenizer" in spec:
        return _parse_tokenizer(spec["tokenizer"]).decode(tokens, skip_special_tokens=False)
    if "vocabulary" in spec:
        return "".join(spec["vocabulary"][token] for token in tokens)
    return " ".join(map(str, tokens))


def _stage_of(path: Path) -> str:
    words = set(re.split(r"[^a-z]+", path.stem.lower()))
    if "train" in words:
        return "train"
    return next((stage for stage, names in STAGE_WORDS.items() if words & names), "train")


def _cut_end(spans: list[Span], count: int) -> tuple[list[Span], list[Span]]:
    """The spans without their last `count` tokens, and those."""
    left, first, last = sum(span.size for span in spans) - count, [], []
    for span in spans:
        own = min(max(left, 0), span.size)
        first.append(span.cut(0, own))
        last.append(span.cut(own, span.size))
        left -= own
    return first, last


def _open(path: Path, dtype: str | None) -> Span:
    if path.suffix == ".npy":
        return _open_npy(path)
    if path.suffix != ".bin":
        raise UsageError(f"{path} is no .bin or .npy file of tokens. For a text, use data=text.")
    magic = np.fromfile(path, "<u4", count=1)
    stated = LLM_C_DTYPES.get(magic[0]) if magic.size else None
    if not stated:
        _check_width(path, dtype)
    kind, offset = np.dtype(stated or dtype or "uint16"), LLM_C_HEADER if stated else 0
    size, spare = divmod(path.stat().st_size - offset, kind.itemsize)
    if spare or size < 0:
        raise UsageError(f"{path} is cut short, or is not {kind}. Check data.dtype.")
    return Span(path, kind, offset, size)


def _check_width(path: Path, dtype: str | None) -> None:
    """Read too narrowly, ids gain zeros between them, which would lower the loss."""
    own = np.dtype(dtype or "uint16")
    largest_id = 256**own.itemsize if dtype else 2**20
    for wider in map(np.dtype, ("int64", "uint32", "uint16")):
        start = np.fromfile(path, wider, count=4096)
        are_ids = start.any() and start.min() >= 0 and int(start.max()) < largest_id
        if wider.itemsize > own.itemsize and are_ids:
            raise UsageError(f"{path} looks like {wider}, not {own}. Set data.dtype to what it is.")


def _open_npy(path: Path) -> Span:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise UsageError(f"{path} is cut short, or holds no plain array. Save it anew.") from None
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise UsageError(f"{path} holds {array.dtype} shaped {array.shape}. Save one row of ids.")
    return Span(path, array.dtype, array.offset, array.size)


def _tokenizer_class() -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise missing_extra("tokenizers") from None
    return Tokenizer


def _load_tokenizer(name: str) -> Any:
    kind, path = _tokenizer_class(), Path(name)
    for library in ("httpx", "httpx2"):  # they log each request to the hub
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        if not path.exists():
            return kind.from_pretrained(name)
        return kind.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:  # the library has no class of its own for these
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"data.tokenizer={name} is no tokenizer.json, and no hub name that has one: {reason}"
        ) from None


@cache
def _parse_tokenizer(json: str) -> Any:
    tokenizer = _tokenizer_class().from_str(json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
