"""The default sweep, which runs every combination of the typed values."""

from contextlib import suppress
from itertools import chain, product
from typing import Any

from omegaconf import OmegaConf

from torchbed import extras, migrate
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import key_of
from torchbed.app.sweep import Job, Sweep, folder_name
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import check_value
from torchbed.utils.nested import lookup


class Grid(Sweep):
    def __init__(self, params: dict[str, str] | None = None, zip: Any = None) -> None:
        keys: Any = OmegaConf.to_container(zip) if OmegaConf.is_config(zip) else zip
        check_value("hydra.sweeper.zip", keys, list[str] | None)
        self.params, self.paired = params or {}, list(map(key_of, keys or ()))

    def sweep(self, arguments: list[str]) -> Outcome:
        axes = {}
        for each in self.parse(self.params, arguments):
            if each.is_interval_sweep():
                raise UsageError(f"A grid needs a choice or a range for {each.key_or_group}.")
            is_swept = each.is_sweep_override()
            values = each.sweep_string_iterator() if is_swept else [each.get_value_element_as_str()]
            axes[each.get_key_element()] = [f"{each.get_key_element()}={value}" for value in values]
        self.swept = [key_of(key) for key, overrides in axes.items() if len(overrides) > 1]
        earlier = self._earlier_folders()
        grid = self._combine(axes)
        jobs = {earlier.get(migrate.job(job)) or folder_name(job): job for job in grid}
        self.check(grid)
        if outcome := extras.submit(self, jobs):
            return outcome
        with self.running():
            return self.conclude(self.launch(jobs))

    def _combine(self, axes: dict[str, list[str]]) -> list[Job]:
        """Pairs the overrides of the `zip` keys in order, and crosses the pairs with the rest."""
        by_key = {key_of(key): overrides for key, overrides in axes.items()}
        for key in self.paired:
            if key not in by_key:
                advice = suggest(key, self.swept) or f"Add {key}=A,B"
                raise UsageError(f"hydra.sweeper.zip names {key}, which has no values. {advice}")
        paired = {key: overrides for key, overrides in by_key.items() if key in self.paired}
        if len({len(overrides) for overrides in paired.values()}) > 1:
            counts = ", ".join(f"{key} has {len(overrides)}" for key, overrides in paired.items())
            raise UsageError(f"hydra.sweeper.zip needs as many values for each key, but {counts}.")
        factors: dict[str, list[Job]] = {}
        for key, overrides in axes.items():
            if key_of(key) in paired:
                factors["zip"] = list(zip(*paired.values(), strict=True))
            else:
                factors[f"key {key}"] = [[each] for each in overrides]
        return [tuple(chain(*parts)) for parts in product(*factors.values())]

    def _earlier_folders(self) -> dict[tuple[str, ...], str]:
        """Finds the jobs that have run here, also if they spelt their overrides otherwise."""
        found = {}
        for name in [path.parent.name for path in self.folder.glob("*/.hydra")]:
            with suppress(UsageError):
                typed = lookup(self.run_in(name).read(".hydra/hydra.yaml"), "hydra.overrides.task")
                job = list(map(str, typed)) if isinstance(typed, list) else []
                if folder_name(job) == name:  # Any other run is no job.
                    found[migrate.job(job)] = name
        return found
