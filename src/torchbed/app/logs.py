"""Messages go to the terminal and to the run's `train.log`, from the main rank only."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        stream = sys.stderr if prefix else sys.stdout
        encoding = stream.encoding or "utf-8"
        text = (prefix + self.format(record)).encode(encoding, "backslashreplace").decode(encoding)
        try:
            print("\x1b[K" * stream.isatty() + text, file=stream, flush=True)  # wipes the live bar
        except OSError:  # a closed pipe or a full disk must not end the training
            return


def set_up(verbose: Any = False, is_main: bool = True) -> None:
    """`verbose` is Hydra's: true, or the names of loggers."""
    logging.raiseExceptions = False
    root = logging.getLogger()
    root.handlers = [_Terminal()]
    root.setLevel(logging.INFO if is_main else logging.ERROR)
    for name in ("hydra", "hydra_plugins", "alembic", "matplotlib", "PIL"):
        logging.getLogger(name).setLevel(logging.WARNING)
    names = [""] if verbose is True else [verbose] if isinstance(verbose, str) else verbose
    for name in names or ():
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
