"""A text file as sequences of characters."""

import codecs
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import StackDataset

from torchbed.data.samples import UNLABELLED
from torchbed.engine import BatchedDataset, Data, Role, Spec, UsageError
from torchbed.extras.text.tail import refuse_moved_tail
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES

NAME_ENCODING = "Name its encoding, such as data.encoding=cp1252 or data.encoding=utf-16-le."
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # The first starts like UTF-16's.
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class Sequences(BatchedDataset):
    """Pieces of one length, each with its next tokens. The last is padded."""

    def __init__(self, tokens: Tensor, length: int) -> None:
        padding = (0, -(len(tokens) - 1) % length)
        self.inputs = functional.pad(tokens[:-1], padding).view(-1, length)
        self.targets = functional.pad(tokens[1:], padding, value=UNLABELLED).view(-1, length)

    def __len__(self) -> int:
        return len(self.inputs)

    def move_to(self, device: torch.device) -> bool:
        self.inputs, self.targets = self.inputs.to(device), self.targets.to(device)
        return True

    def load_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        return self.inputs[indices].long(), self.targets[indices].long()


class Text(Data):
    """The text's start is for training, then comes validation, and its end is the test."""

    def __init__(
        self,
        path: Annotated[str | None, Role.INPUT_PATH, Role.SCORING] = None,
        encoding: str | None = None,
        sequence_length: Annotated[Positive, PLACES_SAMPLES] = 128,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.05,
        test_fraction: Annotated[Fraction, Role.SPLIT] = 0.05,
        batch_size: Positive = 32,
        num_workers: Count = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(batch_size=batch_size, num_workers=num_workers, drop_last=drop_last)
        self.path, self.encoding, self.sequence_length = path, encoding, sequence_length
        self.val_fraction, self.test_fraction = val_fraction, test_fraction

    def setup(self, trained_on: Spec | None) -> Spec:
        text = read_text(Path(self.path), self.encoding) if self.path else _python_reference()
        vocabulary = trained_on["vocabulary"] if trained_on else "".join(sorted(set(text)))
        if unknown := sorted(set(text) - set(vocabulary)):
            raise UsageError(f"The text has characters that the model never saw: {unknown[:10]}")
        tokens = torch.from_numpy(
            np.searchsorted(_code_points(vocabulary), _code_points(text))
        ).int()
        val, test = (round(len(text) * part) for part in (self.val_fraction, self.test_fraction))
        if len(text) - val - test < 2:
            raise UsageError(
                f"data.path={self.path} has {len(text)} characters, which leaves too few for "
                "training. Give more text, or lower data.val_fraction and data.test_fraction."
            )
        trained = len(text) - val - test
        refuse_moved_tail(self, self.path, lambda a, b: tokens[a:b].numpy(), trained, len(text))
        self.train, self.val, self.test = (
            Sequences(piece, self.sequence_length) if len(piece) > 1 else None
            for piece in tokens.split([trained, val, test])
        )
        return {
            "vocabulary": vocabulary,
            "vocabulary_size": len(vocabulary),
            "input_shape": [self.sequence_length],
            "integer_input": True,
        }

    @classmethod
    def read_inputs(cls, path: str, spec: Spec) -> Any:
        prompts = read_prompts(path)
        for prompt in prompts:
            if unknown := sorted(set(prompt["text"]) - set(spec["vocabulary"])):
                raise UsageError(
                    f"Line {prompt['row']} of {path} has characters that the model never saw: "
                    f"{unknown[:10]}. Replace them."
                )
        return prompts


def read_prompts(path: str) -> Any:
    """A sample for each line that isn't blank: its `text`, and its number as `row`."""
    text = read_text(Path(path), advice="Save it as UTF-8.")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise UsageError(f"input={path} is empty. Write one text on each line.")
    columns: dict[str, Any] = {"row": [*lines], "text": [*lines.values()]}
    return StackDataset(**columns)


def read_text(path: Path, encoding: str | None = None, advice: str = NAME_ENCODING) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        marked = next((name for name, marks in MARKS.items() if start.startswith(marks)), "utf-8")
        text = path.read_text(encoding or marked).removeprefix("\ufeff")
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}.") from None
    except LookupError:
        raise UsageError(f"data.encoding={encoding} is unknown. {advice}") from None
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not {error.encoding} at byte {error.start}. {advice}"
        ) from None
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, like UTF-16 without its mark. {advice}")
    return text


def _python_reference() -> str:
    from pydoc_data.topics import topics

    # Several topics share their text, which would put training text into the test.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
