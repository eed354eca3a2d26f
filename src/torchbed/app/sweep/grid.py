"""A sweep over every combination of the typed values."""

from torchbed.app.hydra_compat import BasicSweeper
from torchbed.app.launch.outcome import Outcome
from torchbed.app.sweep.base import Sweep
from torchbed.app.sweep.folders import folder_name


class Grid(Sweep):
    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

    def sweep(self, arguments: list[str]) -> Outcome:
        parsed = self.parse(self.params, arguments)
        (grid,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
        jobs = list({folder_name(each): each for each in grid}.values())
        self.check(jobs)
        with self.running():
            return self.conclude(self.launch(jobs))
