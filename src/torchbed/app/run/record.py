"""The callback that keeps a run's folder current while it trains."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torchbed import migrate
from torchbed.app.config.masking import say_what_is_masked, stored_form, warn_of_secrets_in
from torchbed.app.run import changes
from torchbed.app.run.commands import short_path
from torchbed.app.run.plan import Plan
from torchbed.engine import Callback, Context, Monitor
from torchbed.utils.runs import Run
from torchbed.utils.settings import Settings
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


class Record(Callback):
    """Writes `config.yaml` once the set-up has succeeded, and `result.json` at every save."""

    monitor: Monitor

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        optimized_metric: str | None,
        others: Iterable[Callback],
    ) -> None:
        self.plan, self.settings, self.others = plan, settings, list(others)
        self.monitor = Monitor(optimized_metric, key="optimized_metric", needs_mode=False)

    def goal(self) -> dict[str, Any]:
        """What sweeps and reports rank by."""
        name = self.monitor.name
        modes = [c.monitor.mode for c in self.others if c.monitor and c.monitor.name == name]
        mode = next((mode for mode in [*modes, self.monitor.mode] if name and mode != "auto"), None)
        return {"optimized_metric": name, "optimized_mode": mode}

    def on_setup(self, context: Context) -> None:
        self._follow_sweep()
        config, progress = self.plan.config, context.progress
        if not (self.plan.earlier and progress.step):
            return
        changed = changes.changed_settings(self.plan.earlier, config)
        if any(key.startswith("callbacks.") for key in changed):
            progress = replace(progress, stop_requests=[])  # a new patience may withdraw them
        if limit := progress.ended_by(self.settings, progress.seconds):
            changes.refuse_too_late(changed, config, limit, progress.step)
        if any(each.monitor and each.monitor.name for each in self.others):
            changes.warn_of_old_scores(changed, config)
        changes.record_changes(changed, config, progress.step, bool(context.schedulers))
        context.config.update(stored_form(config))

    def _follow_sweep(self) -> None:
        """A job ranks as the sweep's earlier jobs did, unless its config states a mode."""
        name, sweep = str(self.monitor.name), self.plan.folder.parent
        monitors = [c.monitor for c in self.others if c.monitor and c.monitor.name == name]
        if not (sweep / "multirun.yaml").exists() or any(x.mode != "auto" for x in monitors):
            return
        results = (Run(path.parent).result for path in sweep.glob("*/result.json"))
        if mode := migrate.sweep_mode(name, results):
            log.warning("This sweep has ranked %s with mode=%s, and goes on so.", name, mode)
            for monitor in monitors:
                monitor.mode = mode

    def on_fit_start(self, context: Context) -> None:
        if context.is_main:
            self.plan.write_config()
            self.plan.write_keys()
            say_what_is_masked(self.plan.config)
            warn_of_secrets_in(context.task.spec, self.plan.config)
            self.on_save(context)
            verb = f"Continuing at step {context.progress.step}" if context.parent else "Starting"
            where = printable(short_path(self.plan.folder))
            log.info("%s in %s with seed %d.", verb, where, self.plan.config["seed"])

    def on_save(self, context: Context) -> None:
        if context.is_main:
            step, epoch = context.progress.step, max(context.progress.epoch, 0)
            self.plan.write_result("running", global_step=step, epoch=epoch, **self.goal())
