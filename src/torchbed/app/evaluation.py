"""The root of the object graph for `eval.py`."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from torchbed.app.experiment import Experiment, enabled
from torchbed.app.run.plan import Plan
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import describe_drift
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, run_folder_of

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Evaluation(Experiment):
    """An extra adds a mode as a subclass, with an option in the group `mode` that names it."""

    mode: Literal["test", "validate", "predict"]
    input: Annotated[str | None, Role.INPUT_PATH]

    needs_data: ClassVar[bool] = True  # If not, no data is built, and one process does the work.

    def run(self, plan: Plan) -> dict[str, Any]:
        from torchbed.engine import checkpoints

        if self.input and self.mode != "predict":
            raise UsageError(f"input={self.input} goes with mode=predict.")
        assert plan.checkpoint
        saved = checkpoints.read(plan.checkpoint, lazily=True)
        return {
            "mode": self.mode,
            "global_step": saved["global_step"],
            **self.evaluate(plan, saved),
        }

    def evaluate(self, plan: Plan, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns the mode's entries for `result.json`. `saved` is the checkpoint."""
        if self.mode == "predict":
            from torchbed.app.predict import predict

            return predict(self.trainer, self.model, self.data, plan, saved["spec"])
        assert plan.checkpoint
        score = self.trainer.test if self.mode == "test" else self.trainer.validate
        callbacks = enabled(self.callbacks)
        metrics = score(self.model, self.data, plan.checkpoint, callbacks, plan.folder)
        _compare_with_run(plan.checkpoint, saved["global_step"], metrics)
        return {"metrics": metrics}


def _compare_with_run(checkpoint: Path, step: int, metrics: dict[str, float]) -> None:
    with suppress(UsageError):  # the checkpoint is all that an evaluation needs
        folder = run_folder_of(checkpoint)
        reported = Run(folder).result if folder else {}
        drift = describe_drift(reported.get("metrics", {}), metrics)
        if drift and reported.get("best_step") == step:
            log.warning("Settings, data, code or hardware differ from the run's: %s", drift)
