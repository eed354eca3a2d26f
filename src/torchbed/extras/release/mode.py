"""The root of the object graph for `eval.py mode=release`. It imports torch only when it runs."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torchbed.app.evaluation import Evaluation
from torchbed.app.plan import Plan
from torchbed.utils.hints import Fraction


@dataclass(kw_only=True)
class Release(Evaluation):
    mode: Literal["release"]  # type: ignore[assignment]
    release_allow: list[str] = field(default_factory=list)
    release_tolerance: Fraction = 0.001

    needs_data: ClassVar[bool] = False  # The check builds the data from the release's own config.

    def evaluate(self, plan: Plan, saved: dict[str, Any]) -> dict[str, Any]:
        from torchbed.extras.release.writing import release

        return release(plan, saved, self.trained, self.release_allow, self.release_tolerance)
