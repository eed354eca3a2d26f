"""A trial's side of a search: it notes its scores, and ends if the pruner says so.

It never opens the study. The search hands it a copy of the trials so far, in a file.
"""

import logging
import math
import pickle
from pathlib import Path
from typing import Any

from torchbed.engine import Callback, Context, Monitor
from torchbed.engine.distributed import Ranks
from torchbed.extras.search.trial_file import trial_file
from torchbed.utils.errors import Pruned
from torchbed.utils.settings import Settings

log = logging.getLogger(__name__)


class Pruning(Callback):
    def __init__(self, folder: Path, watched: Monitor, settings: Settings) -> None:
        self.file, self.watched, self.settings = trial_file(folder), watched, settings
        self.scores: list[float] | None = []  # of each check; None if some weren't noted
        self.number: int | None = None
        self._handed: dict[str, Any] = {}
        self._trial: Any = None
        self._is_restored = False

    def entries(self) -> dict[str, Any]:
        """For `result.json`."""
        return {"trial": self.number, "intermediate_values": self.scores or []}

    def on_fit_start(self, context: Context) -> None:
        if context.progress.step and not self._is_restored:
            self.scores = None
        if context.is_main:
            self._handed = pickle.loads(self.file.read_bytes())
            self.number = self._handed.pop("number")

    def on_validation_end(self, context: Context) -> None:
        if self.watched.on_validation:
            self._check(context)

    def on_epoch_end(self, context: Context) -> None:
        if self.watched.name and not self.watched.on_validation:
            self._check(context)

    def on_fit_end(self, context: Context) -> None:
        """A trial that has reached its end anyway counts as finished."""
        progress = context.progress
        if progress.ended_by(self.settings, 0) == f"callbacks.{context.caller}":
            log.info("Pruned at step %d.", progress.step)
            raise Pruned(self.entries())

    def _check(self, context: Context) -> None:
        if self.scores is None:
            return
        if self._handed.get("pruner") and not self._trial:  # The direction is known by now.
            self._trial = self._copy_of_trial(**self._handed)
            for check, earlier in enumerate(self.scores):
                self._should_prune(earlier, check)  # Some pruners take notes when asked.
        self.scores.append(score := context.metrics.get(str(self.watched.name), math.nan))
        is_hopeless = bool(self._trial and self._should_prune(score, len(self.scores) - 1))
        context.request_stop(Ranks().broadcast_object(is_hopeless))

    def _should_prune(self, score: float, check: int) -> bool:
        self._trial.report(score, check)
        return self._trial.should_prune()

    def _copy_of_trial(self, pruner: Any, direction: str | None, trials: list[Any]) -> Any:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        direction = direction or ("minimize" if self.watched.mode == "min" else "maximize")
        storage, name = optuna.storages.InMemoryStorage(), "search"
        study = optuna.create_study(
            storage=storage, pruner=pruner, study_name=name, direction=direction
        )
        study.add_trials(trials)
        study_id = storage.get_study_id_from_name(name)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, self.number)
        return optuna.Trial(study, trial_id)

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores, self._is_restored = state["scores"], True
