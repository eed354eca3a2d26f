"""LoRA through peft, and the fingerprint of the base model that its checkpoints leave out."""

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import peft
from torch import Tensor, nn

from torchbed.engine import UsageError


def add_lora(
    net: Any,
    rank: int,
    alpha: float | None,
    dropout: float,
    targets: Sequence[str] | None,
    trained_whole: Iterable[nn.Parameter],
) -> Any:
    """Freezes all but the adapters and `trained_whole`."""
    body = net.base_model
    if targets and list(targets) == ["all"]:
        linear = (name for name, part in body.named_modules() if _is_linear(part))
        targets = [f"{net.base_model_prefix}.{name}" for name in linear]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout,
        target_modules=list(targets) if targets else None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets that right by itself
            wrapped = peft.get_peft_model(net, config)
    except ValueError as error:
        names = {name.rpartition(".")[2] for name, x in body.named_modules() if _is_linear(x)}
        raise UsageError(
            f"LoRA can't adapt this model: {str(error).partition('. ')[0][:200].rstrip('.')}. Set "
            f"model.lora_targets=[all], or choose from: {', '.join(sorted(names))}."
        ) from error
    for parameter in trained_whole:
        parameter.requires_grad_()
    return wrapped


def fingerprint(weights: Iterable[Tensor], vocabulary: dict[str, int]) -> str:
    """Of the values alone, since the weights' names and order change with the library."""
    hashes = [hashlib.sha256(each.detach().contiguous().numpy().data).digest() for each in weights]
    hashes.append(hashlib.sha256(repr(sorted(vocabulary.items())).encode()).digest())
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]


def _is_linear(part: nn.Module) -> bool:
    return isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D"  # GPT-2's name for it
