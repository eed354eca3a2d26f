"""Messages go to the terminal and to the run's `train.log`, from the main rank only."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchbed.utils.links import own_file
from torchbed.utils.streams import ignore_output_errors
from torchbed.utils.terminal import ERASE_LINE, table_for_terminal
from torchbed.utils.text import redact

_masks: dict[str, str] = {}
_format_warning = warnings.formatwarning


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record), _masks)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        stream = sys.stderr if prefix else sys.stdout
        text = prefix + _MaskingFormatter().format(record)
        if stream.isatty():  # where a progress bar may be on the line
            rows = getattr(record, "table", None)
            text = ERASE_LINE + (f"\n{table_for_terminal(rows)}" if rows else text)
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class _FileHandler(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # opening fails; the files that matter will say why
            super().emit(record)


def hide(masks: Mapping[str, str]) -> None:
    """From now on, messages and warnings show each secret's mask in its place."""
    _masks.update(masks)
    if masks:
        warnings.formatwarning = lambda *a, **k: redact(_format_warning(*a, **k), _masks)


def set_up(verbose: Any = False, is_main: bool = True) -> None:
    """`verbose` is Hydra's: true, or the names of loggers."""
    ignore_output_errors()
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
    own_file(path)
    handler = _FileHandler(path, encoding="utf-8", delay=True, errors="backslashreplace")
    handler.setFormatter(_MaskingFormatter("[%(asctime)s][%(levelname)s] %(message)s"))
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
