"""The table as text. Users' values stay text in each format."""

import re
from collections import defaultdict
from typing import Any

from torchbed.app.report.table import Row, Table
from torchbed.utils.text import format_csv, format_table, printable, show

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after \\, these would start its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def brief(value: Any) -> str:
    """Four digits of a drawn number. `summary.csv` has them all."""
    return f"{value:.4g}" if isinstance(value, float) and len(repr(value)) > 12 else show(value)


def for_terminal(table: Table) -> str:
    return "\n".join([format_table(_cells(table)), *map(printable, _notes(table))])


def as_markdown(table: Table) -> str:
    header, *rows = [[_markdown(cell) for cell in row] for row in _cells(table)]
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([*lines, "", *(f"- {_markdown(note)}" for note in _notes(table)), ""])


def as_latex(table: Table) -> str:
    header, *rows = [
        " & ".join("".join(_LATEX.get(c, c) for c in printable(cell)) for cell in row) + r" \\"
        for row in _cells(table)
    ]
    columns = "l" * len(table.keys) + "r" * (len(_cells(table)[0]) - len(table.keys))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}"])


def as_csv(table: Table) -> str:
    scores = [f"{name}_{part}" for name in table.metrics for part in ("mean", "std")]
    rows: list[list[Any]] = [[*table.columns, *scores, "n", "failed", "unfinished"]]
    for row in table.rows:
        numbers = [x for name in table.metrics for x in row.score(name) or (None, None)]
        counts = [len(row.finished), row.failed, row.unfinished]
        rows.append([*map(show, table.values(row)), *numbers, *counts])
    return format_csv(rows)


def _cells(table: Table) -> list[list[str]]:
    counts = [
        name for name in ("failed", "unfinished") if any(getattr(r, name) for r in table.rows)
    ]
    return [
        [*table.columns, *table.metrics, "n", *counts],
        *(
            [
                *map(brief, table.values(row)),
                *(_score(row, name) for name in table.metrics),
                str(len(row.finished)),
                *(str(getattr(row, name) or "") for name in counts),
            ]
            for row in table.rows
        ),
    ]


def _score(row: Row, metric: str) -> str:
    if (score := row.score(metric)) is None:
        return "-"
    style = ".4f" if not score[0] or 1e-3 <= abs(score[0]) < 1e5 else ".3e"
    return " ± ".join(format(number, style) for number in score if number is not None)


def _notes(table: Table) -> list[str]:
    reasons = defaultdict(list)
    for run in table.problems:
        error = str(run.result.get("error") or "").partition("\n")[0]
        reasons[f"{run.status}: {error}" if error else run.status].append(run.folder.name)
    ranking = [f"Ranked by {table.metric}; mean ± sample standard deviation over n seeds."]
    return (ranking if table.metric else []) + [
        f"{', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''} {reason}"
        for reason, names in reasons.items()
    ]


def _markdown(text: str) -> str:
    # An underscore inside a word starts no emphasis, and keys are full of them.
    return re.sub(r"[\\`*\[\]<>|~$&!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
