"""Hydra takes sweepers from this namespace only, and imports it at every start."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class ImportedSweeper(Sweeper):
    """Imports the real sweeper, from `path`, only when a sweep begins.

    Each job reads `job_callback` from the config: see `app/experiment.py`.
    """

    def __init__(self, path: str, job_callback: str | None = None, **options: Any) -> None:
        self.path, self.options = path, options

    def setup(self, **context: Any) -> None:
        self.context = context

    def sweep(self, arguments: list[str]) -> Any:
        from torchbed.app.checks import check_arguments
        from torchbed.app.targets import locate

        check_arguments("hydra.sweeper", self.path, self.options)
        sweeper = locate("hydra.sweeper.path", self.path)(**self.options)
        sweeper.setup(**self.context)
        return sweeper.sweep(arguments)
