"""What a job leaves behind: `config.yaml`, `result.json`, and the last lines of its output."""

import logging
import shlex
from contextlib import suppress
from typing import Any

from torchbed.app import gate, masking
from torchbed.app.commands import program, retyping, short_path
from torchbed.app.compose import GROUPS, absolute
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import for_shell
from torchbed.app.plan import Plan
from torchbed.app.yaml_source import read_yaml
from torchbed.utils.errors import UsageError
from torchbed.utils.files import write_json, write_text
from torchbed.utils.links import own_folder
from torchbed.utils.monitor import without_matrices
from torchbed.utils.nested import is_below, lookup
from torchbed.utils.sources import find_config
from torchbed.utils.terminal import log_table
from torchbed.utils.text import as_yaml, redact

log = logging.getLogger(__name__)


def write_config(plan: Plan) -> None:
    write_text(plan.folder / "config.yaml", as_yaml(masking.stored_form(plan.config)))
    own_folder(plan.folder / ".hydra", keep="*.yaml")
    typed = lookup(plan.hydra, "overrides.task")
    files = {"config": plan.unresolved, "hydra": {"hydra": plan.hydra}, "overrides": typed}
    for name, content in files.items():
        # A run keeps those of its first start, but an evaluation replaces the one before it.
        if not (path := plan.folder / f".hydra/{name}.yaml").exists() or plan.config.get("mode"):
            write_text(path, redact(as_yaml(content), masking.masks_of(plan.config)))


def write_result(plan: Plan, status: str, **entries: Any) -> None:
    basics = {"status": status, "metrics": {}, "global_step": 0, "seed": plan.config["seed"]}
    write_json(plan.folder / "result.json", basics | entries | {"start_id": plan.start_id})


def has_started(plan: Plan) -> bool:
    """Whether this start has written `result.json`."""
    with suppress(UsageError):
        return plan.run.result.get("start_id") == plan.start_id
    return False


def write_outcome(plan: Plan, outcome: Outcome) -> None:
    """If the disk refuses that, the outcome becomes a failure."""
    is_started = has_started(plan)
    entries = (plan.run.result if is_started else {}) | outcome.entries()
    try:
        if not is_started:
            write_config(plan)
        write_result(plan, **entries)
    except UsageError as error:
        outcome.status, outcome.error = "failed", outcome.error or str(error)
        outcome.is_system_fault = True


def log_summary(plan: Plan, outcome: Outcome) -> None:
    """Logs the scores, and the commands that come next."""
    result, config, is_training = outcome.result, plan.config, not plan.config.get("mode")
    if outcome.status == "interrupted" and is_training and not plan.sweep:
        log.info("Interrupted. To continue:\n  %s", _command(plan, "train", GROUPS))
    if outcome.status != "finished":
        return
    if metrics := result.get("metrics", {}):
        shown = {name: metrics[name] for name in without_matrices(metrics)}
        rows = [(name, "nan" if x is None else f"{x:.4f}") for name, x in shown.items()]
        log_table(log, [("metric", "value"), *rows])
        if hidden := len(metrics) - len(shown):
            log.info("result.json also has %d entries of matrices.", hidden)
    folder, verbatim = short_path(plan.folder), {"verbatim": True}
    if is_training and (config["test"] or config["trainer"].get("limit_val_batches") != 0):
        best, last = result.get("best_step"), result.get("global_step")
        log.info("\nScores of the weights at step %s of %s.", best, last)
        stages = {name.partition("/")[0] for name in metrics}
        mode = (
            " mode=validate" if config["test"] and "val" in stages and "test" not in stages else ""
        )
        log.info("Evaluate: %s%s", _command(plan, "eval", ("model", "data")), mode, extra=verbatim)
    if (plan.folder / "tensorboard").exists():
        log.info("Curves:   tensorboard --logdir %s", shlex.quote(folder), extra=verbatim)
    for name in result.get("files", ()):
        log.info("Wrote %s/%s", folder, name)


def _command(plan: Plan, name: str, groups: tuple[str, ...]) -> str:
    """Returns a command for this run. It builds the `groups`, and so needs their secrets."""
    arguments = [
        for_shell("ckpt_path", short_path(plan.folder)),
        *gate.overrides_to_pass(plan.config),
    ]
    log_dir, usual = plan.config["paths"]["log_dir"], read_yaml(find_config("paths/default.yaml"))
    if "logger" in groups and log_dir != absolute(usual.get("log_dir", "")):
        arguments.append(for_shell("paths.log_dir", log_dir))  # A tracker's store may be there.
    secrets = masking.masked_values(plan.config).items()
    arguments += [retyping(key, value) for key, value in secrets if is_below(key, groups)]
    return " ".join([program(name), *arguments])
