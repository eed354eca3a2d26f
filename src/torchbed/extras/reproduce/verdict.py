"""Whether a run and its reproduction are identical, and if not, where they part."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from torchbed.extras.reproduce.history import EVENTS, Point, last_point_at
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, lookup
from torchbed.utils.runs import Run
from torchbed.utils.text import list_some, printable

TIMINGS = ("speed/*", "memory/*")  # the throughput callback's

Logged = dict[tuple[int, str], list[float]]  # by step and name


@dataclass
class Evidence:
    """What there is to compare of a run. It is read once, since the run may be going on."""

    stop: Point | None  # None for the whole of a finished run
    logged: Logged
    result: dict[str, Any]
    checkpoints: dict[str, dict[str, Any]]
    ignored: Sequence[str]

    @classmethod
    def of(cls, run: Run, steps: int | None, ignored: Sequence[str]) -> Self:
        ignored, result = [*TIMINGS, *ignored], run.result
        checkpoints, rows = _read_checkpoints(run), run.metrics
        last_step = lookup(checkpoints, "last.global_step") or result.get("global_step", 0)
        if steps is not None and (steps < last_step or not checkpoints):
            logged = _logged(rows, ignored)
            early = {
                key: values for key, values in logged.items() if key[0] <= min(steps, last_step)
            }
            if not early:
                first = f"Its first row is at step {min(logged)[0]}." if logged else ""
                raise UsageError(
                    f"The run logged nothing to compare by step {steps}. "
                    + (first or "It has no metrics.csv: leave out --steps.")
                )
            return cls(last_point_at(max(early)[0], rows), early, {}, {}, ignored)
        if not last_step:
            raise UsageError(
                printable(f"{run.folder} saved no update, so there is nothing to compare.")
            )
        if "last" not in checkpoints:
            raise UsageError(
                printable(f"{run.folder} has no last.ckpt, and so no weights to compare. ")
                + "--steps N compares its metrics alone."
            )
        if result.get("status") == "finished":
            return cls(None, _logged(rows, ignored), result, checkpoints, ignored)
        saved = checkpoints["last"]["state"]  # rows beyond it may yet be trained anew
        counts = [x.get("rows") for name, x in saved.items() if name.startswith("logger/")]
        kept = rows[: next((count for count in counts if count is not None), 0)]
        stop = _point_of(saved["progress"])
        return cls(stop, _logged(kept, ignored), {}, {"last": checkpoints["last"]}, ignored)


def differences(original: Evidence, again: Run) -> list[str]:
    """The first of each kind. What only the new run logs, as newer code may, is no difference."""
    logged = _logged(again.metrics, original.ignored)
    found = [_in_logs(original.logged, logged), _in_result(original, again.result)]
    checkpoints = _read_checkpoints(again) if original.checkpoints else {}
    for name, saved in original.checkpoints.items():
        if in_weights := _in_checkpoint(name, saved, checkpoints.get(name)):
            found.append(in_weights)
            break
    return [line for line in found if line]


def summary(original: Evidence) -> str:
    logged = f"{sum(map(len, original.logged.values())):,} logged values"
    if original.stop is None:
        scores = len(original.result["metrics"])
        return f"Reproduced: the weights, {scores} final scores and {logged} are identical."
    if original.checkpoints:
        step = original.stop.step
        return (
            f"Reproduced as far as it got: the weights at step {step} and {logged} are identical."
        )
    return f"Identical up to step {original.stop.step}: {logged}. The weights were not compared."


def _read_checkpoints(run: Run) -> dict[str, dict[str, Any]]:
    from torchbed.engine import checkpoints

    paths = {name: path for name in ("last", "best") if (path := run.checkpoints.get(name))}
    return {name: checkpoints.read(path, lazily=True) for name, path in paths.items()}


def _point_of(progress: dict[str, Any]) -> Point:
    event = "validation" if progress["validated_step"] == progress["step"] else "update"
    return Point(progress["step"], EVENTS.index("epoch" if progress["epoch_done"] else event))


def _logged(rows: list[dict[str, float]], ignored: Sequence[str]) -> Logged:
    logged: Logged = defaultdict(list)
    for row in rows:
        for name in row.keys() - {"step", "epoch"}:
            if not any(fnmatchcase(name, pattern) for pattern in ignored):
                logged[int(row.get("step", 0)), name].append(row[name])
    return dict(logged)


def _in_logs(then: Logged, now: Logged) -> str | None:
    for step, name in sorted(then):
        values = then[step, name], now.get((step, name), [])[: len(then[step, name])]
        if not _is_same(*values):
            was, is_now = (", ".join(map(repr, each)) or "not logged" for each in values)
            return f"The first difference is at step {step}: {name} was {was}, and is now {is_now}."
    return None


def _in_result(original: Evidence, result: dict[str, Any]) -> str | None:
    keys = ("status", "global_step", "best_step")
    then, now = (
        {**{key: each[key] for key in keys if key in each}, **each.get("metrics", {})}
        for each in (original.result, result)
    )
    for name, was in then.items():
        is_ignored = any(fnmatchcase(name, pattern) for pattern in original.ignored)
        if not is_ignored and was != (is_now := now.get(name, "absent")):
            return f"In result.json, {name} was {was}, and is now {is_now}."
    return None


def _in_checkpoint(name: str, then: dict[str, Any], now: dict[str, Any] | None) -> str | None:
    if now is None or now["global_step"] != then["global_step"]:
        is_now = f"at step {now['global_step']}" if now else "absent"
        return f"{name}.ckpt was at step {then['global_step']}, and is now {is_now}."
    for part in ("state.task.weights", "state_dict"):  # as trained, and as evaluated
        old, new = (flatten(lookup(each, part)) for each in (then, now))
        if differing := [key for key in old | new if not _is_same(old.get(key), new.get(key))]:
            return f"In {name}.ckpt, these weights differ: {list_some(differing)}."
    return None


def _is_same(first: Any, second: Any) -> bool:
    """To the bit, but one NaN is like another."""
    import torch

    from torchbed.engine.checkpoints import fetch

    if isinstance(first, float) and isinstance(second, float):
        return first == second or (math.isnan(first) and math.isnan(second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    first, second = fetch(first), fetch(second)
    if not (isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor)):
        return bool(first == second)
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True
