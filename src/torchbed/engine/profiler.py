"""Time per phase. Switched off, it adds no call to the loop."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from torchbed.engine.runtime import Runtime
from torchbed.utils.text import format_table

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

PHASES = ("data", "forward", "backward", "optimizer", "validation", "saving")
TRACED_UPDATES = 20


class Profiler:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.mode = runtime, runtime.settings.profile
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._trace: torch.profiler.profile | None = None

    def timed(self, phase: str, function: F) -> F:
        def measured(*args: Any, **kwargs: Any) -> Any:
            start, before = self._now(), sum(self.seconds.values())
            try:
                with torch.profiler.record_function(phase):
                    return function(*args, **kwargs)
            finally:
                nested = sum(self.seconds.values()) - before  # a closure's, inside the optimizer
                self.seconds[phase] += self._now() - start - nested
                self.calls[phase] += 1
                if self.calls["optimizer"] == TRACED_UPDATES:
                    self._stop_trace()

        return cast(F, measured) if self.mode else function

    def timed_items(self, phase: str, items: Iterator[Any]) -> Iterator[Any]:
        return iter(self.timed(phase, lambda: next(items, None)), None) if self.mode else items

    @contextmanager
    def running(self, folder: Path | None) -> Iterator[None]:
        if self.mode == "trace" and self.runtime.is_main:
            self._path = (folder or Path()) / "trace.json"
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()
        start, before = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            self._stop_trace()
        if self.mode and self.runtime.is_main:
            self._report(self._now() - start + before)

    def _now(self) -> float:
        if self.runtime.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _stop_trace(self) -> None:
        if trace := self._trace:
            self._trace = None
            trace.stop()
            trace.export_chrome_trace(str(self._path))
            log.info("Wrote a trace of the first updates to %s", self._path)

    def _report(self, total: float) -> None:
        self.seconds["other"] = total - sum(self.seconds.values())
        rows = [
            (name, self.calls[name] or "", f"{seconds:.3f}", f"{seconds / total:.0%}")
            for name in (*PHASES, "other")
            for seconds in [self.seconds[name]]
        ]
        log.info("%s", format_table([("phase", "calls", "seconds", "share"), *rows]))
