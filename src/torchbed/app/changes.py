"""Settings that change when a run resumes: which may, and how that is recorded."""

import logging
import re

from torchbed.app.compare import Differences, differences
from torchbed.app.compose import GROUPS
from torchbed.app.roles import KEEP_THE_RUN, Roles
from torchbed.app.version import Version
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config, flatten, is_below, lookup
from torchbed.utils.roles import DECIDES_SCORES, Role
from torchbed.utils.runs import Run
from torchbed.utils.text import show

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
        if key.startswith("callbacks."):
            callback = ".".join(key.split(".")[:2])
            is_added, is_dropped = not lookup(earlier, callback), not lookup(config, callback)
            if is_added or (is_dropped and roles.has(key, DECIDES_SCORES)):
                continue  # Its scores come and go with it.
        if not is_below(key, new_schedulers) and (reason := roles.why_fixed(key)):
            raise cannot_change(key, old, new, reason)


def cannot_change(key: str, old: object, new: object, reason: str) -> UsageError:
    return UsageError(
        f"{key}={show(new)} can't replace the run's {show(old)}: {reason}. "
        "Leave it out, or start a new run with weights_path instead of ckpt_path."
    )


def warn_of_stale_interpolations(run: Run, earlier: Config, config: Config) -> None:
    """A stored config has no interpolations, so a key that was `${other}` doesn't follow it."""
    changed = changed_settings(earlier, config)
    for key, written in flatten(run.read(".hydra/config.yaml")).items():
        for source in changed:
            if f"${{{source}}}" in str(written) and key not in changed and "." in key:
                log.warning(
                    "%s followed %s at the start, but stays %s. Type it too, if it should change.",
                    *(key, source, show(lookup(config, key))),
                )


def changed_settings(earlier: Config, config: Config) -> Differences:
    """Returns the differences that can change a result."""
    roles = Roles(config)
    return {
        key: values
        for key, values in differences(earlier, config).items()
        if "." in key and is_below(key, GROUPS) and not roles.has(key, Role.LABEL, *KEEP_THE_RUN)
    }


def refuse_too_late(changed: Differences, roles: Roles, limit: str, step: int) -> None:
    """For a run with no update left, whose results would pass for those of the new values."""
    for key, (_, new) in changed.items():
        if roles.has(key, Role.TUNABLE):
            raise UsageError(
                f"{key}={show(new)} would change nothing: {limit} ended training at step {step}. "
                "Raise that limit or its patience, or use eval.py to evaluate."
            )
    if limit not in changed and any(roles.has(key, Role.LIMIT) for key in changed):
        log.warning("%s ended training at step %d, so the new limit adds no update.", limit, step)


def changes_validation(changed: Differences, roles: Roles, then: Version, now: Version) -> bool:
    """Whether a resumed run validates on other samples, or sees them otherwise."""
    keys = [x for x in changed if re.match(r"data\.(?!test)", x) and roles.has(x, Role.SCORING)]
    # A path counts by what it holds, since it may merely have moved.
    keys = [key for key in keys if key not in then.files or key not in now.files]
    of_data = then.changed_data(now)
    if "val" not in now.places:  # No `Splitter` has seen its samples, so any file may hold them.
        keys += [x for x in of_data if re.match(r"data\.(?!test|train)", x)]
    return bool(keys) or "the val split" in of_data or "trainer.limit_val_batches" in changed
