"""Compares an evaluation with the run that trained its weights."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchbed.app.changes import changed_settings
from torchbed.app.commands import short_path
from torchbed.app.drift import describe_changes
from torchbed.app.overrides import for_shell
from torchbed.app.plan import Plan
from torchbed.app.recorder import version_of
from torchbed.app.version import Version
from torchbed.callbacks.provenance import describe_machine
from torchbed.engine.checkpoints import Checkpoint
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.loggable import scalars_of
from torchbed.engine.metrics import of_stage
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import describe_drift
from torchbed.utils.nested import lookup
from torchbed.utils.runs import Run, run_folder_of
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

OF_MACHINE = ("hardware.device", "hardware.cpu_instructions", "processes", "threads")


class TrainedRun:
    """It needs only the checkpoint, and reads more from the run's folder if that is there."""

    def __init__(self, plan: Plan, saved: Checkpoint) -> None:
        assert plan.checkpoint and plan.earlier
        self.checkpoint, self.earlier, self.config = plan.checkpoint, plan.earlier, plan.config
        self.run = Run(run_folder_of(plan.checkpoint) or plan.checkpoint, missing_ok=True)
        self.step, progress = saved["global_step"], lookup(saved, "state.progress") or {}
        self.scores: dict[str, Any] = {}  # what the run measured for these very weights
        if progress.get("validated_step") == self.step:
            self.scores = of_stage("val", progress["metrics"])
        self.starts: list[dict[str, Any]] = []
        self.start_id: str | None = None  # It changes whenever the run goes on.
        self._version_now: Version | None = None
        with suppress(UsageError):
            if (result := self.run.result).get("best_step") == self.step:
                self.scores |= result.get("metrics", {})
            self.start_id = result.get("start_id")
            self.starts = self.run.starts

        recorded = lookup(saved, "state.callback/record.version")
        self.version = (
            Version.read(recorded) if recorded else Version.of_run(self.run, self.earlier)
        )
        self.present = self.version.present_code(self.config)
        self.changed_code = self.version.changed_code(self.present, also_updates=True)
        self.subject = f"{printable(list_some(self.changed_code, 6))} changed since the training"

    def warn_of_changed_code(self) -> None:
        if self.changed_code:
            log.warning("%s, so these weights may no longer do what they did.", self.subject)

    def check_changed_code(self, evaluator: Evaluator) -> None:
        """Refuses changed code, unless the run's own scores still come out through it."""
        if not self.changed_code:
            return
        stages = [x for x in ("val", "test") if of_stage(x, self.scores) and evaluator.has_stage(x)]
        scores = scalars_of(evaluator.run(stages[0])) if stages else {}
        if not scores.keys() & self.scores.keys():
            if not self.version.changed_code(self.present):  # Only the template was updated.
                return self.warn_of_changed_code()
            problem = "the run has no score of these weights to check them by."
        elif drift := describe_drift(self.scores, scores):
            problem = f"{drift} What differs: {self._differences(evaluator)}."
        else:
            log.info("%s, but the run's own %s scores still come out.", self.subject, stages[0])
            return
        raise UsageError(
            f"{self.subject}, and {problem}\n"
            f"  To go on with the run's code: {self._own_command()}\n"
            "  To go on with today's: add accept_changed_code=true"
        )

    def warn_of_drift(self, scores: dict[str, float], evaluator: Evaluator) -> None:
        changed = changed_settings(self.earlier, self.config)
        if any(key.startswith("data.test") for key in changed):  # That is another test set.
            scores = {name: x for name, x in scores.items() if not name.startswith("test/")}
        if drift := describe_drift(self.scores, scores):
            log.warning("The run's %s What differs: %s.", drift, self._differences(evaluator))

    def version_now(self, evaluator: Evaluator) -> Version:
        """Returns that of the code and the data which the evaluation runs on."""
        if not self._version_now:
            context, settings = evaluator.hooks.context, evaluator.runtime.settings
            self._version_now = version_of(context, self.config, settings)
            self._version_now.code = self.present.code
        return self._version_now

    def _differences(self, evaluator: Evaluator) -> str:
        context, now = evaluator.hooks.context, self.version_now(evaluator)
        found = describe_changes(self.earlier, self.config, self.version, now)
        found += self._changes_of_machine(describe_machine(context))
        unknown = "nothing that the run has recorded. Look for randomness, or files that it reads"
        return "; ".join(found) or unknown

    def _changes_of_machine(self, now: dict[str, Any]) -> Iterator[str]:
        for key in (*OF_MACHINE, *(f"packages.{name}" for name in now["packages"])):
            if (then := self.starts and lookup(self.starts[-1], key)) and then != lookup(now, key):
                yield printable(f"{key.rpartition('.')[2]} ({then}, now {lookup(now, key)})")

    def _own_command(self) -> str:
        """With the snapshot of the start that saved these weights."""
        starts = [x for x in self.starts if str(x.get("first_step")).isdecimal()]
        for start in [x for x in starts if int(x["first_step"]) < self.step][-1:]:
            script = self.run.folder / Path(str(start.get("source"))).name / "eval.py"
            if script.exists():
                typed = for_shell("ckpt_path", short_path(self.checkpoint))
                return f"python {shlex.quote(short_path(script))} {typed} and your other overrides"
        return "restore those files, since the run has no snapshot"
