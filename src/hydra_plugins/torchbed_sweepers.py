"""Hydra takes sweepers from this namespace only, and imports it at every start."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class _Forwarding(Sweeper):
    """Imports the real sweeper only when a sweep begins."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def setup(self, **context: Any) -> None:
        self.context = context

    def run(self, kind: Any, arguments: list[str]) -> Any:
        sweeper = kind(**self.options)
        sweeper.setup(**self.context)
        return sweeper.sweep(arguments)


class GridSweeper(_Forwarding):
    def sweep(self, arguments: list[str]) -> Any:
        from torchbed.app.sweep.grid import Grid

        return self.run(Grid, arguments)


class OptunaSweeper(_Forwarding):
    def sweep(self, arguments: list[str]) -> Any:
        from torchbed.app.sweep.search import Search

        return self.run(Search, arguments)
