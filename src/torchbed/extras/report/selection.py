"""Chooses runs by their tags, status, age and settings."""

import operator
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from torchbed.extras.report.runs import RunSummary
from torchbed.extras.report.settings import RunKeys
from torchbed.extras.report.versions import number_versions
from torchbed.utils.errors import UsageError, suggest_key
from torchbed.utils.text import show

STATUSES = ("finished", "running", "interrupted", "failed", "pruned")

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def select(runs: list[RunSummary], options: Namespace) -> list[RunSummary]:
    """Those that pass all filters, and have any of the statuses."""
    number_versions(runs)  # Before the filters, which may name a version.
    chosen = [
        run
        for run in matching(runs, options.where)
        if set(options.tag) <= set(run.tags) and run.status in (options.status or [run.status])
    ]
    if options.since:
        since = _moment("--since", options.since)
        chosen = [run for run in chosen if run.started >= since]
    if options.before:
        before = _moment("--before", options.before)
        chosen = [run for run in chosen if run.started < before]
    if not chosen:
        raise UsageError(f"None of the {len(runs)} run(s) passes these filters.")
    return chosen


def matching(runs: list[RunSummary], conditions: Sequence[str]) -> list[RunSummary]:
    """A condition is like an override, as in model=cnn, or has !=, < or > in place of the =."""
    if not conditions:
        return runs
    keys = RunKeys(runs)
    pairs = [(run, _by_typed_key(keys.with_defaults(run.settings)) | run.versions) for run in runs]
    known = {key for _, settings in pairs for key in settings}
    for condition in conditions:
        if not (parts := re.fullmatch(r"\s*([^=!<>\s]+)\s*(!=|[<>]=?|=)\s*(.*)", condition, re.S)):
            raise UsageError(f"{condition} is no condition. Write it as KEY=VALUE.")
        key, sign, wanted = parts.groups()
        if key not in known:
            raise UsageError(f"No run has {key}. {suggest_key(key, known)}")
        if sign in _ORDERS and _number(wanted) is None:
            raise UsageError(f"{condition}: {sign} takes a number.")
        pairs = [(run, each) for run, each in pairs if _holds(each.get(key), sign, wanted)]
    return [run for run, _ in pairs]


def _by_typed_key(settings: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("choices."): value for key, value in settings.items()}


def _holds(value: Any, sign: str, wanted: str) -> bool:
    number, limit = _number(show(value)), _number(wanted)
    if sign in _ORDERS:
        return number is not None and limit is not None and _ORDERS[sign](number, limit)
    spelt = wanted.replace(" ", "") if isinstance(value, list) else wanted
    is_equal = show(value) == spelt or (number is not None and number == limit)
    return is_equal == (sign == "=")


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _moment(option: str, text: str) -> datetime:
    with suppress(ValueError, OverflowError):
        if age := re.fullmatch(r"([\d.]+) ?([mhdw])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        return datetime.fromisoformat(text).astimezone()
    problem = f"{option} {text} is neither an age, like 30m, 12h, 3d or 2w, nor a date, like"
    raise UsageError(f"{problem} 2026-12-24.")
