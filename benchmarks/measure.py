"""Interleaved rounds, and the ratios within each."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torchbed.utils.text import format_table

ROOT = Path(__file__).resolve().parents[1]


def interleave(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds. The order turns from round to round, after one round to warm up."""
    names = list(sides)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            seconds[name].append(sides[name]())
    return {name: values[1:] for name, values in seconds.items()}


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, middle, high = statistics.quantiles([*values] * 2, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def compare(sides: Mapping[str, Callable[[], float]], rounds: int, unit: str = "s") -> None:
    """Prints each side's ratio to the first."""
    seconds = interleave(sides, rounds)
    base, scale = next(iter(seconds.values())), {"s": 1, "ms": 1e3, "us": 1e6}[unit]
    rows = [
        (
            name,
            f"{statistics.median(values) * scale:.4g} {unit}",
            spread([value / other for value, other in zip(values, base, strict=True)]),
        )
        for name, values in seconds.items()
    ]
    print(format_table([("", "median", "ratio (quartiles)"), *rows]), flush=True)


def run_python(*arguments: object) -> tuple[float, str]:
    """A whole process's seconds and output."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start, done.stdout
