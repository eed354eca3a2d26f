"""The root of the object graph for `eval.py`."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from torchbed.app.experiment import Experiment, enabled
from torchbed.app.run.plan import Plan
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import Positive
from torchbed.utils.monitor import describe_drift
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, run_folder_of

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Evaluation(Experiment):
    mode: Literal["test", "validate", "predict", "export"]
    input: Annotated[str | None, Role.INPUT_PATH]
    export_format: Literal["pt2", "onnx"] = "pt2"
    export_shape: list[Positive] | None = None

    def run(self, plan: Plan) -> dict[str, Any]:
        from torchbed.engine import checkpoints

        if self.input and self.mode != "predict":
            raise UsageError(f"input={self.input} goes with mode=predict.")
        if (self.export_format != "pt2" or self.export_shape) and self.mode != "export":
            raise UsageError("export_format and export_shape go with mode=export.")
        assert plan.checkpoint
        saved = checkpoints.read(plan.checkpoint, lazily=True)
        result = {"mode": self.mode, "global_step": saved["global_step"]}
        if self.mode == "predict":
            from torchbed.app.predict import predict

            return result | predict(self.trainer, self.model, self.data, plan, saved["spec"])
        if self.mode == "export":
            from torchbed.app.export import export

            return result | export(self.model, plan, self.export_format, self.export_shape)
        score = self.trainer.test if self.mode == "test" else self.trainer.validate
        callbacks = enabled(self.callbacks)
        metrics = score(self.model, self.data, plan.checkpoint, callbacks, plan.folder)
        _compare_with_run(plan.checkpoint, saved["global_step"], metrics)
        return result | {"metrics": metrics}


def _compare_with_run(checkpoint: Path, step: int, metrics: dict[str, float]) -> None:
    with suppress(UsageError):  # the checkpoint is all that an evaluation needs
        folder = run_folder_of(checkpoint)
        reported = Run(folder).result if folder else {}
        drift = describe_drift(reported.get("metrics", {}), metrics)
        if drift and reported.get("best_step") == step:
            log.warning("Settings, data, code or hardware differ from the run's: %s", drift)
