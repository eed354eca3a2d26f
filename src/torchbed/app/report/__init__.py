"""`torchbed-report`: a table and curves over runs and sweeps. It never imports torch."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from torchbed.app import logs
from torchbed.app.report import formats
from torchbed.app.report.curves import draw_curves
from torchbed.app.report.runs import find_runs
from torchbed.app.report.table import Table
from torchbed.utils.errors import UsageError
from torchbed.utils.files import write_text
from torchbed.utils.terminal import log_table
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def report(folders: Sequence[Path], output: Path, latex: bool = False) -> None:
    table = Table(find_runs(folders))
    if not latex:
        log_table(log, formats.cells(table))
        log.info("%s\n", "\n".join(map(printable, formats.notes(table))))
    write_text(output / "summary.csv", formats.as_csv(table))
    write_text(output / "summary.md", formats.as_markdown(table))
    draw_curves(table, output / "curves.png")
    if latex:
        print(formats.as_latex(table))
    else:
        log.info("Wrote summary.csv, summary.md and curves.png to %s", printable(output))


def main() -> None:
    parser = argparse.ArgumentParser(description="A table and curves over runs and sweeps.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument(
        "-o", "--output", type=Path, help="where to write (default: a single FOLDER, else report/)"
    )
    parser.add_argument("--latex", action="store_true", help="print the table as LaTeX")
    args = parser.parse_args()
    logs.set_up()
    try:
        default = Path("report") if args.folders[1:] else args.folders[0]
        report(args.folders, args.output or default, args.latex)
    except UsageError as error:
        log.error("%s", error)
        sys.exit(1)
