"""Standard output and error that survive their pipe or terminal."""

import errno
import io
import os
import sys
from typing import Any


def ignore_output_errors() -> None:
    """From now on no `print` raises, neither the trainer's nor the user's."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        buffer = getattr(stream, "buffer", None)
        is_plain = type(getattr(buffer, "raw", buffer)) is io.FileIO  # not Windows' console
        if stream is not getattr(sys, f"__{name}__") or not is_plain:
            continue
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
        except OSError as error:  # after a full disk it may work again
            if error.errno in (errno.EPIPE, errno.EIO):  # then child processes should be spared too
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.fileno())
            return len(data)
