"""The root of the object graph for `eval.py`."""

from dataclasses import dataclass
from typing import Any, Literal

from torchbed.app.experiment import Experiment
from torchbed.app.plan import Plan
from torchbed.utils.errors import UsageError


@dataclass(kw_only=True)
class Evaluation(Experiment):
    mode: Literal["test", "validate", "predict", "export"]
    input: str | None

    def run(self, plan: Plan) -> dict[str, Any]:
        from torchbed.engine import checkpoint

        if self.input and self.mode != "predict":
            raise UsageError(f"input={self.input} goes with mode=predict.")
        assert plan.checkpoint
        saved = checkpoint.read(plan.checkpoint)
        result = {"mode": self.mode, "global_step": saved["global_step"]}
        if self.mode == "predict":
            from torchbed.app.predict import predict

            return result | predict(self, plan, saved["spec"])
        if self.mode == "export":
            from torchbed.app.export import export

            return result | export(self.model, plan)
        score = self.trainer.test if self.mode == "test" else self.trainer.validate
        return result | {"metrics": score(self.model, self.data, plan.checkpoint)}
