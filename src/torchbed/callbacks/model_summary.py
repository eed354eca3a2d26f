import logging
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine import Callback, Context, Task
from torchbed.engine.containers import leaves
from torchbed.engine.modules import restoring_state
from torchbed.utils.hints import Positive
from torchbed.utils.terminal import log_table

log = logging.getLogger(__name__)


class ModelSummary(Callback):
    """Prints each part with its parameters and the shapes that go in and out."""

    def __init__(self, depth: Positive = 2) -> None:
        self.depth = depth

    def on_fit_start(self, context: Context) -> None:
        task = context.task
        parts = {n: part for n, part in task.named_modules() if n and n.count(".") < self.depth}
        shapes = _trace_shapes(task, parts)  # Ranks may need each other to run the network.
        if not context.is_main:
            return
        rows = [["name", "type", "parameters", "trainable", "input", "output"]]
        for name, part in parts.items():
            counts = f"{_count(part):,}", f"{_trainable_size(part):,}"
            rows.append([name, type(part).__name__, *counts, *shapes.get(name, ("", ""))])
        total, trainable = _count(task), _trainable_size(task)
        if trainable == total:  # the column would only repeat its neighbour
            rows = [row[:3] + row[4:] for row in rows]
        log_table(log, rows)
        log.info("%s parameters, %s trainable\n", f"{total:,}", f"{trainable:,}")


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _trainable_size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def _trace_shapes(task: Task, parts: dict[str, nn.Module]) -> dict[str, tuple[str, str]]:
    shapes: dict[str, tuple[str, str]] = {}

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        shapes[name] = (_shape(inputs), _shape(output))

    if (example := task.example_input()) is not None:
        # A task need not have a `forward`, nor one that takes the data's inputs.
        with (
            ExitStack() as stack,
            torch.no_grad(),
            restoring_state(task, parameters=False),
            suppress(Exception),
        ):
            for name, part in parts.items():
                if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(part.register_forward_hook(partial(note, name)))
            task.eval()(example)
    return shapes


def _shape(value: Any) -> str:
    first = next((leaf for leaf in leaves(value) if isinstance(leaf, Tensor)), None)
    return "" if first is None else " x ".join(["N", *map(str, first.shape[1:])])
