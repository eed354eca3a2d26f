"""What is not as it was for the run: versions, hardware, data and code."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchbed.app.commands import short_path
from torchbed.extras.reproduce.code import read_snapshot
from torchbed.extras.reproduce.history import Start
from torchbed.utils import packages
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import lookup
from torchbed.utils.runs import Run
from torchbed.utils.text import list_some

MOST_SHOWN = 8


def explain(run: Run, starts: list[Start], again: Run, is_current: bool) -> list[str]:
    pairs = list(zip(starts, again.starts, strict=False))
    hardware = [x for start, now in pairs for x in _changes(_machine(start.record), _machine(now))]
    data = [x for start, now in pairs for x in _changes(_data(start.record, now), _data(now, now))]
    lines = [
        *_versions(starts),
        *_line("The hardware differs", hardware),
        *_line("The data differs", [*data, *_facts_of_data(run, again)]),
        *(_code(starts[-1], again) if is_current else ()),
    ]
    if not again.starts:
        return [*lines, *_what_the_snapshot_lacks(starts[0], is_current)]
    if not lines:
        is_known = all("data" in start.record for start in starts)
        lines.append(
            "The recorded versions, hardware and data are the same. Look for a generator without a "
            "seed, the clock, the environment, a set's order, or files that the code opens itself."
            + ("" if is_known else " This run has no checksums of its data.")
        )
    on_gpu = [each for each in starts if lookup(each.record, "hardware.device") != "cpu"]
    if any(not lookup(each.config, "trainer.deterministic") for each in on_gpu):
        lines.append("It ran on a GPU without trainer.deterministic=true, which seldom repeats.")
    return lines


def _versions(starts: list[Start]) -> Iterator[str]:
    now = {"python": platform.python_version(), **packages.versions(packages.requirements())}
    for start in starts:
        then, advice = dict(start.record.get("packages", {})), ""  # the main ones first
        path = start.run.folder / Path(start.record.get("requirements", "none")).name
        if path.is_file():
            then |= packages.versions(path.read_text(encoding="utf-8", errors="replace"))
            advice = f" To get the run's: pip install -r {short_path(path)}"
        then.pop(str(start.config.get("_target_")).partition(".")[0], None)  # the project itself
        for line in _line("Versions differ", _changes(then, {k: now.get(k) for k in then})):
            yield line + advice
            return


def _machine(record: dict[str, Any]) -> dict[str, Any]:
    hardware = {key: x for key, x in record.get("hardware", {}).items() if key != "host"}
    return hardware | {key: record.get(key) for key in ("processes", "threads")}


def _data(record: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A start without checksums differs from none."""
    return record.get("data", now.get("data", {}))


def _facts_of_data(run: Run, again: Run) -> list[str]:
    from torchbed.engine import checkpoints

    with suppress(UsageError):
        then, now = (checkpoints.read(each.folder, "last", True)["spec"] for each in (run, again))
        return [f"its {key}" for key in then if key in now and repr(then[key]) != repr(now[key])]
    return []


def _code(start: Start, again: Run) -> Iterator[str]:
    if start.code and start.code.is_dir() and (again.folder / "code").is_dir():
        then, now = read_snapshot(start.code), read_snapshot(again.folder / "code")
        yield from _line("The code differs", [x for x in sorted(then) if then[x] != now.get(x)])


def _what_the_snapshot_lacks(start: Start, is_current: bool) -> Iterator[str]:
    if is_current:
        return
    if "left_out" not in start.record:
        yield (
            "The run doesn't say what its snapshot left out. Put modules from outside the project "
            "on PYTHONPATH, or try --current-code."
        )
    else:
        left_out = sorted(start.record["left_out"].items(), key=lambda x: x[0].startswith("."))
        yield from _line("The snapshot left out", [f"{name} ({why})" for name, why in left_out])


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {then.get(key) or 'absent'} and is {now.get(key) or 'absent'}"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]


def _line(title: str, entries: list[str]) -> Iterator[str]:
    if entries:
        yield f"{title}: {list_some(list(dict.fromkeys(entries)), MOST_SHOWN)}."
