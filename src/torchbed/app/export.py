"""`mode=export`: a program that needs torch alone."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.app.run.plan import Plan
from torchbed.engine import Data, Task, UsageError
from torchbed.engine.runtime import Runtime
from torchbed.engine.trainer import restore
from torchbed.utils.files import replacing
from torchbed.utils.settings import Settings


class Normalised(nn.Module):
    """Takes images in [0, 1]."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(task.spec[name]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Any:
        return self.task((images - self.get_buffer("mean")) / self.get_buffer("std"))


def export(task: Task, plan: Plan) -> dict[str, Any]:
    restore(task, Data(), Runtime(Settings(accelerator="cpu")), plan.checkpoint)
    if (example := task.example_input()) is None:
        raise UsageError(f"To be exported, {type(task).__name__} needs an example_input method.")
    takes_images = "mean" in task.spec and list(example.shape[1:]) == task.spec["input_shape"]
    module = (Normalised(task) if takes_images else task).eval().requires_grad_(False)
    # Unlike a named dimension, this accepts the limits that some kernels put on the batch.
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    with replacing(plan.folder / "model.pt2") as path, path.open("wb") as file:
        torch.export.save(program, file, extra_files={"spec.json": json.dumps(task.spec)})
    return {"files": ["model.pt2"]}
