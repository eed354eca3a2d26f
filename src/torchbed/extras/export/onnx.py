"""`export_format=onnx`: the file is kept only if onnxruntime gives the task's results."""

import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine import Spec, UsageError
from torchbed.engine.containers import map_leaves
from torchbed.utils.errors import missing_packages

try:
    import onnxruntime
    import onnxscript  # noqa: F401  (torch's exporter needs it)
except ImportError:
    raise missing_packages("onnx") from None

log = logging.getLogger(__name__)

TOLERANCE = 1e-3  # as a share of the largest output
CHECKED_BATCH_SIZES = (1, 3)  # other than the example's


def write_onnx(module: nn.Module, example: Tensor, spec: Spec, folder: Path) -> list[str]:
    """Returns the files' names. Weights of over 2 GB get a file of their own."""
    program = _translate(module, example)
    program.model.metadata_props["spec"] = json.dumps(spec)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        program.save(path := Path(draft, "model.onnx"))
        _check(module, example, path)
        files = sorted(Path(draft).iterdir())
        return [file.replace(folder / file.name).name for file in files]


def _translate(module: nn.Module, example: Tensor) -> Any:
    for chatty in ("onnxscript", "onnx_ir", "torch.onnx"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return torch.onnx.export(
                module,
                (example,),
                input_names=["input"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"torch can't write this task as ONNX: {reason} Try export_format=pt2."
        ) from error


def _check(module: nn.Module, example: Tensor, path: Path) -> None:
    largest = 0.0
    for size in CHECKED_BATCH_SIZES:
        inputs = example[[0] * size]
        if inputs.is_floating_point():
            noise = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(size))
            inputs = inputs + noise.to(inputs)
        expected: list[Any] = []
        map_leaves(expected.append, module(inputs))
        tensors = [each.double() for each in expected if isinstance(each, Tensor)]
        for own, other in zip(tensors, _run(path, inputs), strict=True):
            if own.shape != other.shape or not _is_close(own, other):
                raise UsageError(
                    "onnxruntime gives other results than the task, so no file was kept. Does "
                    "the task draw random numbers in eval mode? Try export_format=pt2."
                )
            largest = max([largest, *(own - other).abs().flatten().tolist()])
    log.info("onnxruntime gives the task's results, to within %.1e.", largest)


def _is_close(own: Tensor, other: Tensor) -> bool:
    scale = float(own.nan_to_num(0, 0, 0).abs().max()) if own.numel() else 0
    return torch.allclose(own, other, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def _run(path: Path, inputs: Tensor) -> list[Tensor]:
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = session.run(None, {"input": inputs.numpy()})
    except Exception as error:  # onnxruntime's errors share no base class
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"onnxruntime can't run the export, so no file was kept: {reason} "
            "Try export_format=pt2."
        ) from error
    return [torch.as_tensor(each).double() for each in outputs]
