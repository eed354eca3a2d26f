"""The root of the object graph for `eval.py mode=export`. It imports torch only when it runs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torchbed.app.evaluation import Evaluation
from torchbed.app.plan import Plan
from torchbed.utils.hints import Positive


@dataclass(kw_only=True)
class Export(Evaluation):
    mode: Literal["export"]  # type: ignore[assignment]
    export_format: Literal["pt2", "onnx"] = "pt2"
    export_shape: list[Positive] | None = None

    needs_data: ClassVar[bool] = False

    def evaluate(self, plan: Plan, saved: dict[str, Any]) -> dict[str, Any]:
        from torchbed.extras.export.program import export

        return export(self.model, plan, self.export_format, self.export_shape)
