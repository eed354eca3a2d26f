"""`torchbed-report`: tables, comparisons and lists of runs. It never imports torch."""

import argparse
import logging
import sys
from pathlib import Path

from torchbed.app import logs
from torchbed.app.commands import short_path
from torchbed.extras.report import formats, layout, listing
from torchbed.extras.report.comparison import Comparison
from torchbed.extras.report.curves import draw_curves
from torchbed.extras.report.formats import Cells
from torchbed.extras.report.runs import find_runs
from torchbed.extras.report.selection import STATUSES, select
from torchbed.extras.report.table import Table
from torchbed.utils.errors import UsageError
from torchbed.utils.files import write_text
from torchbed.utils.terminal import log_table
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def summarise(table: Table, output: Path, latex: bool = False) -> None:
    if not latex:
        settings, further_scores = formats.settings(table), range(1, len(table.shown_metrics))
        _log(settings, formats.results(table), further_scores, formats.notes(table))
    write_text(output / "summary.csv", formats.as_csv(table))
    write_text(output / "summary.md", formats.as_markdown(table))
    draw_curves(table, output / "curves.png")
    if latex:
        print(formats.as_latex(table))
    else:
        log.info("Wrote summary.csv, summary.md and curves.png to %s", short_path(output))


def compare(comparison: Comparison, output: Path, latex: bool = False) -> None:
    settings, results = formats.settings(comparison.table, comparison.rows), comparison.results()
    cells = formats.side_by_side(settings, results)
    if not latex:
        _log(settings, results, range(0), comparison.notes())
    write_text(output / "comparison.csv", comparison.as_csv())
    write_text(output / "comparison.md", formats.markdown(cells, comparison.notes()))
    if latex:
        print(formats.latex(cells, len(settings[0]), comparison.notes()))
    else:
        log.info("Wrote comparison.csv and comparison.md to %s", output)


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
            compare(Comparison(table, options.baseline, options.metric), output, options.latex)
        else:
            summarise(table, output, options.latex)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="A table and curves over runs and sweeps.")
    add = parser.add_argument
    add("folders", nargs="*", type=Path, default=[Path("logs")], help="default: logs")
    add("-o", "--output", type=Path, help="where to write (default: a single folder, else report/)")
    add("--latex", action="store_true", help="print the table as LaTeX")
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
