"""Time per phase. It wraps the parts' methods from outside, and only when it is switched on."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchbed.engine.runtime import Runtime
from torchbed.utils.files import replacing
from torchbed.utils.terminal import log_table

log = logging.getLogger(__name__)

PHASES = ("data", "forward", "backward", "optimizer", "validation", "saving")
TRACED_UPDATES = 20


class Profiler:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.mode = runtime, runtime.settings.profile
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._trace: torch.profiler.profile | None = None

    def time_methods(self, owner: object, **phases: str) -> None:
        """Counts the time in each named method of `owner` towards its phase."""
        if self.mode:
            for method, phase in phases.items():
                setattr(owner, method, partial(self._timed, phase, getattr(owner, method)))

    def time_iteration(self, owner: object, **phases: str) -> None:
        """Like `time_methods`, for methods that return an iterator: times each item."""

        def timed_items(phase: str, make_items: Callable[[], Iterator[Any]]) -> Iterator[Any]:
            return iter(partial(self._timed, phase, next, make_items(), None), None)

        if self.mode:
            for method, phase in phases.items():
                setattr(owner, method, partial(timed_items, phase, getattr(owner, method)))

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

    def _timed(self, phase: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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

    def _now(self) -> float:
        if self.runtime.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _stop_trace(self) -> None:
        if trace := self._trace:
            self._trace = None
            trace.stop()
            with replacing(self._path) as temporary:
                trace.export_chrome_trace(str(temporary))
            log.info("Wrote a trace of the first updates to %s", self._path)

    def _report(self, total: float) -> None:
        self.seconds["other"] = total - sum(self.seconds.values())
        rows: list[tuple[object, ...]] = [("phase", "calls", "seconds", "share")]
        for name in (*PHASES, "other"):
            seconds = self.seconds[name]
            rows.append((name, self.calls[name] or "", f"{seconds:.3f}", f"{seconds / total:.0%}"))
        log_table(log, rows)
