"""Files of token ids. They are memory-mapped, so they may be larger than the memory."""

import logging
import re
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchbed.data.samples import UNLABELLED
from torchbed.engine import BatchedDataset, Data, Fixed, Role, Spec, UsageError
from torchbed.extras.gpt.token_file import Span, open_tokens
from torchbed.extras.gpt.tokenizer import load_tokenizer
from torchbed.extras.text.data import read_prompts
from torchbed.extras.text.tail import refuse_moved_tail
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES, SHAPES_WEIGHTS

log = logging.getLogger(__name__)

STAGE_WORDS = {"val": {"val", "valid", "validation", "dev"}, "test": {"test"}}

Dtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]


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
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, : len(tokens) - 1] = tokens[1:]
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
            tokenizer = load_tokenizer(self.tokenizer)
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
                    splits[_stage_of(path)].append(open_tokens(path, self.dtype))
        else:
            splits["train"].append(open_tokens(self.path, self.dtype))
        whole, total = splits["train"], sum(span.size for span in splits["train"])
        cut = {x: round(total * share) for x, share in self.fractions.items() if not splits[x]}
        for stage, count in cut.items():
            splits["train"], splits[stage] = _cut_end(splits["train"], count)
        splits = {stage: [x for x in spans if x.size > 1] for stage, spans in splits.items()}
        if not splits["train"]:
            raise UsageError(
                f"data.path={self.path} leaves no tokens to train on. Give a .bin or .npy file, "
                "or a folder of them, or lower data.val_fraction and data.test_fraction."
            )
        trained = total - sum(cut.values())
        refuse_moved_tail(self, self.path, partial(_read, whole), trained, total)
        return splits


def _stage_of(path: Path) -> str:
    words = set(re.split(r"[^a-z]+", path.stem.lower()))
    if "train" in words:
        return "train"
    return next((stage for stage, names in STAGE_WORDS.items() if words & names), "train")


def _read(spans: list[Span], start: int, stop: int) -> np.ndarray:
    """These tokens of the spans, as if those were one."""
    before = _cut_end(spans, sum(span.size for span in spans) - stop)[0]
    return np.concatenate([span.read() for span in _cut_end(before, stop - start)[1] if span.size])


def _cut_end(spans: list[Span], count: int) -> tuple[list[Span], list[Span]]:
    """The spans without their last `count` tokens, and those."""
    left, first, last = sum(span.size for span in spans) - count, [], []
    for span in spans:
        own = min(max(left, 0), span.size)
        first.append(span.cut(0, own))
        last.append(span.cut(own, span.size))
        left -= own
    return first, last
