"""LoRA through peft, and the fingerprint of the base model that its checkpoints leave out."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import peft
from torch import Tensor, nn

from torchbed.engine import UsageError
from torchbed.extras.huggingface.loading import mark_untied
from torchbed.utils.errors import suggest

PROBE = "It's 2024:  a Café,\n\tin 東京!"  # shows how a tokenizer treats case, accents and spaces


def add_lora(
    net: Any,
    rank: int,
    alpha: float | None,
    dropout: float,
    targets: Sequence[str] | None,
    trained_whole: Iterable[nn.Parameter],
) -> Any:
    """Freezes all but the adapters and `trained_whole`."""
    parts = dict(net.base_model.named_modules(prefix=net.base_model_prefix))
    linear = [name for name, part in parts.items() if _is_linear(part)]
    choices = sorted({name.rpartition(".")[2] for name in linear})
    if list(targets or ()) == ["all"]:
        targets = linear
    for target in targets or ():  # peft is content if any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name, _ in net.named_modules()):
            raise UsageError(
                f"model.lora_targets: no layer is {target}. {suggest(target, choices)}"
            )
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules=list(targets) if targets else None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets that right by itself
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merge` unties them.
            wrapped = peft.get_peft_model(net, config)
    except ValueError as error:
        raise UsageError(
            f"LoRA can't adapt this model: {str(error).partition('. ')[0][:200].rstrip('.')}. Set "
            f"model.lora_targets=[all], or choose from: {', '.join(choices)}."
        ) from error
    for parameter in trained_whole:
        parameter.requires_grad_()
    return wrapped


def merge(wrapped: Any) -> Any:
    """Adds the adapters to the weights. A tied head gets its own, or both would change."""
    ends = wrapped.get_input_embeddings(), wrapped.get_output_embeddings()
    if ends[1] is not None and any(hasattr(layer, "base_layer") for layer in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.detach().clone())
        mark_untied(wrapped)
    return wrapped.merge_and_unload()


def fingerprint(weights: Iterable[Tensor], tokenizer: Any) -> str:
    """Of the values alone, since the weights' names and order change with the library."""
    hashes = [hashlib.sha256(each.detach().contiguous().numpy().data).digest() for each in weights]
    tokens = [sorted(tokenizer.get_vocab().items()), tokenizer.encode(PROBE)]
    hashes.append(hashlib.sha256(json.dumps(tokens).encode()).digest())
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]


def _is_linear(part: nn.Module) -> bool:
    return isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D"  # GPT-2's name for it
