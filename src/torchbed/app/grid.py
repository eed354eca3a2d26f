"""The default sweep, which runs every combination of the typed values."""

from contextlib import suppress
from itertools import product

from torchbed import migrate
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import key_of
from torchbed.app.sweep import Sweep, folder_name
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import lookup


class Grid(Sweep):
    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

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
        grid = list(product(*axes.values()))
        jobs = {earlier.get(migrate.job(job)) or folder_name(job): job for job in grid}
        self.check(grid)
        with self.running():
            return self.conclude(self.launch(jobs))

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
