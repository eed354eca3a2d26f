"""The callback that keeps a run's folder current while it trains."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from torchbed import migrate
from torchbed.app import changes, drift, masking, record
from torchbed.app.commands import short_path
from torchbed.app.plan import Plan
from torchbed.app.roles import Roles
from torchbed.app.version import Version
from torchbed.data.fingerprint import of_splits
from torchbed.data.split_record import STAGES
from torchbed.engine import Callback, Context, Monitor
from torchbed.engine.data import SPLIT_REVISION, overrides
from torchbed.engine.distributed import Ranks
from torchbed.utils.files import write_text
from torchbed.utils.nested import Config
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, run_folder_of
from torchbed.utils.settings import Settings
from torchbed.utils.text import as_yaml, list_some, printable, show

log = logging.getLogger(__name__)


class Recorder(Callback):
    """Writes `config.yaml` once the set-up has succeeded, and `result.json` at every save."""

    monitor: Monitor

    def __init__(
        self, plan: Plan, settings: Settings, metric: str | None, others: Iterable[Callback]
    ) -> None:
        self.plan, self.settings = plan, settings
        self.monitor = Monitor(metric, key="optimized_metric", needs_mode=False)
        self._others = list(others)
        self.version: Version | None = None

    def entries(self) -> dict[str, Any]:
        """Returns what sweeps and reports rank by, and what they tell runs apart by."""
        modes = [each.mode for each in (*self._monitors_of_goal(), self.monitor)]
        mode = next((mode for mode in modes if self.monitor.name and mode != "auto"), None)
        return {"optimized_metric": self.monitor.name, "optimized_mode": mode, **self.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        return {"version": asdict(self.version)} if self.version else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version = Version.read(state["version"]) if "version" in state else None

    def on_setup(self, context: Context) -> None:
        self._follow_sweep()
        then, self.version = self.version, version_of(context, self.plan.config, self.settings)
        if weights := not self.plan.checkpoint and self.plan.config.get("weights_path"):
            self.version.note_weights(weights)
        if (earlier := self.plan.earlier) and context.progress.step:
            source = context.parent and run_folder_of(context.parent)
            then = then or Version.of_run(Run(source or self.plan.folder, missing_ok=True), earlier)
            self._note_version(earlier, then, self.version, context)
            self._note_changes(earlier, context)

    def on_fit_start(self, context: Context) -> None:
        if not context.is_main:
            return
        config = self.plan.config
        record.write_config(self.plan)
        write_text(self.plan.folder / "keys.yaml", as_yaml(Roles(config).describe()))
        if keys := masking.masked_values(config):
            log.info("Kept out of the run's files, as secret: %s.", ", ".join(keys))
        # The spec can't be masked: on resuming, it would differ from what `setup` returns.
        spec = str(context.task.spec)
        if found := {mask for text, mask in masking.masks_of(config).items() if text in spec}:
            log.warning(
                "The data's spec holds %s, and checkpoints store the spec unmasked. Before you "
                "share a run, leave that out of what your data's setup returns, and train anew.",
                ", ".join(found),
            )
        self.on_save(context)
        verb = f"Continuing at step {context.progress.step}" if context.parent else "Starting"
        log.info("%s in %s with seed %d.", verb, short_path(self.plan.folder), config["seed"])

    def on_save(self, context: Context) -> None:
        if context.is_main:
            step, epoch = context.progress.step, max(context.progress.epoch, 0)
            record.write_result(
                self.plan, "running", global_step=step, epoch=epoch, **self.entries()
            )

    def _note_version(self, earlier: Config, then: Version, now: Version, context: Context) -> None:
        config = self.plan.config
        changed = changes.changed_settings(earlier, config)
        context.has_new_validation |= changes.changes_validation(changed, Roles(config), then, now)
        context.has_new_code = bool(then.changed_code(now))
        context.changes += drift.describe_changes(earlier, config, then, now)
        if found := then.changed_code(now) + then.changed_data(now):
            log.warning(
                "%s changed since the checkpoint, so reports will keep this run apart.",
                printable(list_some(found, 6)),
            )
        now.after(then)

    def _note_changes(self, earlier: dict[str, Any], context: Context) -> None:
        """Lists the old values under `changes`, so that reports don't pool the run with others."""
        config, progress = self.plan.config, context.progress
        changed, roles = changes.changed_settings(earlier, config), Roles(config)
        if context.has_new_validation or any(key.startswith("callbacks.") for key in changed):
            progress = replace(progress, stop_requests=[])  # A new patience may withdraw them.
        if limit := progress.ended_by(self.settings, progress.seconds):
            changes.refuse_too_late(changed, roles, limit, progress.step)
        # Without a schedule, an extended run equals one that was long from the start.
        keys = [key for key in changed if context.schedulers or not roles.has(key, Role.LIMIT)]
        if before := " ".join(f"{key}={show(changed[key][0])}" for key in keys):
            config["changes"] = [*config.get("changes", ()), f"{before} until step {progress.step}"]
        context.config.update(masking.stored_form(config))

    def _monitors_of_goal(self) -> list[Monitor]:
        return [
            x.monitor for x in self._others if x.monitor and x.monitor.name == self.monitor.name
        ]

    def _follow_sweep(self) -> None:
        """A job ranks as the sweep's earlier jobs did, unless its config states a mode."""
        name, sweep, monitors = (
            str(self.monitor.name),
            self.plan.folder.parent,
            self._monitors_of_goal(),
        )
        if (sweep / "multirun.yaml").exists() and all(each.mode == "auto" for each in monitors):
            results = (Run(path.parent).result for path in sweep.glob("*/result.json"))
            if mode := migrate.sweep_mode(name, results):
                log.warning("This sweep has ranked %s with mode=%s, and goes on so.", name, mode)
                for monitor in monitors:
                    monitor.mode = mode


def version_of(context: Context, config: Config, settings: Settings) -> Version:
    """Of a task and data that are set up. All ranks get the main one's."""
    data, split = context.data, context.data.split_record
    # A config need not name each class, since code may choose one by itself.
    version = Version.now(config, {type(part).__module__ for part in context.task.modules()})
    version.samples = dict(split.get("contents", {}))
    version.places, version.follows_seed = split.get("places", {}), data.follows_seed
    version.shared = split.get("shared", {})
    # Data with a state differs from start to start, and a share with the number of ranks.
    if not (overrides(data, "state_dict") or data.sharded):
        version.samples |= of_splits(data, [x for x in STAGES if x not in version.samples])
    limits = settings.limit_val_batches, settings.limit_test_batches
    is_limited = any(limit and repr(limit) != "1.0" for limit in limits)
    revision = split.get("revision", SPLIT_REVISION)
    version.split_revision = revision if is_limited else split.get("first_revision", 1)
    return Ranks().broadcast_object(version)
