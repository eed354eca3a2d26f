"""How a paper's table and figure look: their columns, labels and digits."""

import re
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from torchbed.app.yaml_source import read_yaml
from torchbed.extras.report.comparison import Numbers
from torchbed.extras.report.evaluations import plain_name, split_name
from torchbed.extras.report.formats import brief
from torchbed.extras.report.table import Row, Table
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import Range, check_value
from torchbed.utils.monitor import infer_mode
from torchbed.utils.text import show

ALL = ""  # the key of the digits that hold for every metric


@dataclass
class Style:
    """What is said of a metric, such as `test/acc`, also holds for it on each further test set."""

    columns: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    tex_labels: dict[str, str] = field(default_factory=dict)
    digits: dict[str, int] = field(default_factory=dict)
    percent: list[str] = field(default_factory=list)
    better: dict[str, str] = field(default_factory=dict)

    def check(self, table: Table) -> None:
        """Refuses names that the table lacks. A label may be meant for another table."""
        metrics = {*table.metrics, *map(plain_name, table.metrics)}
        for name in [*self.digits.keys() - {ALL}, *self.percent, *self.better]:
            if name not in metrics:
                raise UsageError(f"No run has the metric {name}. {suggest(name, sorted(metrics))}")
        settings = {key.removeprefix("choices.") for row in table.rows for key in row.settings}
        for name in self.columns:
            if name not in {*metrics, *settings, *table.columns, "n"}:
                advice = suggest(name, [*table.columns, *table.metrics, "n"])
                raise UsageError(f"There is no column {name}. {advice}")
        others = [name for name in table.columns if name not in self.settings(table)]
        shown = {repr(self.values(table, row)) for row in table.rows}
        if others and len(shown) < len({repr(table.values(row)) for row in table.rows}):
            raise UsageError(
                f"With these columns, some rows look alike. Add {' or '.join(others)}, or choose "
                "the rows with --where."
            )

    def settings(self, table: Table) -> list[str]:
        """Returns the settings among `columns`. If it has none, it returns those that differ."""
        scores = {*table.metrics, *map(plain_name, table.metrics), "n"}
        return [name for name in self.columns if name not in scores] or table.columns

    def metrics(self, table: Table) -> list[str]:
        """A metric that only further test sets have stands for all of those."""
        found = []
        for name in self.columns:
            alike = [each for each in table.metrics if plain_name(each) == name]
            found += [name] if name in table.metrics else alike
        return found

    def values(self, table: Table, row: Row) -> list[str]:
        known = {key.removeprefix("choices."): value for key, value in row.settings.items()}
        known |= dict(zip(table.columns, table.values(row), strict=True))
        return [brief(known.get(name, "")) for name in self.settings(table)]

    def numbers(self, metric: str) -> Numbers | None:
        names = (metric, plain_name(metric), ALL)
        digits = next((self.digits[name] for name in names if name in self.digits), None)
        if any(name in self.percent for name in names):
            return 100, f".{2 if digits is None else digits}f"
        return None if digits is None else (1, f".{digits}f")

    def mode(self, table: Table, metric: str) -> str | None:
        """Returns "min" or "max", or None if it isn't known which way is better."""
        plain = plain_name(metric)
        if stated := self.better.get(metric) or self.better.get(plain):
            return "max" if stated == "higher" else "min"
        is_goal = plain.partition("/")[2] == str(table.metric).partition("/")[2]
        return table.mode if is_goal else infer_mode(plain)

    def text(self, name: str) -> str:
        """Returns the label of a column or a value, as plain text."""
        if name not in self.labels and (parts := split_name(name))[1]:
            return f"{self.text(parts[0])} ({self.text(parts[1])})"
        return self.labels.get(name, name)

    def name_row(self, table: Table, row: Row) -> str:
        pairs = zip(self.settings(table), self.values(table, row), strict=True)
        parts = [
            # A value with a label speaks for itself, unless it is a number or a truth value.
            self.text(value)
            if value in self.labels
            and value[0].isalpha()
            and value not in ("true", "false", "null")
            else f"{self.text(name)} = {self.text(value)}"
            for name, value in pairs
            if value
        ]
        return ", ".join(parts)


def read_style(options: Namespace) -> Style | None:
    """Returns None if nothing asks for LaTeX. Options add to the file, or replace its lists."""
    typed = {
        "columns": options.columns and options.columns.split(","),
        "labels": _pairs("--label", options.label),
        "tex_labels": _pairs("--tex-label", options.tex_label),
        "digits": _pairs("--digits", [x if "=" in x else f"={x}" for x in options.digits or ()]),
        "percent": options.percent and options.percent.split(","),
        "better": _pairs("--better", options.better),
    }
    if not (options.latex or options.style or any(typed.values())):
        return None
    style = _read_file(options.style) if options.style else Style()
    for name, value in typed.items():
        if isinstance(value, dict):
            getattr(style, name).update(value)
        elif value:
            setattr(style, name, [each.strip() for each in value])
    for name, digits in style.digits.items():
        style.digits[name] = int(digits) if str(digits).isdecimal() else digits
        check_value("digits", style.digits[name], Annotated[int, Range(0, 17)])
    for name, way in style.better.items():
        check_value(f"better.{name}", way, Literal["higher", "lower"])
    return style


def _pairs(option: str, typed: list[str] | None) -> dict[str, Any]:
    """The name ends at the last = before any LaTeX, as in `noise=0.5=$x=1$`."""
    pairs = {}
    for text in typed or ():
        if not (found := re.fullmatch(r"([^$\\]*)=(.*)", text, re.DOTALL)):
            raise UsageError(f"{option} {text} needs the form NAME=VALUE.")
        pairs[found[1]] = found[2]
    return pairs


def _read_file(path: Path) -> Style:
    if not path.is_file():
        raise UsageError(f"--style {path} is not a file.")
    if not isinstance(given := read_yaml(path), dict):
        raise UsageError(f"{path} needs lines like `digits: 2`.")
    style, names = Style(), [each.name for each in fields(Style)]
    if isinstance(given.get("digits"), int | str):
        given["digits"] = {ALL: given["digits"]}
    for name, value in given.items():
        if name not in names:
            raise UsageError(f"{path} has {name}, which is no option. {suggest(name, names)}")
        is_list = name in ("columns", "percent")
        if is_list and isinstance(value, list) and _are_plain(value):
            setattr(style, name, list(map(show, value)))
        elif not is_list and isinstance(value, dict) and _are_plain(value.values()):
            setattr(
                style, name, {show(key): "" if x is None else show(x) for key, x in value.items()}
            )
        elif value is not None:
            form = "a list like [a, b]" if is_list else "lines like `name: value`"
            raise UsageError(f"{path}: {name} takes {form}. Put text with [ or {{ in quotes.")
    return style


def _are_plain(values: Iterable[Any]) -> bool:
    return not any(isinstance(each, list | dict) for each in values)
