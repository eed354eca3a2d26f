"""Keeps released import paths working: users' copied files and queued Slurm jobs name them.

Nothing in the package uses these paths. After moving a released module, add it here.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each earlier module, with those that now hold its contents.
MODULES = {
    "app.cluster": ["app.launch.cluster"],
    "app.outcome": ["app.launch.outcome"],
    "app.overrides": ["app.config.overrides"],
    "app.plan": ["app.run.plan"],
    "app.record": ["app.run.record"],
    "app.search": ["app.sweep.search"],
    "app.sweep_job": ["app.sweep.job"],
    "app.trust": ["app.config.trust"],
    "app.yaml_source": ["app.config.yaml_source"],
    "engine.batches": ["engine.feeds.datasets", "engine.feeds.batches", "engine.feeds.iterables"],
    "engine.checkpoint": ["engine.checkpoints.files", "engine.checkpoints.weights"],
    "engine.data_parallel": ["engine.parallel.data_parallel"],
    "engine.fit": ["engine.loop"],
    "engine.iterables": ["engine.feeds.iterables"],
    "engine.streams": ["engine.feeds.streams", "engine.feeds.kinds"],
}
RENAMED = {
    "Part": "MicroBatch",
    "Plan": "FeedOptions",
    "WeighedDataParallel": "WeightedDataParallel",
    "WeighedStep": "WeightedStep",
    "adopt_weights": "load_matching_weights",
}


def install() -> None:
    sys.meta_path.append(_Importer())  # last, so it is asked only for modules that don't exist


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        is_moved = package == "torchbed" and inner in MODULES
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an ordinary, empty module

    def exec_module(self, module: ModuleType) -> None:
        homes = [f"torchbed.{home}" for home in MODULES[module.__name__.partition(".")[2]]]
        vars(module)["__getattr__"] = partial(_find, list(map(import_module, homes)))


def _find(homes: list[ModuleType], name: str) -> Any:
    for home in homes:
        for spelling in (name, RENAMED.get(name, name)):
            if hasattr(home, spelling):
                return getattr(home, spelling)
    raise AttributeError(f"{name} is not in {homes[0].__name__}, which took this module's place")
