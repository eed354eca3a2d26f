import logging
from collections.abc import Iterable
from typing import Any

from torchbed.app.changes import note_changes
from torchbed.app.plan import Plan
from torchbed.app.summary import short
from torchbed.engine import Callback, Context
from torchbed.utils.monitor import Monitor, infer_mode
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


class Record(Callback):
    """Writes `config.yaml` once the set-up has succeeded, and keeps `result.json` current."""

    monitor: Monitor

    def __init__(
        self, plan: Plan, optimized_metric: str | None, others: Iterable[Callback]
    ) -> None:
        self.plan, self.others = plan, list(others)
        # Only its name is of use here, so any mode will do.
        mode: Any = "auto" if optimized_metric == "auto" else "min"
        self.monitor = Monitor(optimized_metric, mode, key="optimized_metric")

    def goal(self) -> dict[str, Any]:
        """What sweeps and reports rank by."""
        name = self.monitor.name
        modes = [c.monitor.mode for c in self.others if c.monitor and c.monitor.name == name]
        mode = next((mode for mode in modes if mode != "auto"), name and infer_mode(name))
        return {"optimized_metric": name, "optimized_mode": mode}

    def on_setup(self, context: Context) -> None:
        if self.plan.earlier and context.progress.step:
            note_changes(self.plan.earlier, self.plan.config, context.progress)

    def on_fit_start(self, context: Context) -> None:
        if context.is_main:
            self.plan.write_config()
            self.on_save(context)
            verb = f"Continuing at step {context.progress.step}" if context.parent else "Starting"
            where = printable(short(self.plan.folder))
            log.info("%s in %s with seed %d.\n", verb, where, self.plan.config["seed"])

    def on_save(self, context: Context) -> None:
        if context.is_main:
            step, epoch = context.progress.step, max(context.progress.epoch, 0)
            self.plan.write_result("running", global_step=step, epoch=epoch, **self.goal())
