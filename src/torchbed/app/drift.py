"""What has changed since a run, and what that means for its scores."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torchbed.app.changes import changed_settings
from torchbed.app.version import Version
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config
from torchbed.utils.runs import Run
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)


def describe_changes(earlier: Config, config: Config, then: Version, now: Version) -> list[str]:
    """Names the settings, the code and the data that differ."""
    keys = [key for key in changed_settings(earlier, config) if not key.startswith("callbacks.")]
    code = then.changed_code(now, also_updates=True)
    code += ["torchbed's core"] * (then.core != now.core)
    found = {"settings": keys, "code": code, "data": then.changed_data(now)}
    return [f"the {kind} ({printable(list_some(x, 6))})" for kind, x in found.items() if x]


def warn_of_old_results(folders: Iterable[Path]) -> None:
    """For finished runs that a command is about to take as they are."""
    changed: dict[str, None] = {}
    seen, count = dict[str, list[str]](), 0
    for run in (Run(folder, missing_ok=True) for folder in folders):
        with suppress(UsageError):  # Whoever needs a damaged run reports it.
            if (result := run.result).get("status") == "finished":
                # Jobs with one version share the answer, which saves reading their configs.
                if (key := repr(result.get("version") or run)) not in seen:
                    then = Version.of_run(run, config := run.config)
                    now = Version.now(config, then.modules)
                    seen[key] = then.changed_code(now) + then.changed_data(now)
                changed |= dict.fromkeys(seen[key])
                count += bool(seen[key])
    if changed:
        log.warning(
            "%d finished run(s) here ran other code or data: %s changed since. They aren't run "
            "again, and reports keep them apart. To repeat them, choose another folder.",
            *(count, printable(list_some([*changed], 6))),
        )
