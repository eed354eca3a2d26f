"""Loads a release as its readers will, and compares it with the run."""

import math
from pathlib import Path
from typing import Any

from torchbed.app import yaml_source
from torchbed.app.commands import as_override
from torchbed.app.compose import compose
from torchbed.app.evaluation import EvaluationPlan
from torchbed.app.experiment import enabled
from torchbed.app.job import built
from torchbed.app.overrides import prepare
from torchbed.engine import UsageError
from torchbed.engine.loggable import scalars_of
from torchbed.utils.nested import Config

STAGES = ("val", "test")


def score(folder: Path, typed: list[str], restored: Config, stages: list[str]) -> dict[str, float]:
    """`restored` has the paths and secrets that the release lacks, and `typed` the user's own."""
    typed = [*(as_override(key, value) for key, value in restored.items()), *typed]
    typed += [as_override("ckpt_path", str(folder)), "trainer.devices=1"]
    with yaml_source.config_loader() as loader:
        composed = compose(loader, "eval", prepare(typed, loader))
    plan, scores = EvaluationPlan(composed, composed.hydra, folder), dict[str, float]()
    with built(plan) as root:
        arguments = root.model, root.data, plan.checkpoint, enabled(root.callbacks)
        with root.trainer.restoring(*arguments) as evaluator:
            for stage in stages:
                scores |= scalars_of(evaluator.require_split(stage, or_callbacks=True).run(stage))
    return scores


def refuse_other_scores(then: dict[str, Any], now: dict[str, float], tolerance: float) -> None:
    for name, score in then.items():
        before, after = math.nan if score is None else score, now[name]
        is_same = math.isclose(before, after, rel_tol=tolerance, abs_tol=1e-9)
        if not (is_same or not (math.isfinite(before) or math.isfinite(after))):
            raise UsageError(
                f"The run's {name} was {before:.6g}, but the release gives {after:.6g}, so nothing "
                "was written. `eval.py mode=validate` or `mode=test` says what has changed. If it "
                "is only the hardware's rounding, raise release_tolerance."
            )
