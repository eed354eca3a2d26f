"""Whether a run and its reproduction are identical, and if not, where they part."""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Self

from torchbed.extras.reproduce.history import EVENTS, Point, last_point_at
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, lookup, map_values
from torchbed.utils.runs import Run, checkpoint_path
from torchbed.utils.text import list_some

TIMINGS = ("speed/*", "memory/*")  # the throughput callback's

Logged = dict[tuple[int, str], list[float]]  # by step and name


class Saved(NamedTuple):
    """What is compared of a checkpoint."""

    step: int
    weights: list[dict[str, str]]  # a hash of each, as it was trained and as it is evaluated
    point: Point
    rows: int  # how many rows of metrics.csv it stands for


@dataclass
class Evidence:
    """What there is to compare of a run. It is read once, since the run may be going on."""

    stop: Point | None  # None for the whole of a finished run
    logged: Logged
    result: dict[str, Any]
    checkpoints: dict[str, Saved]
    ignored: Sequence[str]

    @classmethod
    def of(cls, run: Run, steps: int | None, ignored: Sequence[str]) -> Self:
        ignored, result = [*TIMINGS, *ignored], run.result
        checkpoints, rows = _read_checkpoints(run), run.metrics
        last_step = (
            checkpoints["last"].step if "last" in checkpoints else result.get("global_step", 0)
        )
        if steps is not None and (steps < last_step or not checkpoints):
            logged = _logged(rows, ignored)
            early = {
                key: values for key, values in logged.items() if key[0] <= min(steps, last_step)
            }
            if not any(_is_score(name) for _, name in early):
                scored = [step for step, name in logged if _is_score(name)]
                first = f"Its first row is at step {min(scored)}." if scored else ""
                raise UsageError(
                    f"The run logged nothing to compare by step {steps}. "
                    + (
                        first
                        or "It has no scores in metrics.csv, or all are ignored: leave out --steps."
                    )
                )
            return cls(last_point_at(max(early)[0], rows), early, {}, {}, ignored)
        if not last_step:
            raise UsageError(f"{run.folder} saved no update, so there is nothing to compare.")
        if "last" not in checkpoints:
            raise UsageError(
                f"{run.folder} has no last.ckpt, and so no weights to compare. "
                + "--steps N compares its metrics alone."
            )
        if result.get("status") == "finished":
            return cls(None, _logged(rows, ignored), result, checkpoints, ignored)
        last = checkpoints["last"]  # The rows beyond it may yet be trained anew.
        return cls(last.point, _logged(rows[: last.rows], ignored), {}, {"last": last}, ignored)


def differences(original: Evidence, again: Run, is_partial: bool = False) -> list[str]:
    """Returns the first of each kind. What only the new run logs is no difference.

    Of a run that `is_partial`, this compares only what it has logged.
    """
    then, now = original.logged, _logged(again.metrics, original.ignored)
    found = [_in_logs({key: then[key] for key in then if key in now or not is_partial}, now)]
    if not is_partial:
        checkpoints = _read_checkpoints(again) if original.checkpoints else {}
        in_weights = (
            _in_checkpoint(name, x, checkpoints.get(name))
            for name, x in original.checkpoints.items()
        )
        found += [_in_result(original, again.result), next(filter(None, in_weights), None)]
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


def _read_checkpoints(run: Run) -> dict[str, Saved]:
    paths = {name: path for name, path in run.checkpoints.items() if name in ("last", "best")}
    if run.result.get("status") != "running":
        return {name: _read(path) for name, path in paths.items()}
    with tempfile.TemporaryDirectory(prefix="torchbed-") as folder:
        return {"last": _read_live(paths["last"], Path(folder))} if "last" in paths else {}


def _read_live(path: Path, folder: Path) -> Saved:
    """Reads the checkpoint under a name in `folder`, since the next save deletes its files."""
    from torchbed.engine import checkpoints

    for _ in range(20):
        with suppress(UsageError, OSError):  # The run has saved in the meantime.
            checkpoints.add_name(path, folder, "last")
            return _read(checkpoint_path(folder, "last"))
    return _read(path)


def _read(path: Path) -> Saved:
    from torchbed.engine import checkpoints

    saved = checkpoints.read(path, lazily=True)
    parts = [flatten(lookup(saved, part)) for part in ("state.task.weights", "state_dict")]
    weights = [{name: repr(map_values(_hash, x)) for name, x in each.items()} for each in parts]
    state, progress = saved["state"], saved["state"]["progress"]
    event = "validation" if progress["validated_step"] == progress["step"] else "update"
    point = Point(progress["step"], EVENTS.index("epoch" if progress["epoch_done"] else event))
    counts = [part.get("rows") for name, part in state.items() if name.startswith("logger/")]
    return Saved(saved["global_step"], weights, point, next(filter(None, counts), 0))


def _hash(value: Any) -> Any:
    """Returns a tensor's type, shape and hash. It reads one tensor at a time."""
    import torch

    from torchbed.engine.checkpoints import fetch

    if isinstance(value, tuple):
        return map_values(_hash, list(value))
    if not isinstance(value := fetch(value), torch.Tensor):
        return value
    dense = value.dequantize() if value.is_quantized else value.detach().to_dense().resolve_conj()
    raw = dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return value.dtype, value.shape, hashlib.sha256(raw.data).hexdigest()


def _is_score(name: str) -> bool:
    """A learning rate comes out the same whatever the weights are."""
    return name.partition("/")[0] != "lr"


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
        if repr(values[0]) != repr(values[1]):  # One NaN is like another.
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


def _in_checkpoint(name: str, then: Saved, now: Saved | None) -> str | None:
    if now is None or now.step != then.step:
        is_now = f"at step {now.step}" if now else "absent"
        return f"{name}.ckpt was at step {then.step}, and is now {is_now}."
    for old, new in zip(then.weights, now.weights, strict=True):
        if differing := [key for key in old | new if old.get(key) != new.get(key)]:
            return f"In {name}.ckpt, these weights differ: {list_some(differing)}."
    return None
