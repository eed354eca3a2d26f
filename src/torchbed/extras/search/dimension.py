"""From Hydra's syntax for a search space to Optuna's distributions."""

from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna import distributions

from torchbed.utils.errors import UsageError


class Dimension:
    """One swept key: Optuna's distribution, and the way back to an override."""

    def __init__(self, override: Override) -> None:
        self.key, sweep = override.get_key_element(), override.value()
        self.texts: dict[Any, str] = {}
        is_log = "log" in getattr(sweep, "tags", ())
        if isinstance(sweep, IntervalSweep):
            whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
            kind = distributions.IntDistribution if whole else distributions.FloatDistribution
            self.distribution = kind(sweep.start, sweep.end, log=is_log)
        elif isinstance(sweep, RangeSweep) and isinstance(steps := sweep.range(), range):
            bounds = min(steps), max(steps)
            self.distribution = distributions.IntDistribution(
                *bounds, log=is_log, step=abs(steps.step)
            )
        else:
            pairs = zip(override.sweep_iterator(), override.sweep_string_iterator(), strict=True)
            for value, text in pairs:
                self.texts[value if isinstance(value, int | float | None) else text] = text
            self.distribution = distributions.CategoricalDistribution(list(self.texts))

    @property
    def is_continuous(self) -> bool:
        return isinstance(self.distribution, distributions.FloatDistribution)

    def values(self) -> list[Any]:
        """All of them, for a grid."""
        if self.is_continuous:
            raise UsageError(f"A grid needs a choice or a range for {self.key}, not an interval.")
        each = self.distribution
        return list(self.texts or range(each.low, each.high + 1, each.step))

    def override(self, value: Any) -> str:
        return f"{self.key}={self.texts.get(value, value)}"

    def example(self) -> str:
        return self.override(next(iter(self.texts)) if self.texts else self.distribution.high)
