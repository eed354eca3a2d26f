"""Writes a folder for `from_pretrained`, and keeps it only if it gives the trained logits."""

import shutil
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from torchbed.engine import UsageError
from torchbed.extras.huggingface import loading, lora
from torchbed.utils.files import replacing

TOLERANCE = 1e-3  # as a share of the largest logit; merging adapters rounds


def write_model(auto_class: Any, net: Any, tokenizer: Any, max_length: int, folder: Path) -> None:
    """This merges the adapters into `net`."""
    expected = _logits(net, tokenizer, max_length)
    if isinstance(net, peft.PeftModel):
        net = lora.merge(net)
    with loading.quietly(), replacing(folder) as temporary:
        net.save_pretrained(temporary)
        tokenizer.save_pretrained(temporary)
        exported = auto_class.from_pretrained(temporary, **loading.NO_CODE)
        found = _logits(exported, loading.load_tokenizer(str(temporary)), max_length)
        error = (found - expected).abs().max()
        if not error <= TOLERANCE * expected.abs().max().clamp(min=1):
            raise UsageError(
                f"The exported model's logits differ from the trained one's by {error:.3g}, so it "
                "was not kept. Use the run with torchbed.load. For an export, train without LoRA "
                "on layers that share their weights."
            )
        shutil.rmtree(folder, ignore_errors=True)  # This is an earlier export.


@torch.no_grad()
def _logits(net: Any, tokenizer: Any, max_length: int) -> Tensor:
    ids = tokenizer.encode(lora.PROBE, truncation=True, max_length=max_length, return_tensors="pt")
    return net.eval()(ids.to(net.device)).logits.cpu()
