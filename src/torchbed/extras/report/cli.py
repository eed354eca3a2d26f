"""`torchbed-report`: tables, comparisons and lists of runs. It never imports torch."""

import argparse
import logging
import sys
from pathlib import Path

from torchbed.app import logs
from torchbed.app.commands import short_path
from torchbed.extras.report import formats, layout, listing, paper
from torchbed.extras.report.comparison import Comparison
from torchbed.extras.report.curves import draw_curves
from torchbed.extras.report.finding import find_runs
from torchbed.extras.report.formats import Cells
from torchbed.extras.report.selection import STATUSES, select
from torchbed.extras.report.style import Style, read_style
from torchbed.extras.report.table import Table
from torchbed.utils.errors import UsageError
from torchbed.utils.files import write_text
from torchbed.utils.terminal import log_table
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def summarise(table: Table, output: Path, style: Style | None = None) -> None:
    """With a style, it also writes for a paper, and prints the LaTeX in place of the table."""
    tex = style and paper.summary(table, style)  # A mistake in the style must write nothing.
    if not tex:
        settings, further_scores = formats.settings(table), range(1, len(table.shown_metrics))
        _log(settings, formats.results(table), further_scores, formats.notes(table))
    write_text(output / "summary.csv", formats.as_csv(table))
    write_text(output / "summary.md", formats.as_markdown(table))
    draw_curves(table, output / "curves.png")
    if tex:
        write_text(output / "summary.tex", tex)
        draw_curves(table, output / "curves.pdf", style)
        _print_latex(tex, "summary.tex and curves.pdf", output)
    else:
        log.info("Wrote summary.csv, summary.md and curves.png to %s", short_path(output))


def compare(comparison: Comparison, output: Path, style: Style | None = None) -> None:
    tex = style and paper.comparison(comparison, style)
    settings, results = formats.settings(comparison.table, comparison.rows), comparison.results()
    cells = formats.side_by_side(settings, results)
    if not tex:
        _log(settings, results, range(0), comparison.notes())
    write_text(output / "comparison.csv", comparison.as_csv())
    write_text(output / "comparison.md", formats.markdown(cells, comparison.notes()))
    if tex:
        write_text(output / "comparison.tex", tex)
        _print_latex(tex, "comparison.tex", output)
    else:
        log.info("Wrote comparison.csv and comparison.md to %s", output)


def _print_latex(tex: str, written: str, output: Path) -> None:
    """Its last line is a comment, so that all of the output is LaTeX."""
    log.info("%s%% Wrote %s to %s", tex, written, short_path(output), extra={"verbatim": True})


def _log(settings: Cells, results: Cells, droppable: range, notes: list[str]) -> None:
    cells, on_layout = layout.fit(settings, results, droppable)
    log_table(log, cells)
    log.info("%s\n", "\n".join(map(printable, [*on_layout, *notes])))


def main() -> None:
    options = _parser().parse_intermixed_args()
    logs.set_up()
    try:
        _run(options)
    except UsageError as error:
        log.error("%s", error)
        sys.exit(1)


def _run(options: argparse.Namespace) -> None:
    style = read_style(options)
    runs = select(found := find_runs(options.folders), options)
    output = options.output or (Path("report") if options.folders[1:] else options.folders[0])
    if options.paths:
        log.info(
            "%s",
            "\n".join(short_path(x.folder) for x in listing.by_date(runs)),
            extra={"verbatim": True},
        )
    elif options.list:
        log.info("%s", listing.as_text(runs), extra={"verbatim": True})
    else:
        table = Table(runs, options.pool, options.keep_replaced)
        if options.status:
            others = select(found, argparse.Namespace(**vars(options) | {"status": None}))
            table.left_out = sum(run.status != "finished" for run in set(others) - set(runs))
        if options.compare or options.baseline or options.metric:
            compare(Comparison(table, options.baseline, options.metric), output, style)
        else:
            summarise(table, output, style)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="A table and curves over runs and sweeps.")
    add = parser.add_argument
    add("folders", nargs="*", type=Path, default=[Path("logs")], help="default: logs")
    add("-o", "--output", type=Path, help="where to write (default: a single folder, else report/)")
    add("--latex", action="store_true", help="also write summary.tex and curves.pdf")
    add("--pool", action="store_true", help="average runs on different code or data together")
    add(
        "--keep-replaced", action="store_true", help="keep a seed's older run on other code or data"
    )

    add = (
        parser.add_argument_group("instead of that table")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--list", action="store_true", help="list the runs, the newest last")
    add("--paths", action="store_true", help="print only their folders")
    add("--compare", action="store_true", help="each configuration's difference from the best")

    add = parser.add_argument_group("for the paper; each implies --latex").add_argument
    add("--style", type=Path, metavar="FILE", help="a YAML file with the options below")
    add("--columns", metavar="A,B", help="the settings and metrics to show, in this order")
    add("--label", action="append", metavar="NAME=TEXT", help="for a column, a value or a test set")
    add("--tex-label", action="append", metavar="NAME=CODE", help="the same, in LaTeX")
    add("--digits", action="append", metavar="[METRIC=]N", help="after the decimal point")
    add("--percent", metavar="A,B", help="the metrics to multiply by 100")
    add("--better", action="append", metavar="METRIC=higher|lower", help="where that isn't known")

    add = parser.add_argument_group("for --compare").add_argument
    add("--baseline", action="append", default=[], metavar="KEY=VALUE", help="in place of the best")
    add("--metric", help="default: the ranked one, and the same on the test split")

    add = parser.add_argument_group(
        "filters, of which the first three may be repeated"
    ).add_argument
    add("--tag", action="append", default=[])
    add("--status", action="append", choices=STATUSES)
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="also with !=, < or >")
    add("--since", metavar="WHEN", help="started since an age, like 12h or 3d, or since a date")
    add("--before", metavar="WHEN", help="started before an age or a date")
    return parser
