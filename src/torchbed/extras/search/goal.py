"""What a search optimizes, and in which direction."""

import logging
from typing import Any

from omegaconf import DictConfig, OmegaConf

from torchbed.app.targets import locate
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import direction_of

log = logging.getLogger(__name__)

AUTO = "auto"


def direction_for(config: DictConfig, metric: str, asked: str | None, stored: list[str]) -> str:
    """`stored` is the study's direction and metric, if it has begun.

    For "auto" this is a guess, until the first trial has shown which metric that stands for.
    """
    known = stored[0][:3] if stored[1:] == [metric] else None
    if metric == AUTO:
        return asked or f"{known or 'max'}imize"
    mode = OmegaConf.select(config, "callbacks.model_checkpoint.mode")
    watched = OmegaConf.select(config, "callbacks.model_checkpoint.monitor")
    mode = mode if watched == metric and mode != AUTO else known or _mode_of(config, metric)
    if not (asked or mode):
        raise UsageError(f"Set hydra.sweeper.direction for optimized_metric={metric}.")
    warn_if_against(asked, mode, metric)
    return asked or f"{mode}imize"


def warn_if_against(asked: str | None, mode: str | None, metric: str) -> None:
    if asked and mode and not asked.startswith(mode):
        log.warning("The search will %s %s, as asked.", asked, metric)


def check_auto(result: dict[str, Any], earlier: str | None) -> None:
    """`earlier` is the metric that "auto" stood for in the trials so far."""
    if not (metric := result.get("optimized_metric")):
        raise UsageError(
            "optimized_metric=auto finds no val/acc or val/loss to search by. Name a metric, such "
            "as optimized_metric=train/loss."
        )
    if earlier not in (None, metric):
        raise UsageError(
            f"optimized_metric=auto stands for {earlier} in some trials and for {metric} in "
            "others. Name one that all have, and search in a new folder."
        )


def _mode_of(config: DictConfig, metric: str) -> str | None:
    """As the trainer will find it."""
    key = f"model.metrics.{metric.rpartition('/')[2]}._target_"
    target = OmegaConf.select(config, key)
    is_higher = getattr(locate(key, target), "higher_is_better", None) if target else None
    return direction_of(metric, {} if is_higher is None else {metric: is_higher})[0]
