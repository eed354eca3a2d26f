"""The lines with which a job ends: its scores, and the commands that come next."""

import logging
import os
import shlex
import sys
from pathlib import Path

from torchbed.app.outcome import Outcome
from torchbed.app.overrides import for_shell
from torchbed.app.plan import Plan
from torchbed.app.trust import wider_trust
from torchbed.utils.text import format_table, printable

log = logging.getLogger(__name__)


def sum_up(plan: Plan, outcome: Outcome) -> None:
    folder, is_training = short(plan.folder), not plan.config.get("mode")
    if outcome.status == "interrupted" and is_training:
        command = f"{program('train')} {_run_arguments(plan)}"
        log.info("Interrupted. To continue:\n  %s", printable(command))
    if outcome.status != "finished":
        return
    if metrics := outcome.result.get("metrics"):
        rows = [(name, "nan" if x is None else f"{x:.4f}") for name, x in metrics.items()]
        log.info("\n%s\n", format_table([("metric", "value"), *rows]))
    if is_training:
        steps = outcome.result["best_step"], outcome.result["global_step"]
        log.info("Scores of the weights at step %d of %d.", *steps)
        log.info("Evaluate: %s %s", program("eval"), printable(_run_arguments(plan)))
    if (plan.folder / "tensorboard").exists():
        log.info("Curves:   tensorboard --logdir %s", printable(shlex.quote(folder)))
    for name in outcome.result.get("files", ()):
        log.info("Wrote %s", printable(os.path.join(folder, name)))


def _run_arguments(plan: Plan) -> str:
    """The run, and the trust that its own targets need."""
    trusted = wider_trust(plan.config, plan.config["trusted_targets"])
    return " ".join(filter(None, [for_shell("ckpt_path", short(plan.folder)), trusted]))


def short(folder: Path) -> str:
    return str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)


def program(name: str) -> str:
    script = Path(sys.argv[0]).with_name(f"{name}.py")
    is_script = sys.argv[0].endswith(".py") and script.exists()
    return f"python {shlex.quote(short(script))}" if is_script else f"torchbed-{name}"
