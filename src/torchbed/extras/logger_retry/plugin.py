"""Queues a logger's calls while its tracker is down, so that the training isn't held up."""

import logging
import time
from collections import deque
from pathlib import Path
from typing import Any

from torch import Tensor

from torchbed.engine import Logger
from torchbed.engine.fit import Fit

log = logging.getLogger(__name__)

FIRST_PAUSE = 30  # seconds after a failed attempt; it doubles with each further one
SLOW_FAILURE = 2  # seconds; a call that fails only after these has waited for something
MAX_WAITING_ROWS = 100_000
MAX_WAITING_MEDIA = 100


def before_fit(fit: Fit) -> None:
    fit.logs.loggers = {name: Outbox(name, each) for name, each in fit.logs.loggers.items()}


class Outbox(Logger):
    """While the tracker is down, calls wait here in their order."""

    def __init__(self, name: str, logger: Logger) -> None:
        self.name, self.logger = name, logger
        self._waiting: deque[tuple[str, tuple[Any, ...]]] = deque()
        self._waiting_media = 0
        self._pause, self._next_attempt = 0.0, 0.0
        self._warned: set[str] = set()

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        self.send("start", folder, config, source)

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        self.send("log_scalars", scalars, step, epoch)

    def log_image(self, name: str, image: Tensor, step: int) -> None:
        self.send("log_image", name, image, step)

    def log_text(self, name: str, text: str, step: int) -> None:
        self.send("log_text", name, text, step)

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self.send("finish", status, metrics)

    def send(self, method: str, *args: Any) -> None:
        is_media = method in ("log_image", "log_text")
        is_full = len(self._waiting) >= MAX_WAITING_ROWS and method != "finish"
        if is_full or (is_media and self._waiting_media >= MAX_WAITING_MEDIA):
            self._warn("Logger %s has too much waiting, and loses some: %s", method)
        else:
            self._waiting.append((method, args))
            self._waiting_media += is_media
        if method == "finish" or time.monotonic() >= self._next_attempt:
            self._deliver()
        if method == "finish" and self._waiting:
            rows = sum(each == "log_scalars" for each, _ in self._waiting)
            log.warning("Logger %s is still down, and misses %d row(s).", self.name, rows)

    def _deliver(self) -> None:
        while self._waiting:
            if not self._try_first():
                self._pause = max(2 * self._pause, FIRST_PAUSE)
                self._next_attempt = time.monotonic() + self._pause
                return
        self._pause, self._waiting_media = 0, 0

    def _try_first(self) -> bool:
        """Makes the oldest call, and says whether to go on with the next."""
        (method, args), started = self._waiting[0], time.monotonic()
        try:
            getattr(self.logger, method)(*args)
        except (ConnectionError, TimeoutError) as error:
            self._warn("Logger %s is down, and its rows wait for it: %s", error)
            return False
        except Exception as error:
            if method == "start" and not self._pause:
                raise  # The run hasn't begun, so the user can still mend it.
            log.debug("Logger %s failed", self.name, exc_info=True)
            self._warn("Logger %s failed, and training goes on: %s", error)
            if method == "start":
                return False
            self._waiting.popleft()
            return time.monotonic() - started < SLOW_FAILURE
        self._waiting.popleft()
        return True

    def _warn(self, message: str, detail: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, self.name, detail)
