"""One fit from end to end: resume, train, and score the best weights."""

import logging
from dataclasses import dataclass
from typing import Any

from torchbed.engine import checkpoint, preflight
from torchbed.engine.journal import scalars_of
from torchbed.engine.loop import Loop
from torchbed.utils.errors import Interrupted
from torchbed.utils.monitor import describe_drift
from torchbed.utils.runs import checkpoint_path, run_folder_of

log = logging.getLogger(__name__)


@dataclass
class Result:
    metrics: dict[str, float]  # of the best checkpoint
    global_step: int
    epoch: int
    best_step: int
    seed: int


def run_loop(loop: Loop, resumed: checkpoint.Checkpoint | None, test: bool) -> Result:
    context, journal = loop.context, loop.journal
    source = context.parent and run_folder_of(context.parent)
    if resumed:
        loop.state.load(resumed)
        preflight.check_limits(loop)
        loop.unsaved = source != context.folder or resumed["config"] != context.config
    context.steps_per_epoch = loop.cursor.steps_per_epoch
    context.task.train()
    loop.hooks.call("on_setup")
    preflight.check_before_training(loop, test)
    try:
        loop.state.seed_ranks(resumed)
        journal.start(source)
        loop.hooks.call("on_fit_start")
        loop.state.seed_ranks(resumed)  # what a start draws must not shift the training
        if resumed:
            context.row.clear()
            loop.save()  # so that a branch, or a changed config, stands on its own
        elif loop.settings.validate_on_start:
            journal.record(loop.validate())
        journal.write_row()
        with loop.profiler.running(context.folder):
            loop.train()
        result = _conclude(loop, test)
    except BaseException as error:
        journal.finish("interrupted" if isinstance(error, Interrupted) else "failed", {})
        raise
    journal.finish("finished", result.metrics)
    return result


def _conclude(loop: Loop, test: bool) -> Result:
    """Scores the final weights, then the best. A continued run forgets all of this."""
    context, progress, journal = loop.context, loop.progress, loop.journal
    if not progress.epoch_done and progress.step_in_epoch:
        journal.record(journal.epoch_values())
    if progress.validated_step != progress.step:
        context.metrics = _of_stage("train", context.metrics)
        journal.record(loop.validate())
    loop.hooks.call("on_fit_end")
    journal.write_row()
    metrics = _of_stage("train", context.metrics) | _of_stage("val", context.metrics)
    weights, best_step, logged_then = _best(loop)
    if best_step != progress.step:
        metrics = _of_stage("train", logged_then) | scalars_of(loop.evaluator.run("val", weights))
        if context.parent and (drift := describe_drift(_of_stage("val", logged_then), metrics)):
            log.warning("The best checkpoint was chosen under other settings or code: %s", drift)
    if test:
        values = loop.evaluator.run("test", weights)
        metrics.update(scalars_of(values))
        journal.record(values)
        journal.write_row()
    return Result(metrics, progress.step, max(progress.epoch, 0), best_step, loop.state.seed)


def _of_stage(stage: str, metrics: dict[str, float]) -> dict[str, float]:
    return {n: x for n, x in metrics.items() if n.startswith(f"{stage}/") and n[-5:] != "_step"}


def _best(loop: Loop) -> tuple[dict[str, Any], int, dict[str, float]]:
    """The weights, step and metrics of the best checkpoint, which the main rank reads for all."""
    context, found = loop.context, None
    if loop.runtime.is_main and context.best_path:
        best = checkpoint.read(context.best_path)
        found = best["state_dict"], best["global_step"], best["state"]["progress"]["metrics"]
    elif loop.runtime.is_main and context.folder:  # from a start that still monitored something
        checkpoint_path(context.folder, "best").unlink(missing_ok=True)
    return loop.runtime.gather(found)[0] or (
        loop.hooks.evaluation_weights(),
        loop.progress.step,
        {},
    )
