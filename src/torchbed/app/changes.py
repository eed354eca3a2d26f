"""Settings that change in mid-run: the results must not pass for those of the new values."""

import re
from collections.abc import Iterable

from torchbed.app.config import Config, differences
from torchbed.app.plan import HOW_LONG, WHERE
from torchbed.engine.contracts import Progress
from torchbed.utils.errors import UsageError
from torchbed.utils.text import show

_SHAPES_TRAINING = re.compile(r"(model|data|trainer|callbacks)\.")
_ALSO_ACTS_AFTERWARDS = re.compile(
    r"callbacks\.|model\.metrics|data\.(val|test|root|path)\b|trainer\.limit_test_batches"
)


def note_changes(earlier: Config, config: Config, progress: Progress) -> None:
    """Adds to the config's `changes`, or refuses a change that comes too late to act."""
    changed = {
        key: values
        for key, values in differences(earlier, config).items()
        if _SHAPES_TRAINING.match(key) and not WHERE.fullmatch(key)
    }
    # Only a schedule makes a run that was extended differ from one that was long from the start.
    has_schedule = config["model"].get("scheduler")
    noted = {key: x for key, x in changed.items() if has_schedule or not HOW_LONG.fullmatch(key)}
    for key, (_, new) in changed.items() if _has_ended(config, progress, changed) else ():
        if not HOW_LONG.fullmatch(key) and not _ALSO_ACTS_AFTERWARDS.match(key):
            raise UsageError(
                f"{key}={show(new)} would change nothing: training has ended, at step "
                f"{progress.step}. Raise its limit or patience, or use eval.py to evaluate."
            )
    if noted:
        before = " ".join(f"{key}={show(old)}" for key, (old, _) in noted.items())
        config["changes"] = [*config.get("changes", ()), f"{before} until step {progress.step}"]


def _has_ended(config: Config, progress: Progress, changed: Iterable[str]) -> bool:
    limits = config["trainer"]
    done = {"max_epochs": progress.full_epochs, "max_steps": progress.step}
    if any(0 < (limits.get(key) or 0) <= count for key, count in done.items()):
        return True
    is_stopped = progress.stop_requests and progress.full_epochs >= limits.get("min_epochs", 0)
    return bool(is_stopped) and not any(key.startswith("callbacks.") for key in changed)
