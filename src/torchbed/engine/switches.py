"""torch's global switches. The trainer sets those that a key asks for, and then puts them back."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn

from torchbed.utils.settings import Settings

log = logging.getLogger(__name__)


@contextmanager
def torch_switches(settings: Settings, device: torch.device) -> Iterator[None]:
    tf32, benchmark = settings.tf32, settings.cudnn_benchmark
    with ExitStack() as undo:
        if settings.deterministic:
            was_on = torch.are_deterministic_algorithms_enabled()
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(partial(torch.use_deterministic_algorithms, was_on, warn_only=warn_only))
            torch.use_deterministic_algorithms(True)
            tf32, benchmark = bool(tf32), False
        if benchmark is not None:
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = benchmark
        if tf32 is not None:
            backends: list[Any] = [cuda.matmul, cudnn]
            for backend, is_on in zip(backends, _uses_tf32(), strict=True):
                undo.callback(setattr, backend, "allow_tf32", is_on)
                backend.allow_tf32 = tf32
        if device.type == "cuda":
            states = ["on" if is_on else "off" for is_on in _uses_tf32()]
            log.info("TF32 is %s for matrix products, and %s for cuDNN (trainer.tf32).", *states)
        yield


def _uses_tf32() -> list[bool]:
    """Reading `allow_tf32` raises once a script has used these newer switches."""
    switches: list[Any] = [cuda.matmul, cudnn.conv]  # type: ignore[attr-defined]
    return [each.fp32_precision == "tf32" for each in switches]
