"""A model's parts from the hub, a folder or a checkpoint. None of them may bring code."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError

from torchbed.engine import UsageError
from torchbed.utils.errors import SystemFault, suggest
from torchbed.utils.text import printable

NO_CODE: dict[str, Any] = {"trust_remote_code": False}
# A config.json may name a kernel to download. None chooses torch's attention.
PLAIN: dict[str, Any] = {"attn_implementation": None, "experts_implementation": None}


def load_config(source: str, overrides: Mapping[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, **NO_CODE)
    known = [key for key in config.to_dict() if not key.startswith("_")]
    for key, value in overrides.items():
        if key not in known:
            raise UsageError(f"model.config.{key}: the model has none. {suggest(key, known)}")
        setattr(config, key, value)
    return config


def load_tokenizer(source: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **NO_CODE)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # the library makes up an empty one
        raise UsageError(f"{source} holds no tokenizer. Add it with tokenizer.save_pretrained.")
    return tokenizer


def load_pretrained(auto_class: Any, source: str, config: Any) -> tuple[Any, list[str]]:
    """The network, and the names of the weights that the source didn't have in their shape."""
    net, report = auto_class.from_pretrained(
        source,
        config=config,
        dtype=torch.float32,  # in 16 bits, most updates would be rounded away
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **NO_CODE,
        **PLAIN,
    )
    # The library keeps a head that the file has, although the config says that it is tied.
    head = net.get_output_embeddings()
    if head is not None and head.weight is not net.get_input_embeddings().weight:
        mark_untied(net)
    return net, sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])])


def mark_untied(net: Any) -> None:
    for config in (net.config, net.config.get_text_config()):
        config.tie_word_embeddings = False


def build_untrained(auto_class: Any, folder: str, config: Any) -> Any:
    net = auto_class.from_config(config, dtype=torch.float32, **NO_CODE, **PLAIN)
    if net.can_generate():
        net.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return net


def pack(*parts: Any) -> dict[str, str]:
    """The files of the parts' `save_pretrained`. In Latin-1, any bytes are plain text."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        files = filter(Path.is_file, sorted(Path(folder).iterdir()))
        return {path.name: path.read_bytes().decode("latin-1") for path in files}


@contextmanager
def unpacked(files: Mapping[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            # The names come from a checkpoint, and must not lead out of the folder.
            Path(folder, Path(name).name).write_bytes(content.encode("latin-1"))
        yield folder


@contextmanager
def quietly() -> Iterator[None]:
    """Without requests, progress bars and reports in the log."""
    for name in ("httpx", "httpx2"):
        logging.getLogger(name).setLevel(logging.WARNING)
    library = transformers.logging
    verbosity, has_bars = library.get_verbosity(), library.is_progress_bar_enabled()
    library.set_verbosity_error()
    library.disable_progress_bar()
    try:
        yield
    finally:
        library.set_verbosity(verbosity)
        if has_bars:
            library.enable_progress_bar()


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Makes a short error of what the library raises for a model that it can't load."""
    try:
        yield
    except (OSError, ValueError, HfHubHTTPError) as error:
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise UsageError(
                f"{name} is no folder. Set model.name to where the model is."
            ) from None
        reason = printable(str(error).partition("\n")[0][:300])
        if "trust_remote_code" in str(error):
            reason = "it needs code from its repository, which is never run."
        kind = SystemFault if "connect" in reason else UsageError
        raise kind(
            f"model.name={name} can't be loaded: {reason}\nGive a hub name or a folder from "
            "save_pretrained, of an architecture that transformers has for this task."
        ) from error
