"""`study.db`: what a search has tried, and how each trial ended."""

import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from optuna.trial import TrialState

from torchbed.app.targets import locate
from torchbed.utils.errors import UsageError
from torchbed.utils.files import replacing

NAME = "search"
SCORED = (TrialState.COMPLETE, TrialState.PRUNED)


def make_pruner(config: Any) -> Any:
    if config is None:
        return None
    key, example = "hydra.sweeper.pruner", "optuna.pruners.MedianPruner"
    if not (OmegaConf.is_dict(config) and "_target_" in config):
        raise UsageError(f"{key} needs a class, as in {key}._target_={example}")
    locate(f"{key}._target_", config["_target_"])
    try:
        pruner = instantiate(config, _convert_="all")
    except InstantiationException as error:
        raise UsageError(f"{key}: {error.__cause__ or error}") from error
    if not isinstance(pruner, optuna.pruners.BasePruner):
        raise UsageError(f"{key} is no pruner. Name one like {example}.")
    return pruner


def stored_terms(path: Path) -> dict[str, Any]:
    """What the study in this file was begun with. Empty while it has no trial."""
    if path.exists():
        for summary in optuna.get_all_study_summaries(_url(path), include_best_trial=False):
            if summary.n_trials:
                return summary.user_attrs.get("terms", {})
    return {}


class Study:
    """Optuna's own is `inner`."""

    def __init__(self, path: Path, direction: str, pruner: Any) -> None:
        self.path, self.pruner = path, pruner
        self._open(path, direction)

    @property
    def direction(self) -> str:
        return self.inner.direction.name.lower()

    def in_state(self, *states: TrialState) -> list[Any]:
        return self.inner.get_trials(deepcopy=False, states=states)

    def tried(self) -> Sequence[Any]:
        trials = self.inner.get_trials(deepcopy=False)
        return [trial for trial in trials if "overrides" in trial.user_attrs]

    def turn(self, direction: str) -> None:
        """Optuna can't change a study's direction, so this writes the file anew."""
        if direction == self.direction:
            return
        trials, attributes = self.inner.trials, self.inner.user_attrs
        with replacing(self.path) as temporary:
            self._storage.engine.dispose()
            self._open(temporary, direction)
            self.inner.add_trials(trials)
            for name, value in attributes.items():
                self.inner.set_user_attr(name, value)
            self._storage.engine.dispose()
        self._open(self.path, direction)

    def hand_over(self, number: int, path: Path, knows_direction: bool) -> None:
        """Writes what `pruning.py` reads. Without a pruner, that needs no Optuna."""
        trials = self.inner.trials if self.pruner else []
        direction = self.direction if knows_direction else None
        handed = {"number": number, "pruner": self.pruner, "direction": direction, "trials": trials}
        with replacing(path) as temporary:
            temporary.write_bytes(pickle.dumps(handed))

    def tell(self, number: int, results: list[dict[str, Any]]) -> None:
        """Closes a trial with its jobs' `result.json`. It fails unless each of them has a score."""
        if len(results) == 1:
            self._report(number, results[0].get("intermediate_values", []))
        if results[0]["status"] == "pruned":
            self.inner.tell(number, state=TrialState.PRUNED)
        elif math.isfinite(score := fmean(map(_score_of, results))):
            # A score that differs from an earlier one only by rounding ties with it.
            earlier = (trial.value for trial in self.in_state(TrialState.COMPLETE))
            ties = (value for value in earlier if math.isclose(value, score, rel_tol=1e-12))
            self.inner.tell(number, next(ties, score))
        else:
            self.inner.tell(number, state=TrialState.FAIL)

    def _report(self, number: int, scores: list[float | None]) -> None:
        study_id = self._storage.get_study_id_from_name(NAME)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        trial, known = optuna.Trial(self.inner, trial_id), self._storage.get_trial(trial_id)
        for check, score in enumerate(scores):
            if check not in known.intermediate_values:
                trial.report(math.nan if score is None else score, check)
                if self.pruner:
                    trial.should_prune()  # successive halving notes its rungs when it is asked

    def _open(self, path: Path, direction: str) -> None:
        self._storage = optuna.storages.RDBStorage(_url(path))
        self.inner = optuna.create_study(
            storage=self._storage,
            study_name=NAME,
            direction=direction,
            pruner=self.pruner,
            load_if_exists=True,
        )


def _score_of(result: dict[str, Any]) -> float:
    score = result.get("metrics", {}).get(result.get("optimized_metric"))
    return score if result["status"] == "finished" and score is not None else math.nan


def _url(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")
