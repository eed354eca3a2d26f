"""Lets a loss use any tensor that a block computes, such as an auxiliary loss or a hooked feature.

FSDP gathers a block for the backward pass when that reaches the block's output. By any other way
in, it would compute with freed weights. So each pass ends with a zero that counts as an output, and
the loss gets the zeros of the passes that it uses. Autograd runs later operations first.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def next_number() -> int:
    """Autograd numbers the operations that it records."""
    return torch.autograd._get_sequence_nr()


class Passes:
    """The blocks' forward passes within one training step."""

    def __init__(self, device: torch.device) -> None:
        self._zero = torch.zeros((), device=device, requires_grad=True)
        self._passes: list[tuple[range, Tensor]] = []
        self._is_recording = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._passes, self._is_recording = [], True
        try:
            yield
        finally:
            self._is_recording = False

    def end(self, block: Any, start: int) -> list[Tensor]:
        """The zero of a pass that began at the number `start`, if it needs one."""
        numbers = range(start, next_number())
        if not (self._is_recording and numbers and torch.is_grad_enabled()):
            return []
        zero = block._get_fsdp_state()._register_pre_backward_hook(self._zero.clone())
        self._passes.append((numbers, zero))
        return [zero]

    def take_zeros(self, loss: Tensor) -> list[Tensor]:
        """A pass that the loss doesn't use would be gathered in vain, and stay whole."""
        passes, self._passes = self._passes, []
        ends = [numbers.stop for numbers, _ in passes]
        used: dict[int, Tensor] = {}
        seen: set[Any] = {None}
        waiting: list[Any] = [loss.grad_fn]
        while waiting and len(used) < len(passes):
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                index = bisect_right(ends, number := node._sequence_nr())
                if index < len(passes) and number in passes[index][0]:
                    used[index] = passes[index][1]
                waiting += [source for source, _ in reversed(node.next_functions)]
        return list(used.values())
