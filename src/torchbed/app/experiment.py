"""The root of the object graph. It imports no torch, so its signature is checked at once."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from torchbed.app.plan import Plan
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import Range


@dataclass(kw_only=True)
class Experiment:
    model: Any
    data: Any
    trainer: Any
    callbacks: dict[str, Any] | None = None
    logger: dict[str, Any] | None = None
    paths: dict[str, str]
    name: str | float
    tags: list[Any]
    seed: Annotated[int, Range(0, 2**63 - 1)] | None
    test: bool
    ckpt_path: str | None
    weights_path: str | None
    optimized_metric: str | None
    trusted_targets: list[str]

    def __post_init__(self) -> None:
        from torchbed.engine import Data, Task

        if not isinstance(self.model, Task):
            raise UsageError(
                "model is no Task. For a plain nn.Module: model=classifier model.net..."
            )
        if not isinstance(self.data, Data):
            raise UsageError("data is no Data. For a plain Dataset: data=custom data.train...")

    def run(self, plan: Plan) -> dict[str, Any]:
        """Returns the entries for `result.json`."""
        from torchbed.app.record import Record

        callbacks = _present(self.callbacks)
        record = Record(plan, self.optimized_metric, callbacks.values())
        result = self.trainer.fit(
            self.model,
            self.data,
            callbacks={"record": record, **callbacks},
            loggers=_present(self.logger),
            folder=plan.folder,
            seed=self.seed,
            ckpt_path=plan.checkpoint,
            weights_path=self.weights_path,
            test=self.test,
            config=plan.config,
        )
        return {**asdict(result), **record.goal()}


def _present(parts: dict[str, Any] | None) -> dict[str, Any]:
    return {name: part for name, part in (parts or {}).items() if part is not None}
