"""`mode=export`: a program that needs torch alone, unless the task has a format of its own."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.app.data_class import call_with_keys, data_class
from torchbed.app.plan import Plan
from torchbed.engine import Data, Task, Trainer, UsageError
from torchbed.utils.files import replacing

log = logging.getLogger(__name__)


def export(
    task: Task, plan: Plan, file_format: str = "pt2", shape: Sequence[int] | None = None
) -> dict[str, Any]:
    with Trainer(accelerator="cpu").restoring(task, Data(), plan.checkpoint):
        pass  # The task keeps the weights.
    if file_format == "pt2" and (files := task.export_to(plan.folder)) is not None:
        return {"files": files}
    if (example := task.example_input()) is None:
        raise UsageError(f"To be exported, {type(task).__name__} needs an example_input method.")
    module = _with_preprocessing(task, example, plan).eval().requires_grad_(False)
    if shape := shape or _raw_shape(module):
        example = example.new_zeros(2, *shape)
    log.info("The export takes batches of inputs shaped %s.", list(example.shape[1:]))
    _call_once(module, example)
    if file_format == "onnx":
        from torchbed.extras.export.onnx import write_onnx

        return {"files": write_onnx(module, example, task.spec, plan.folder)}
    # Unlike a named dimension, this accepts the limits that some kernels put on the batch.
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    with replacing(plan.folder / "model.pt2") as path, path.open("wb") as file:
        torch.export.save(program, file, extra_files={"spec.json": json.dumps(task.spec)})
    return {"files": ["model.pt2"]}


def _call_once(module: nn.Module, example: Tensor) -> None:
    """A lazy module completes itself at its first call."""
    try:
        module(example)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"The task can't take {example.dtype} inputs shaped {list(example.shape)}: {reason} "
            "Check export_shape, or give the task an example_input method."
        ) from error


class Preprocessed(nn.Module):
    def __init__(self, preprocess: nn.Module, task: Task) -> None:
        super().__init__()
        self.preprocess, self.task = preprocess, task

    def forward(self, images: Tensor) -> Any:
        return self.task(self.preprocess(images))


def _raw_shape(module: nn.Module) -> Sequence[int] | None:
    """A preprocessor that changes the inputs' shape says which it takes."""
    is_preprocessed = isinstance(module, Preprocessed)
    return getattr(module.preprocess, "input_shape", None) if is_preprocessed else None


def _with_preprocessing(task: Task, example: Tensor, plan: Plan) -> nn.Module:
    shape = list(example.shape[1:])
    if list(task.spec.get("input_shape", shape)) != shape:
        log.info("The export takes inputs shaped %s, which are not the data's samples.", shape)
        return task
    kind = data_class(plan.config)
    if (preprocess := call_with_keys(kind.preprocessor, plan.config, task.spec)) is None:
        log.warning(
            "The export holds none of the data's preprocessing, so give it inputs as the task got "
            "them. To include it, give %s a preprocessor method.",
            kind.__name__,
        )
        return task
    log.info("The export starts with the data's %s.", type(preprocess).__name__)
    return Preprocessed(preprocess, task)
