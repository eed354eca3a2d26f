"""Text to token ids and back, by what the data's spec holds."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

from torchbed.engine import Spec, UsageError
from torchbed.utils.errors import missing_packages
from torchbed.utils.text import printable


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


def _tokenizer_class() -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise missing_packages("tokenizers") from None
    return Tokenizer


def load_tokenizer(name: str) -> Any:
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
