"""The root of the object graph for `train.py`. Its fields are the keys of `conf/train.yaml`.

Importing this file loads no torch, so that a typo among these keys is found at once.
"""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from torchbed.app.masking import stored_form
from torchbed.app.plan import Plan
from torchbed.app.targets import locate
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import Range
from torchbed.utils.roles import ACTS_AT_START, DECIDES_SCORES, Role

Seed = Annotated[int, Range(0, 2**63 - 1)]


@dataclass(kw_only=True)
class Experiment:
    model: Any
    data: Any
    trainer: Any
    callbacks: Annotated[dict[str, Any] | None, Role.SCORING] = None
    logger: Annotated[dict[str, Any] | None, Role.LABEL] = None
    paths: Annotated[dict[str, str], Role.NEUTRAL]
    name: Annotated[str | float, Role.LABEL]
    tags: Annotated[list[Any], Role.LABEL]
    seed: Annotated[Seed | None, Role.REPLICATE, ACTS_AT_START]
    test: Annotated[bool, Role.SCORING]
    ckpt_path: Annotated[str | None, Role.PATH]  # in a branch, its source, which may be gone
    weights_path: Annotated[str | None, Role.INPUT_PATH, Role.PRETRAINED, ACTS_AT_START]
    weights_prefix: Annotated[str | None, ACTS_AT_START] = None
    optimized_metric: Annotated[str | None, DECIDES_SCORES]
    trusted_targets: Annotated[list[str], Role.NEUTRAL]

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
        from torchbed.app.recorder import Recorder

        callbacks = enabled(self.callbacks)
        recorder = Recorder(plan, self.trainer, self.optimized_metric, callbacks.values())
        of_sweeper = {}
        if plan.job_callback:  # A sweeper's callback is no part of the run's config.
            kind = locate("hydra.sweeper.job_callback", plan.job_callback)
            of_sweeper[f"({kind.__name__.lower()})"] = kind(
                plan.folder, recorder.monitor, self.trainer
            )
        result = self.trainer.fit(
            self.model,
            self.data,
            callbacks={"record": recorder, **callbacks, **of_sweeper},
            loggers=enabled(self.logger),
            folder=plan.folder,
            seed=self.seed,
            ckpt_path=plan.checkpoint,
            weights_path=self.weights_path,
            weights_prefix=self.weights_prefix,
            test=self.test,
            config=stored_form(plan.config),
        )
        entries = {**asdict(result), **recorder.entries()}
        for callback in of_sweeper.values():
            entries |= callback.entries()
        return entries


def enabled(parts: dict[str, Any] | None) -> dict[str, Any]:
    return {name: part for name, part in (parts or {}).items() if part is not None}
