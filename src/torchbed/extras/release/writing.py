"""`eval.py mode=release`: decides what goes into the folder, and keeps it once it has passed."""

import copy
import logging
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torchbed.app.changes import changed_settings
from torchbed.app.gate import overrides_to_pass
from torchbed.app.masking import SHORTEST, masked_values, masks_of
from torchbed.app.overrides import key_of
from torchbed.app.plan import Plan, with_secrets
from torchbed.app.trained_run import TrainedRun
from torchbed.engine import UsageError, checkpoints
from torchbed.engine.states import pack_numpy
from torchbed.extras.release import checking, checkpoint_format, identity
from torchbed.extras.release.anonymous import Anonymizer
from torchbed.extras.release.card import model_card
from torchbed.extras.report.curves import draw_curves
from torchbed.extras.report.finding import find_runs
from torchbed.extras.report.table import Table
from torchbed.utils import sources
from torchbed.utils.files import replacing, write_json, write_text
from torchbed.utils.nested import Config, assign, flatten, is_below, lookup
from torchbed.utils.text import format_csv, list_some, printable, show

log = logging.getLogger(__name__)

FOLDER = "release"
# Anyone could test a guess, such as a patient's number or the data's path, against these hashes.
PRIVATE_IN_SPLIT = ("keys", "source")


def release(
    plan: Plan, saved: dict[str, Any], trained: TrainedRun, allowed: list[str], tolerance: float
) -> dict[str, Any]:
    """Returns the entries for the evaluation's `result.json`."""
    _check_request(plan, trained)
    projects = [str(start.get(key)) for start in trained.starts for key in ("project", "directory")]
    projects = [str(Path.cwd()), str(sources.PROJECT), *projects]
    anonymizer = Anonymizer(_config_of(plan), projects, allowed)
    checkpoint = _without_training(saved, trained, anonymizer)
    scores = {name: x for name, x in trained.scores.items() if name.startswith(("val/", "test/"))}
    curves = [
        {k: x for k, x in row.items() if not k.startswith(("speed/", "memory/"))}
        for row in trained.run.metrics
    ]
    columns = list(dict.fromkeys(name for row in curves for name in row))

    texts = [*masks_of(plan.config), *anonymizer.secrets]
    secrets = {text: identity.SECRET for text in texts if len(text) >= SHORTEST}
    contents = {"config.yaml": checkpoint["config"], "spec.json": checkpoint["spec"]}
    contents |= {"result.json": scores, "metrics.csv": columns, "best.ckpt": checkpoint}
    identity.refuse_names(contents, identity.known_names(trained.starts) | secrets, allowed)

    replaced, masked = anonymizer.replaced(), masked_values(checkpoint["config"])
    moved = [key for key in replaced if key not in masked and is_below(key, ["model", "data"])]
    with replacing(plan.folder / FOLDER) as folder:
        checkpoint_format.write(checkpoint, folder)
        stages = [x for x in checking.STAGES if any(name.startswith(f"{x}/") for name in scores)]
        needed = _needed(plan, replaced, checkpoint)
        measured = checking.score(folder, _typed_for_check(plan), needed, stages)
        if unchecked := [name for name in scores if name not in measured]:
            log.info("Left out, since no evaluation gives it: %s.", list_some(unchecked, 6))
        scores = {name: x for name, x in scores.items() if name in measured}
        checking.refuse_other_scores(scores, measured, tolerance)
        write_json(folder / "result.json", _result(checkpoint, trained, scores))
        if curves:
            rows = [[row.get(name, "") for name in columns] for row in curves]
            write_text(folder / "metrics.csv", format_csv([columns, *rows]))
            draw_curves(Table(find_runs([folder])), folder / "curves.png")
        trust = overrides_to_pass(checkpoint["config"])
        write_text(folder / "README.md", model_card(checkpoint, scores, moved, trust, bool(curves)))
    _log_review(anonymizer, trained, bool(scores))
    return {"metrics": measured, "files": [FOLDER]}


def _check_request(plan: Plan, trained: TrainedRun) -> None:
    if (plan.folder / FOLDER).exists():
        raise UsageError(
            f"{plan.folder / FOLDER} exists. Delete it, or choose another hydra.run.dir."
        )
    with_secrets({group: plan.config[group] for group in ("model", "data")})
    status = trained.run.result.get("status")
    if status != "finished" and not str(plan.config["ckpt_path"]).endswith(".ckpt"):
        raise UsageError(
            f"{plan.config['ckpt_path']} hasn't finished. Continue it, or name a checkpoint."
        )


def _config_of(plan: Plan) -> Config:
    """Returns the run's config, with the new paths of files that have moved."""
    assert plan.earlier
    config = copy.deepcopy(plan.earlier)
    for key in ("paths.data_dir", "trusted_targets"):
        assign(config, key, lookup(plan.config, key))
    for key, (old, new) in changed_settings(plan.earlier, plan.config).items():
        are_texts = isinstance(old, str) and isinstance(new, str)
        if are_texts and (os.path.isabs(str(new)) or os.path.exists(str(new))):
            assign(config, key, new)
        elif is_below(key, ["model", "data"]) and key != "data.batch_size":
            raise UsageError(f"A release has the run's own settings. Leave out {key}.")
    return config


def _without_training(
    saved: dict[str, Any], trained: TrainedRun, anonymizer: Anonymizer
) -> dict[str, Any]:
    """Returns all that an evaluation reads of a checkpoint."""
    evaluating, state = saved.get("evaluating_callbacks", []), saved["state"]
    kept = {"task": {"progress": state["task"]["progress"]}, "progress": state["progress"]}
    kept |= {name: state[name] for name in (f"callback/{x}" for x in evaluating) if name in state}
    # The check will show that today's code gives the run's scores.
    version = replace(trained.version, code=trained.present.code, core=trained.present.core)
    kept["callback/record"] = {"version": asdict(version)}
    split = {key: value for key, value in saved["split"].items() if key not in PRIVATE_IN_SPLIT}
    checkpoint = {key: saved[key] for key in ("epoch", "global_step", "seed", "state_dict", "spec")}
    checkpoint |= {"revision": checkpoints.REVISION, "evaluating_callbacks": evaluating}
    checkpoint = pack_numpy(checkpoints.fetch(checkpoint | {"split": split, "state": kept}))
    return anonymizer.clean(checkpoint) | {"config": anonymizer.config}


def _result(
    checkpoint: dict[str, Any], trained: TrainedRun, scores: dict[str, Any]
) -> dict[str, Any]:
    step, own = checkpoint["global_step"], trained.run.result
    result = {
        "status": "finished",
        "metrics": scores,
        "best_step": step,
        "seed": checkpoint["seed"],
    }
    result |= {"global_step": own.get("global_step", step)}
    return result | {key: own.get(key) for key in ("optimized_metric", "optimized_mode")}


def _typed(plan: Plan) -> list[str]:
    return [str(each) for each in lookup(plan.hydra, "overrides.task") or ()]


def _typed_for_check(plan: Plan) -> list[str]:
    own = ("ckpt_path", "mode", "release_allow", "release_tolerance")
    return [each for each in _typed(plan) if key_of(each) not in own]


def _needed(plan: Plan, replaced: Config, checkpoint: dict[str, Any]) -> Config:
    """Returns the replaced values that an evaluation builds, and that the user hasn't typed."""
    built = ["model", "data", *(f"callbacks.{name}" for name in checkpoint["evaluating_callbacks"])]
    typed = set(map(key_of, _typed(plan)))
    needed = {key: x for key, x in replaced.items() if is_below(key, built) and key not in typed}
    return needed | {key: lookup(plan.config, key) for key in ("paths.data_dir", "trusted_targets")}


def _log_review(anonymizer: Anonymizer, trained: TrainedRun, has_scores: bool) -> None:
    if has_scores:
        log.info("The release gives the run's scores.")
    else:
        log.info("The release loads. The run has no score to compare it with.")
    for old, new in anonymizer.moved.items():
        log.info("It has %s in place of %s.", new, old)
    if masked := masked_values(anonymizer.config):
        log.info(
            "It hides %s, as secret. To keep a key, add it to release_allow.", ", ".join(masked)
        )
    replaced = anonymizer.replaced()
    written = flatten(trained.run.read(".hydra/config.yaml"))
    doubtful = [
        f"{key}={show(value)}"
        for key, value in flatten(anonymizer.config).items()
        if "://" in str(value) or "oc.env" in str(written.get(key))
        if key not in masked and key not in replaced and not key.startswith("paths.")
    ]
    if doubtful:
        log.warning("See that these don't identify you: %s", printable(list_some(doubtful, 10)))
