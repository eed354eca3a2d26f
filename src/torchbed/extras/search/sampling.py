"""Asks any of Optuna's samplers for trials, so that a search can stop and go on at any point."""

import copy
from collections.abc import Iterator
from typing import Any

import optuna
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from optuna import samplers
from optuna.trial import TrialState

from torchbed.app.targets import locate, signature_of
from torchbed.extras.search.dimension import Dimension
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import nodes

MAX_DRAWS_FOR_NEW_POINT = 1000
# These go through a list of points, whatever the scores, and their seed decides that list.
_LISTING = (samplers.GridSampler, samplers.BruteForceSampler, samplers.QMCSampler)

Point = dict[str, Any]


class Sampling:
    def __init__(self, config: Any, space: dict[str, Dimension]) -> None:
        self.config: Any = OmegaConf.to_container(config, resolve=True)
        self.space = space
        self.distributions = {key: each.distribution for key, each in space.items()}
        sampler = self._sampler(None)
        self._listed = self._list_points(sampler) if isinstance(sampler, _LISTING) else None

    def ask(self, study: Any, seen: list[Point]) -> Any:
        """A new trial, or None if no point is left."""
        try:
            return self._ask(study, seen)
        except (ImportError, ValueError) as error:  # such as a package that the sampler needs
            raise UsageError(f"hydra.sweeper.sampler: {error}") from error

    def _ask(self, study: Any, seen: list[Point]) -> Any:
        candidates = self._listed
        if candidates is None:
            study.sampler = self._sampler(len(study.trials))
            if any(each.is_continuous for each in self.space.values()):
                return study.ask(self.distributions)
            candidates = self._draw_points(study, len(seen))  # a finite space has repeats
        if (point := next((each for each in candidates if each not in seen), None)) is None:
            return None
        study.enqueue_trial(point, skip_if_exists=True)
        return study.ask(self.distributions)

    def _sampler(self, number: int | None) -> Any:
        """Seeded for the trial `number`: a restart would otherwise draw the first points again."""
        config = copy.deepcopy(self.config)
        for key, node in [(key, node) for key, node in nodes(config) if "_target_" in node]:
            target = locate(f"hydra.sweeper.sampler{key and '.'}{key}._target_", node["_target_"])
            parameters, takes_others, _ = signature_of(key, node["_target_"])
            if "seed" not in parameters and not takes_others:
                node.pop("seed", None)
            elif node.get("seed") is not None and number is not None:
                node["seed"] = node["seed"] * 10**6 % 2**31 + number
            if target is samplers.GridSampler and "search_space" not in node:
                node["search_space"] = {key: each.values() for key, each in self.space.items()}
        try:
            return instantiate(config, _convert_="all")
        except InstantiationException as error:
            raise UsageError(f"hydra.sweeper.sampler: {error.__cause__ or error}") from error

    def _list_points(self, sampler: Any) -> Iterator[Point]:
        scratch, has_ended = optuna.create_study(sampler=sampler), []
        scratch.stop = lambda: has_ended.append(True)  # Optuna's own works in `optimize` only
        seen: list[Point] = []
        repeats = 0
        while not has_ended and repeats < MAX_DRAWS_FOR_NEW_POINT:
            trial = scratch.ask(self.distributions)
            scratch.tell(trial, 0)
            repeats = repeats + 1 if trial.params in seen else 0
            seen.append(trial.params)
            yield trial.params

    def _draw_points(self, study: Any, seed: int) -> Iterator[Point]:
        scratch = optuna.create_study(direction=study.direction, sampler=study.sampler)
        scratch.add_trials(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]))
        for attempt in range(MAX_DRAWS_FOR_NEW_POINT):
            yield scratch.ask(self.distributions).params
            if attempt == 10:
                scratch.sampler = samplers.RandomSampler(seed)
