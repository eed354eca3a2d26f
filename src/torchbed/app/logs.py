"""Messages go to the terminal and to the run's `train.log`, from the main rank only."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchbed.utils.terminal import ERASE_LINE, table_for_terminal


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        stream = sys.stderr if prefix else sys.stdout
        text = prefix + self.format(record)
        if stream.isatty():  # where a progress bar may be on the line
            rows = getattr(record, "table", None)
            text = ERASE_LINE + (f"\n{table_for_terminal(rows)}" if rows else text)
        encoding = stream.encoding or "utf-8"
        try:
            print(
                text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
            )
        except OSError:  # a closed pipe or a full disk must not end the training
            return


def set_up(verbose: Any = False, is_main: bool = True) -> None:
    """`verbose` is Hydra's: true, or the names of loggers."""
    logging.raiseExceptions = False
    root = logging.getLogger()
    root.handlers = [_ConsoleHandler()]
    root.setLevel(logging.INFO if is_main else logging.ERROR)
    for name in ("hydra", "hydra_plugins", "alembic", "matplotlib", "PIL"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if verbose is True:
        root.setLevel(logging.DEBUG)
    elif verbose:
        for name in [verbose] if isinstance(verbose, str) else verbose:
            logging.getLogger(name).setLevel(logging.DEBUG)


@contextmanager
def also_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True, errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s][%(levelname)s] %(message)s"))
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        try:
            handler.close()
        except OSError:
            logging.getLogger(__name__).warning("Could not write %s.", path)


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
