"""Measures the time per phase, by wrapping the methods of the fit's parts."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchbed.engine import Callback, Context
from torchbed.engine.fit import Fit
from torchbed.utils.files import replacing
from torchbed.utils.terminal import log_table

log = logging.getLogger(__name__)

PHASES = ("data", "forward", "backward", "optimizer", "validation", "saving")
TRACED_UPDATES = 20


def before_fit(fit: Fit) -> None:
    if fit.settings.profile:
        fit.hooks.prepend("(profiler)", Profiler(fit))


class Profiler(Callback):
    def __init__(self, fit: Fit) -> None:
        self.fit, self.runtime = fit, fit.runtime
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._trace: torch.profiler.profile | None = None

    def on_setup(self, context: Context) -> None:
        """By now, other extras have replaced the parts that they need to."""
        fit = self.fit
        for owner, method, wrapper in (
            (fit, "train", self._profiled),
            (fit.cursor, "windows", self._timed_items),
            (fit.updater, "forward", partial(self._timed, "forward")),
            (fit.updater, "backward", partial(self._timed, "backward")),
            (fit.updater, "step", partial(self._timed, "optimizer")),
            (fit.evaluator, "run", partial(self._timed, "validation")),
            (fit.checkpointer, "write", partial(self._timed, "saving")),
        ):
            setattr(owner, method, partial(wrapper, getattr(owner, method)))

    def _profiled(self, train: Callable[[], None]) -> None:
        if self.fit.settings.profile == "trace" and self.runtime.is_main:
            self._path = (self.fit.context.folder or Path()) / "trace.json"
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()
        start, before = time.perf_counter(), sum(self.seconds.values())
        try:
            train()
        finally:
            self._stop_trace()
        if self.runtime.is_main:
            self._report(self._now() - start + before)

    def _timed_items(self, windows: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return iter(partial(self._timed, "data", next, windows(), None), None)

    def _timed(self, phase: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start, before = self._now(), sum(self.seconds.values())
        try:
            with torch.profiler.record_function(phase):
                return function(*args, **kwargs)
        finally:
            nested = sum(self.seconds.values()) - before  # A closure runs inside the optimizer.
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
