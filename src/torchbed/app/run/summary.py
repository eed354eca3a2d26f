"""The lines with which a job ends: its scores, and the commands that come next."""

import logging
import os
import shlex

from torchbed.app.launch.outcome import Outcome
from torchbed.app.run.commands import short_path
from torchbed.app.run.plan import Plan
from torchbed.utils.monitor import without_matrices
from torchbed.utils.terminal import log_table
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def log_summary(plan: Plan, outcome: Outcome) -> None:
    if outcome.status in ("failed", "pruned"):
        return
    if metrics := outcome.result.get("metrics"):
        shown = {name: metrics[name] for name in without_matrices(metrics)}
        rows = [(name, "nan" if x is None else f"{x:.4f}") for name, x in shown.items()]
        log_table(log, [("metric", "value"), *rows])
        if hidden := len(metrics) - len(shown):
            log.info("result.json also has %d entries of matrices.", hidden)
    for line in plan.next_steps(outcome):
        log.info("%s", line)
    folder = short_path(plan.folder)
    if outcome.status == "finished" and (plan.folder / "tensorboard").exists():
        log.info("Curves:   tensorboard --logdir %s", printable(shlex.quote(folder)))
    for name in outcome.result.get("files", ()):
        log.info("Wrote %s", printable(os.path.join(folder, name)))
