"""`torchbed.load`: a run's task with its best weights."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from torchbed import extras
from torchbed.app import yaml_source
from torchbed.app.checks import check_targets
from torchbed.app.compose import absolute, compose
from torchbed.app.evaluation import EvaluationPlan
from torchbed.app.graph import build
from torchbed.app.overrides import key_of, prepare, quote
from torchbed.app.trained_run import TrainedRun
from torchbed.engine import Task, UsageError, checkpoints, rng
from torchbed.engine.runtime import set_precision
from torchbed.engine.trainer import set_up_task
from torchbed.engine.weights import load_trained
from torchbed.utils.nested import is_below

log = logging.getLogger(__name__)


class _LoadingPlan(EvaluationPlan):
    def needs_data(self) -> bool:
        return False


def load(
    run: str | os.PathLike[str], device: str | torch.device = "cpu", overrides: Sequence[str] = ()
) -> Task:
    """The task of a run's folder or of a checkpoint, in eval mode. It reads no training data.

    `overrides` are those of `eval.py`, such as "trusted_targets=[torchbed,torch.optim,mine]".
    """
    typed = [overrides] if isinstance(overrides, str) else overrides
    if not isinstance(typed, list | tuple) or not all(isinstance(each, str) for each in typed):
        raise UsageError('Give overrides as on the command line: ["model.net.dropout=0"]')
    for override in typed:
        if key_of(override) in ("ckpt_path", "mode", "input"):
            raise UsageError(f"{override} is for eval.py. Leave it out.")
        if is_below(key_of(override), ["data"]):
            log.warning(
                "%s has no effect: the task keeps the spec that it was trained on.", override
            )
    typed = [f"ckpt_path={quote(absolute(os.fspath(run)))}", "mode=predict", *typed]
    with yaml_source.config_loader() as loader:
        composed = compose(loader, "eval", prepare(typed, loader))
    plan = _LoadingPlan(composed, composed.hydra, Path())
    assert plan.checkpoint
    saved = checkpoints.read_trained(plan.checkpoint, lazily=True)

    graph = plan.graph_to_build()
    check_targets(graph)
    with rng.isolated(saved["seed"]):
        experiment = build(graph)
    TrainedRun(plan, saved).warn_of_changed_code()
    task = experiment.model
    set_up_task(task, saved["spec"], saved["seed"])
    set_precision(task, torch.float64 if experiment.trainer.precision == 64 else None)
    extras.notify("before_placing", task, experiment.trainer, saved["seed"])
    extras.notify("after_loading", task, list(saved["state_dict"]))
    load_trained(task, saved)
    return task.to(device).eval()
