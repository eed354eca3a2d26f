"""Messages go to the terminal and to the run's `train.log`, from the main rank only."""

import errno
import hashlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchbed.utils.files import is_first
from torchbed.utils.links import own_file
from torchbed.utils.terminal import ERASE_LINE, table_for_terminal, wrap_lines
from torchbed.utils.text import printable_lines, redact

CONTROL = ".control"  # Through this folder a sweep and its jobs talk, also across machines.

_masks: dict[str, str] = {}
_sweep: Path | None = None  # This is set while a sweep's job runs.


def set_up(verbose: Any = False, is_main: bool = True) -> None:
    """`verbose` is Hydra's: true, or the names of loggers."""
    _ignore_output_errors()
    logging.raiseExceptions = False
    root = logging.getLogger()
    root.handlers = [_ConsoleHandler()]
    root.setLevel(logging.INFO if is_main else logging.ERROR)
    for name in ("hydra", "hydra_plugins", "alembic", "matplotlib", "fontTools", "PIL", "filelock"):
        logging.getLogger(name).setLevel(logging.WARNING)
    names = [""] if verbose is True else [verbose] if isinstance(verbose, str) else verbose
    for name in names or ():
        logging.getLogger(name).setLevel(logging.DEBUG)


def hide(masks: Mapping[str, str]) -> None:
    """From now on, messages and warnings show each secret's mask in its place."""
    _masks.update(masks)
    if masks:
        logging.captureWarnings(True)


@contextmanager
def quiet_in(sweep: Path | None) -> Iterator[None]:
    """Of a sweep's job, the screen gets only the warnings and errors that no other job gave."""
    global _sweep
    earlier, _sweep = _sweep, sweep
    if sweep:
        logging.captureWarnings(True)
    try:
        yield
    finally:
        _sweep = earlier


@contextmanager
def also_to(path: Path) -> Iterator[None]:
    own_file(path)
    handler = _FileHandler(path, encoding="utf-8", delay=True, errors="backslashreplace")
    handler.setFormatter(_Formatter("[%(asctime)s][%(levelname)s] %(message)s"))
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


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = redact(super().format(record), _masks)
        # Our messages may quote a stranger's config. The user's own may have colours.
        return printable_lines(text) if record.name.startswith("torchbed") else text


class _ConsoleHandler(logging.Handler):
    """A record may have the attributes `table`, `verbatim` for a command, and `of_sweep`."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        stream, text = sys.stderr if prefix else sys.stdout, prefix + _Formatter().format(record)
        if _sweep and not hasattr(record, "of_sweep"):
            name = hashlib.sha256(text.encode(errors="replace")).hexdigest()
            if record.levelno < logging.WARNING or not is_first(_sweep / CONTROL / name):
                return
        if stream.isatty():
            if hasattr(record, "table"):
                text = f"\n{table_for_terminal(record.table)}"
            elif not hasattr(record, "verbatim"):
                text = wrap_lines(text)
            text = ERASE_LINE + text  # A progress bar may be on the line.
        encoding = stream.encoding or "utf-8"
        # One write holds the whole line, so that parallel jobs don't mix theirs.
        stream.write(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


class _FileHandler(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "of_sweep"):
            with suppress(OSError):  # If opening fails, the files that matter will say why.
                super().emit(record)


def _ignore_output_errors() -> None:
    """From now on no `print` raises for a closed pipe or terminal, not even the user's."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        buffer = getattr(stream, "buffer", None)
        is_plain = type(getattr(buffer, "raw", buffer)) is io.FileIO  # Windows' console is not.
        if is_plain and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            file = _ForgivingFile(stream.fileno(), "w", closefd=False)
            replacement = io.TextIOWrapper(
                file if stream.write_through else io.BufferedWriter(file),
                stream.encoding,
                stream.errors,
                line_buffering=stream.line_buffering,
                write_through=stream.write_through,
            )
            setattr(sys, name, replacement)


class _ForgivingFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:  # After a full disk it may work again.
            if error.errno in (errno.EPIPE, errno.EIO):  # Child processes should be spared too.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.fileno())
            return len(data)
