"""Adds the scores of `eval.py` to the runs that it has evaluated.

What was typed for an evaluation names its scores, as in `test/acc (shifted)`. So each test set
gets columns of its own, while the rows, their seeds and their ranks stay those of the training.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from torchbed.app.overrides import key_of
from torchbed.extras.report.runs import RunSummary, read_run, read_runs
from torchbed.extras.report.settings import RunKeys
from torchbed.extras.report.versions import SAME_SAMPLES, number_versions
from torchbed.utils import file_checksums
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import is_below, lookup
from torchbed.utils.roles import Role
from torchbed.utils.runs import run_folder_of
from torchbed.utils.text import list_some, show

log = logging.getLogger(__name__)

Variant = tuple[tuple[str, str], ...]  # what sets an evaluation apart from its run, by key


def plain_name(metric: str) -> str:
    return split_name(metric)[0]


def split_name(metric: str) -> tuple[str, str]:
    """Returns "test/acc" and "shifted" for "test/acc (shifted)"."""
    plain, _, rest = metric.partition(" (")
    return (plain, rest[:-1]) if rest.endswith(")") else (metric, "")


def with_evaluations(runs: dict[Path, RunSummary], found: list[RunSummary]) -> list[RunSummary]:
    """Returns the runs, with those that the evaluations are of. A later one replaces its like."""
    by_variant: dict[Variant, dict[tuple[Path, str], RunSummary]] = defaultdict(dict)
    skipped = defaultdict(list)
    for evaluation in sorted(found, key=lambda each: each.order):
        if (mode := evaluation.settings.get("mode")) not in ("test", "validate"):
            continue
        try:
            run = _run_of(evaluation, runs)
        except UsageError as error:
            skipped[str(error)].append(evaluation.folder.name)
            continue
        runs[run.folder] = run
        latest = by_variant[_variant(evaluation, run)]
        if evaluation.status == "finished" or (run.folder, mode) not in latest:
            latest[run.folder, mode] = evaluation
    for reason, names in skipped.items():
        log.warning("Skipped the evaluation %s: %s", list_some(names), reason)
    for variant, name in _names(list(by_variant)).items():
        _add_scores(name, [(x, runs[folder]) for (folder, _), x in by_variant[variant].items()])
    evaluated = {runs[folder] for each in by_variant.values() for folder, _ in each}
    runs |= {run.folder: run for run in _other_seeds(evaluated) if run.folder not in runs}
    return [runs[folder] for folder in sorted(runs)]


def describe_evaluations(rows: list[list[RunSummary]]) -> list[str]:
    """Returns the notes for a table whose rows have these finished runs."""
    errors = defaultdict(list)
    for run in (run for row in rows for run in row):
        for evaluation in run.failed_evaluations:
            error = str(evaluation.result.get("error") or evaluation.status).partition("\n")[0]
            errors[error].append(run.folder.name)
    lines = [f"Evaluating {list_some(names)} failed: {error}" for error, names in errors.items()]
    added = {name for row in rows for run in row for name in run.scored_by}
    if any(
        0 < sum(name in run.metrics for run in row) < len(row) for row in rows for name in added
    ):
        lines.append("A row has an evaluation's score only if all its runs have. Evaluate again.")
    if any(re.search(r"#\d+\)$", name) for name in added):
        lines.append("#1 and #2 are evaluations on different code or data, and #1 is the older.")
    scored = {x for row in rows for run in row for x in run.scored_by.values()}
    files = {
        (str(x.settings.get(key)), then) for x in scored for key, then in x.version.files.items()
    }
    if edited := sorted({Path(path).name for path, then in files if _has_changed(path, then)}):
        lines.append(
            f"{list_some(edited)} has changed since an evaluation, whose scores are of the old."
        )
    return lines


def _has_changed(path: str, checksum: str) -> bool:
    """A file that is gone hasn't, since the report may run on another machine."""
    return file_checksums.of_paths({"path": path}, ["path"]).get("path", checksum) != checksum


def _run_of(evaluation: RunSummary, known: dict[Path, RunSummary]) -> RunSummary:
    """Finds it also if the two have moved together, as from a cluster to a laptop."""
    path = Path(str(evaluation.settings.get("ckpt_path")))
    is_named = path.suffix == ".ckpt" or path.name == "checkpoints"
    folder = (
        run_folder_of(path / "best" if path.name == "checkpoints" else path) if is_named else path
    )
    record = lookup(evaluation.run.read(".hydra/hydra.yaml"), "hydra.runtime")
    places = [Path(str(lookup(record, "cwd") or ""), folder)] if folder else []
    if places and (then := lookup(record, "output_dir")):
        places.insert(0, evaluation.folder / os.path.relpath(places[0], str(then)))
    for place in [each.resolve() for each in places if (each / "result.json").is_file()][:1]:
        run, result = known.get(place) or read_run(place), evaluation.result
        if evaluation.status != "finished":
            return run
        start = run.result.get("start_id")
        is_same = result.get("run_start_id", start) == start and run.status == "finished"
        is_same &= result.get("seed") == run.result.get("seed")
        if is_same and (
            _checkpoint(evaluation) or result.get("global_step") == run.result.get("best_step")
        ):
            return run
        raise UsageError("its run has changed since, or hasn't finished. Evaluate it again.")
    raise UsageError("its checkpoint's run is gone. Keep the two in their places, or move both.")


def _checkpoint(evaluation: RunSummary) -> str:
    """Returns the name of the evaluated checkpoint, if that isn't the run's best."""
    path = Path(str(evaluation.settings.get("ckpt_path")))
    return path.stem if path.suffix == ".ckpt" and path.stem != "best" else ""


def _variant(evaluation: RunSummary, run: RunSummary) -> Variant:
    keys, typed = RunKeys([run]), {}
    for override in evaluation.overrides:
        key = key_of(override)
        is_setting = keys.is_setting(key) and not keys.has(key, Role.HARDWARE)
        is_of_graph = is_below(key.replace("/", "."), ["model", "data", "trainer"])
        if is_of_graph and is_setting and key not in (*SAME_SAMPLES, "trainer"):
            # The config has a path as an absolute one, however it was typed.
            typed[key] = show(evaluation.settings.get(key, override.partition("=")[2]))
    if name := _checkpoint(evaluation):
        typed["ckpt_path"] = name
    then, now = run.version, evaluation.version
    is_edited = evaluation.settings.get("accept_changed_code") and then.changed_code(now, True)
    if is_edited or (not typed and then.changed_data(now)):
        typed[""] = "new code" if is_edited else "new data"
    return tuple(sorted(typed.items()))


def _names(variants: list[Variant]) -> dict[Variant, str]:
    """Gives each the shortest name that no other has. None shows the folder that all share."""
    paths = [os.path.dirname(x) for each in variants for _, x in each if os.path.isabs(x)]
    top = os.path.commonpath(paths or [os.sep])

    def spellings(key: str, value: str) -> list[str]:
        if os.path.isabs(value):
            path = os.path.relpath(value, top)
            return [Path(value).name.partition(".")[0] or path, path, f"{key}={path}"]
        if key in ("", "ckpt_path"):
            return [value] * 3
        short = (
            value.rpartition(".")[2]
            if key.endswith("_target_")
            else f"{re.split('[./]', key)[-1]}={value}"
        )
        return [short, short, f"{key}={value}"]

    forms = [{x: " ".join(spellings(*pair)[n] for pair in x) for x in variants} for n in range(3)]
    return {
        each: next(
            (x[each] for x in forms if list(x.values()).count(x[each]) == 1), forms[-1][each]
        )
        for each in variants
    }


def _add_scores(name: str, pairs: list[tuple[RunSummary, RunSummary]]) -> None:
    """Evaluations on different code or data are never pooled. They get numbers after the name."""
    if finished := [evaluation for evaluation, _ in pairs if evaluation.status == "finished"]:
        for evaluation, run in pairs:
            evaluation.roles = run.roles  # It has recorded none.
        number_versions(finished)
    versions = sorted({tuple(each.versions.values()) for each in finished})
    for evaluation, run in pairs:
        if evaluation.status != "finished":
            run.failed_evaluations.append(evaluation)
            continue
        number = versions.index(tuple(evaluation.versions.values())) + 1
        suffix = f"{name} #{number}".strip() if name and versions[1:] else name
        for metric, score in evaluation.metrics.items():
            column = f"{metric} ({suffix})" if suffix else metric
            if suffix or metric not in run.metrics:  # The run's own scores stay.
                run.metrics[column], run.scored_by[column] = score, evaluation


def _other_seeds(evaluated: set[RunSummary]) -> Iterator[RunSummary]:
    """Yields the runs beside the evaluated ones that belong in their rows.

    They may have failed, or have come later. Without them, a row would look whole.
    """
    parents = {run.folder.parent for run in evaluated}
    beside = {path.parent for parent in parents for path in parent.glob("*/result.json")}
    others = [
        run for run in read_runs(beside - {x.folder for x in evaluated}) if not run.is_evaluation
    ]
    keys = RunKeys([*evaluated, *others])
    rows = {keys.configuration(keys.with_defaults(run.settings)) for run in evaluated}
    return (x for x in others if keys.configuration(keys.with_defaults(x.settings)) in rows)
