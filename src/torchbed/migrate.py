"""All that knows how earlier releases stored things. Readers call it, and see today's form.

Nothing here changes a file. `tests/test_migrate.py` opens runs that each release has written.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import yaml

from torchbed.utils import sources
from torchbed.utils.errors import UsageError
from torchbed.utils.leaks import URL_LOGIN
from torchbed.utils.monitor import infer_mode, mode_by_any_word
from torchbed.utils.nested import is_below, lookup, nodes
from torchbed.utils.snapshot import EXTERNAL

log = logging.getLogger(__name__)

Stored = dict[str, Any]

# Each module or class below `torchbed` that a `_target_` could name, with its present place.
MOVED = {
    "callbacks.confusion_matrix": "extras.confusion_matrix.callback",
    "callbacks.lr_range": "extras.lr_range.callback",
    "data.image_folder": "extras.image_folder.data",
    "data.table": "extras.tables",
    "data.table.Table": "extras.tables.data.Table",
    "data.table_file": "extras.tables.file",
    "data.text": "extras.text.data",
    "data.text_table": "extras.huggingface.text_table",
    "data.token_file": "extras.gpt.token_file",
    "data.tokenizer": "extras.gpt.tokenizer",
    "data.tokens": "extras.gpt.tokens",
    "loggers.mlflow": "extras.mlflow.logger",
    "loggers.wandb": "extras.wandb.logger",
    "nets.gan": "extras.gan.nets",
    "nets.gpt": "extras.gpt.net",
    "nets.lstm": "extras.char_lstm.net",
    "nets.resnet": "extras.torchvision.resnet",
    "nets.timm_net": "extras.timm.net",
    "nets.torchvision_net": "extras.torchvision.net",
    "tasks.gan": "extras.gan.task",
    "tasks.gpt": "extras.gpt.task",
    "tasks.huggingface": "extras.huggingface",
    "tasks.language_model": "extras.char_lstm.task",
    "tasks.regressor": "extras.tables.regressor",
}


# Targets.


def target(name: str) -> str:
    """The present name of a module, a class or a function."""
    for moves in _moves():
        name = _follow(name, moves)
    return name


def config(stored: Stored) -> Stored:
    """Points the targets at their present places. The config must be within its bounds."""
    package = _engine_package(stored)
    for _, node in nodes(stored):
        if isinstance(name := node.get("_target_"), str):
            node["_target_"] = target(_follow(name, {package: "torchbed"}))
    return stored


def keep_image_size(stored: Stored, present: Stored) -> None:
    """For a command that is typed again. Up to commit d4d9e36, timm's weights didn't set it."""
    if lookup(present, "data.image_size") == "auto" and isinstance(stored.get("data"), dict):
        present["data"]["image_size"] = stored["data"].get("image_size")


def override(typed: str) -> str:
    """An override that a study has stored, with the present name of its target."""
    key, _, value = typed.partition("=")
    return f"{key}={target(value)}" if key.endswith("._target_") else typed


def job(overrides: Iterable[str]) -> tuple[str, ...]:
    """The same value for a job's overrides, however a release has spelt them.

    Up to commit d4d9e36, some keys had their values put in quotes, and URLs kept their passwords.
    """
    plain = []
    for key, _, value in (override(each).lstrip("+").partition("=") for each in overrides):
        is_path = re.split(r"[._]", key)[-1] in ("path", "dir", "root", "input", "weights")
        if is_path or "://" in value:
            value = re.sub(r"['\\]", "", value)
        plain.append(f"{key}={without_url_passwords(value)}")
    return tuple(sorted(plain))


def without_url_passwords(value: Any) -> Any:
    """Gives a URL one spelling, whether it was stored with its password or with a mask."""
    return re.sub(URL_LOGIN, r"://\1:<secret>@\3", value) if isinstance(value, str) else value


def first_spelling(typed: str) -> str:
    """The reverse of `override`. A sweep names its folders by this, so that they never change."""
    key, _, value = typed.partition("=")
    for moves in reversed(_moves()):
        value = _follow(value, {new: old for old, new in reversed(moves.items())})
    return f"{key}={value}" if key.endswith("._target_") else typed


def _follow(name: str, moves: Mapping[str, str]) -> str:
    old = max((each for each in moves if is_below(name, [each])), key=len, default=None)
    return moves[old] + name.removeprefix(old) if old else name


@cache
def _moves() -> tuple[dict[str, str], dict[str, str]]:
    """The template's moves, and then the fork's own from `conf/renamed.yaml`."""
    of_template = {}
    for old, new in MOVED.items():
        place = sources.PACKAGE.joinpath(*old.split(".")[:2])
        # A fork may keep a file of its own in the old place.
        if not (place.with_suffix(".py").exists() or any(place.glob("*.py"))):
            of_template[f"torchbed.{old}"] = f"torchbed.{new}"
    path = sources.find_config("renamed.yaml")
    return of_template, _read_renamed(path) if path.exists() else {}


def _read_renamed(path: os.PathLike[str]) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            moves = yaml.safe_load(file) or {}
        return {old.strip(): new.strip() for old, new in moves.items()}
    except (yaml.YAMLError, AttributeError):
        raise UsageError(f"{path} must have a line `old.name: new.name` for each move.") from None


def _engine_package(stored: Stored) -> str:
    """Up to commit d4d9e36, `make rename` renamed the whole of torchbed."""
    package, _, root = str(stored.get("_target_")).partition(".")
    has_root = root in ("app.experiment.Experiment", "app.evaluation.Evaluation")
    has_trainer = lookup(stored, "trainer._target_") == f"{package}.engine.Trainer"
    # A renamed project had no torchbed left. Beside one, the root is the user's own.
    has_torchbed = any(is_below(str(x.get("_target_")), ["torchbed"]) for _, x in nodes(stored))
    return package if (has_root or has_trainer) and not has_torchbed else "torchbed"


# Checkpoints. Those of commit 024a37d have no revision, and those of d4d9e36 have revision 1.


def checkpoint(saved: Stored) -> Stored:
    """`config` stays as it is, since its bounds are not checked yet."""
    # Such a run knew no copies, and a limit took the first batches of its validation and test.
    saved.setdefault("split", {"revision": 1})
    if "revision" not in saved:
        _to_revision_1(saved)
    if saved.get("revision", 1) == 1:
        has_backbone = any(str(x).startswith("net.backbone.") for x in saved.get("state_dict", ()))
        if has_backbone and saved.get("spec"):
            saved["spec"]["decays_all_matrices"] = True  # A timm network exempted none.
        for rank in saved.get("ranks", []):
            rank["cursor"]["kept"] = _kept_by(rank["cursor"])
            rank["task_metrics"] = {"reported": {}, "states": [{}]}
    return saved


def _kept_by(cursor: Stored) -> Stored:
    """How the run has read its training data, where a new run would do otherwise."""
    kept = {"stores_order": True} if cursor.get("stores_order") else {}
    if cursor["world_size"] > 1:  # The ranks compared their samples in place of `data.sharded`.
        kept["sharded"] = cursor["layout"]["shards"] > 1
        if not kept["sharded"]:
            kept["replicates"] = True  # Each rank trained on all of a loader's batches.
    return kept


def _to_revision_1(saved: Stored) -> None:
    state, ranks = saved.get("state", {}), saved.get("ranks", [])
    # Saving doubled the values of every Counter.
    for counter in [node for _, node in nodes([state, ranks]) if isinstance(node, Counter)]:
        for key, count in counter.items():
            counter[key] = count // 2 if isinstance(count, int) else count / 2
    if task := lookup(state, "task"):
        then = {"step": saved["global_step"], "epoch": saved["epoch"]}
        task["progress"] = then | {"total_steps": None, "total_epochs": None}
        task["eval_modules"] = None
    for key, name in list((monitors := lookup(state, "monitors") or {}).items()):
        monitors.setdefault(f"{key}/mode", mode_by_any_word(str(name)))
    for rank in ranks:
        rank["cursor"]["stores_order"] = True


def schedule(state: Stored, fresh: Stored, updates: int) -> Stored:
    """An optimizer's part of a checkpoint. `fresh` is the same part of the run that continues."""
    # A plateau stepped by epoch whatever was stated, and goes on so.
    state = {"stated_interval": fresh["stated_interval"], **state}
    if "scheduler_class" in state:
        return state
    # The class wasn't saved, but each has attributes of its own.
    differing = state["initial_scheduler"].keys() ^ fresh["initial_scheduler"].keys()
    is_other = any(not name.startswith("_") and name != "lr_scheduler" for name in differing)
    interval = "epoch" if "patience" in state["scheduler"] else fresh["interval"] or "epoch"
    state |= {"interval": interval, "steps_per_epoch": None, "dtypes": None}
    state["scheduler_class"] = "another" if is_other else fresh["scheduler_class"]
    if is_other:
        return state
    advice = "From here the rates are the schedule's; train anew to be exact."
    is_unchanged = state["initial_scheduler"].items() >= fresh["initial_scheduler"].items()
    if interval == "step" and fresh["stated_interval"] == "auto" and state["count"] < updates - 1:
        log.warning("This run has stepped its per-update schedule once per epoch. %s", advice)
        state["interval"] = "epoch"
    elif is_unchanged and _milestones(state["scheduler"]) != _milestones(fresh["scheduler"]):
        # Each start doubled them again. A schedule whose settings differ is replayed.
        log.warning("This run has applied each milestone's decay more than once. %s", advice)
        state["initial_scheduler"] = dict.fromkeys(state["initial_scheduler"], "")
    return state


def _milestones(state: Stored) -> list[Any]:
    """Those of each MultiStepLR in a scheduler's state, also inside other schedulers."""
    found = [node.get("milestones") for _, node in nodes(state)]
    return [milestones for milestones in found if isinstance(milestones, Counter)]


# Sweeps and snapshots of the first release.


def sweep_mode(metric: str, results: Iterable[Stored]) -> str | None:
    """The mode by which a sweep's jobs have ranked a metric whose name no longer tells it."""
    if infer_mode(metric) or not (mode := mode_by_any_word(metric)):
        return None
    goals = ((each.get("optimized_metric"), each.get("optimized_mode")) for each in results)
    return mode if (metric, mode) in goals else None


def search_metric(asked: str, stored: str | None, is_typed: bool) -> str:
    """`hparams_search=optuna` set `val/acc`, and later `auto`, whatever the experiment had."""
    return stored if stored in ("val/acc", "auto") and not is_typed else asked


def snapshot(files: dict[str, bytes], start: Stored, package: str) -> dict[str, bytes]:
    """The files of a run's `code/`. `start` is its entry in `provenance.json`."""
    if "left_out" in start:
        return files
    # A module from elsewhere was stored as external/package.module.py.
    for name in [name for name in files if name.startswith(f"{EXTERNAL}/")]:
        files[name.removesuffix(".py").replace(".", "/") + ".py"] = files.pop(name)
    # Only source files were stored, so the package's present data files stand in.
    top = f"src/{package}" if f"src/{package}/__init__.py" in files else package
    for path in sources.PACKAGE.glob("*/**/*"):
        name = f"{top}/{path.relative_to(sources.PACKAGE).as_posix()}"
        has_place = f"{os.path.dirname(name)}/__init__.py" in files
        if has_place and path.is_file() and not sources.is_source(name):
            log.info("The snapshot lacks %s, so the project's present version stands in.", name)
            files[name] = path.read_bytes()
    return files
