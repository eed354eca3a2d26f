"""Settings that change when a run is continued: which may, and how that is recorded."""

import logging
import re

from torchbed.app.config.compare import Differences, differences
from torchbed.app.config.roles import KEEP_THE_RUN, Roles
from torchbed.app.config.stored import refuse_change
from torchbed.app.config.values import GROUPS, Config
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, is_below, lookup
from torchbed.utils.roles import DECIDES_SCORES, Role
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)


def refuse_fixed(earlier: Config, config: Config, is_branch: bool) -> None:
    roles, changed = Roles(config), differences(earlier, config)
    targets = [key for key in changed if re.fullmatch(r"model\.\w*scheduler\w*\._target_", key)]
    new_schedulers = [key.removesuffix("._target_") for key in targets]
    if new_schedulers and not is_branch:
        raise UsageError(
            f"Another {new_schedulers[0]} can't replace the run's in its own folder. To branch "
            "from here with the optimizer's state, add hydra.run.dir=NEW_FOLDER."
        )
    for key, (old, new) in changed.items():
        if is_below(key, new_schedulers):
            continue
        if key.startswith("callbacks."):
            callback = ".".join(key.split(".")[:2])
            is_added, is_dropped = not lookup(earlier, callback), not lookup(config, callback)
            if is_added or (is_dropped and roles.has(key, DECIDES_SCORES)):
                continue  # its scores come and go with it
        if reason := roles.why_fixed(key):
            raise refuse_change(key, old, new, reason)


def warn_of_lost_ties(composed: Config, earlier: Config, config: Config) -> None:
    """A stored config has no interpolations, so a key that was `${other}` doesn't follow it."""
    changed = changed_settings(earlier, config)
    for key, written in flatten(composed).items():
        for source in changed:
            if f"${{{source}}}" in str(written) and key not in changed and "." in key:
                log.warning(
                    "%s followed %s at the start, but stays %s. Type it too, if it should change.",
                    printable(key),
                    source,
                    printable(show(lookup(config, key))),
                )


def changed_settings(earlier: Config, config: Config) -> Differences:
    """The differences that can change a result."""
    roles, groups = Roles(config), tuple(f"{group}." for group in GROUPS)
    return {
        key: values
        for key, values in differences(earlier, config).items()
        if key.startswith(groups) and not roles.has(key, Role.LABEL, *KEEP_THE_RUN)
    }


def refuse_too_late(changed: Differences, config: Config, limit: str, step: int) -> None:
    """For a run with no update left, whose results would pass for those of the new values."""
    roles = Roles(config)
    for key, (_, new) in changed.items():
        if roles.has(key, Role.TUNABLE):
            raise UsageError(
                f"{key}={show(new)} would change nothing: {limit} ended training at step {step}. "
                "Raise that limit or its patience, or use eval.py to evaluate."
            )
    if limit not in changed and any(roles.has(key, Role.LIMIT) for key in changed):
        log.warning("%s ended training at step %d, so the new limit adds no update.", limit, step)


def warn_of_old_scores(changed: Differences, config: Config) -> None:
    """For a run that ranks its checkpoints: the data that it scores may be other data now."""
    roles = Roles(config)
    keys = [key for key in changed if key.startswith("data.") and roles.has(key, Role.SCORING)]
    keys = [key for key in keys if not key.startswith("data.test")]
    if keys:
        log.warning(
            "%s has changed. If the validation data has too, earlier scores aren't comparable: to "
            "keep the final weights, set the checkpoints' save_top_k=0 and drop early stopping.",
            printable(keys[0]),
        )


def record_changes(changed: Differences, config: Config, step: int, has_schedule: bool) -> None:
    """Lists the old values under `changes`, so that reports don't pool the run with others."""
    roles = Roles(config)
    if not has_schedule:  # an extended run then equals one that was long from the start
        changed = {key: values for key, values in changed.items() if not roles.has(key, Role.LIMIT)}
    if before := " ".join(f"{key}={show(old)}" for key, (old, _) in changed.items()):
        config["changes"] = [*config.get("changes", ()), f"{before} until step {step}"]
