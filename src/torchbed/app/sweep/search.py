"""A Hydra sweeper on Optuna's ask and tell."""

import logging
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from omegaconf import OmegaConf

from torchbed.app.config.overrides import key_of
from torchbed.app.config.roles import KEEP_THE_RUN, Roles
from torchbed.app.config.signatures import locate
from torchbed.app.launch.outcome import Outcome
from torchbed.app.run.commands import program, short_path
from torchbed.app.sweep.base import Sweep
from torchbed.app.sweep.best import as_experiment
from torchbed.app.sweep.folders import folder_name, share_a_mistake
from torchbed.utils import signals
from torchbed.utils.errors import SystemFault, UsageError, missing_extra
from torchbed.utils.files import write_text
from torchbed.utils.hints import Positive, check_value
from torchbed.utils.links import own_file
from torchbed.utils.monitor import direction_of
from torchbed.utils.runs import Run
from torchbed.utils.text import printable, show

try:
    import optuna
    from optuna.exceptions import StorageInternalError
    from optuna.trial import TrialState
    from sqlalchemy.exc import DatabaseError

    from torchbed.app.sweep.dimension import Dimension
    from torchbed.app.sweep.sampling import Sampling
except ImportError:
    raise missing_extra("optuna") from None

log = logging.getLogger(__name__)

MAX_FAILURES_ALIKE = 3  # then the command is taken to be wrong, or the machine to be broken
TO_RETRY = "Mend the cause, and repeat the command with this hydra.sweep.dir."


class Search(Sweep):
    def __init__(
        self, n_trials: int, n_jobs: int, direction: str | None, sampler: Any, params: Any
    ) -> None:
        check_value("hydra.sweeper.n_trials", n_trials, Positive)
        check_value("hydra.sweeper.n_jobs", n_jobs, Positive)
        check_value("hydra.sweeper.direction", direction, Literal["minimize", "maximize"] | None)
        self.n_trials, self.n_jobs, self.direction = n_trials, n_jobs, direction
        self.sampler, self.params = sampler, params or {}

    def sweep(self, arguments: list[str]) -> Outcome:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._read_space(arguments)
        self.sampling = Sampling(self.sampler, self.space)
        self.check([[*self.fixed, *(each.example() for each in self.space.values())]])
        own_file(database := self.folder / "study.db", signature=b"SQLite format")
        try:
            direction = self._direction()
            with self.running():
                study = self._open_study(direction)
                return self._conclude_search(study, self._run_trials(study))
        except (DatabaseError, StorageInternalError) as error:
            reason = getattr(error.__cause__ or error, "orig", error.__cause__ or error)
            raise SystemFault(f"Could not use {database}: {reason}. {TO_RETRY}") from error

    def _run_trials(self, study: Any) -> set[int]:
        """Returns the numbers of the trials that stay open, since the machine failed them."""
        earlier, postponed = len(study.trials), set[int]()
        in_a_row = 0  # of new trials: one that fails at every start must not block the search
        while not signals.received and (trials := self._next_trials(study, postponed)):
            jobs = self.launch([trial.user_attrs["overrides"] for trial in trials])
            for trial, job in zip(trials, jobs, strict=True):
                if self._tell(study, trial.number, job.result):
                    in_a_row = 0
                else:
                    postponed.add(trial.number)
                    in_a_row += trial.number >= earlier
            tried = self._jobs(study)
            is_wrong = len(tried) >= MAX_FAILURES_ALIKE and share_a_mistake(tried)
            if is_wrong or in_a_row >= MAX_FAILURES_ALIKE:
                break
        return postponed

    def _conclude_search(self, study: Any, postponed: set[int]) -> Outcome:
        outcome = self.conclude(self._jobs(study), needs_all=False)
        if outcome.is_mistake:  # so that the mended command has its whole budget
            (self.folder / "study.db").unlink()
        elif study.get_trials(states=[TrialState.COMPLETE]):
            self._write_best(study.best_trial)
        if postponed and not outcome.signum:
            place = printable(short_path(self.folder))
            raise SystemFault(
                f"The search in {place} is not complete: {len(postponed)} trial(s) failed for "
                f"reasons outside them. {TO_RETRY}"
            )
        return outcome

    def _jobs(self, study: Any) -> list[Run]:
        return [self._job(trial) for trial in _tried(study)]

    def _job(self, trial: Any) -> Run:
        # Not by the study's "folder", which could lead anywhere.
        return self.run_in(folder_name(trial.user_attrs["overrides"]))

    def _read_space(self, arguments: list[str]) -> None:
        latest = {each.key_or_group: each for each in self.parse(self.params, arguments)}
        try:
            self.space = {key: Dimension(o) for key, o in latest.items() if o.is_sweep_override()}
        except ValueError as error:
            raise UsageError(f"The search space is not valid: {error}") from error
        self.fixed = [str(o.input_line) for key, o in latest.items() if key not in self.space]
        if "data.fold" in self.space:
            raise UsageError(
                "A search over data.fold would pick the luckiest fold. Search on one fold, and "
                "then run the best settings on all of them in a grid."
            )
        if not self.space:
            raise UsageError("There is nothing to search. Give hydra.sweeper.params a range.")

    def _direction(self) -> str:
        metric = str(self.config.optimized_metric)
        mode = OmegaConf.select(self.config, "callbacks.model_checkpoint.mode")
        watched = OmegaConf.select(self.config, "callbacks.model_checkpoint.monitor")
        mode = mode if watched == metric and mode != "auto" else self._known_mode(metric)
        if not (self.direction or mode):
            raise UsageError(f"Set hydra.sweeper.direction for optimized_metric={metric}.")
        if self.direction and mode and not self.direction.startswith(mode):
            log.warning("The search will %s %s, as asked.", self.direction, metric)
        return self.direction or f"{mode}imize"

    def _known_mode(self, metric: str) -> str | None:
        """As the trainer will find it, unless the study exists and so has its direction."""
        if (path := self.folder / "study.db").exists():
            for study in optuna.get_all_study_summaries(_storage(path), include_best_trial=False):
                goal = study.user_attrs.get("terms", {}).get("goal", [])  # direction, metric
                if study.n_trials and goal[1:] == [metric]:
                    return study.direction.name.lower()[:3]
        key = f"model.metrics.{metric.rpartition('/')[2]}._target_"
        target = OmegaConf.select(self.config, key)
        is_higher = getattr(locate(key, target), "higher_is_better", None) if target else None
        return direction_of(metric, {} if is_higher is None else {metric: is_higher})[0]

    def _open_study(self, direction: str) -> Any:
        study = optuna.create_study(
            storage=_storage(self.folder / "study.db"),
            study_name="search",
            direction=direction,
            load_if_exists=True,
        )
        choices = {key: list(each.texts.values()) for key, each in self.space.items()}
        terms = {
            "fixed": _defining(self.fixed),
            "keys": choices,
            "goal": [direction, self.config.optimized_metric],
        }
        earlier = study.user_attrs.get("terms", terms)
        earlier = {**earlier, "fixed": _defining(earlier["fixed"])}
        if earlier != terms and study.get_trials(states=[TrialState.COMPLETE]):
            was = [f"{name} {show(x)}" for name, x in earlier.items() if x != terms[name]]
            raise UsageError(
                f"{self.folder} holds another search, with {'; '.join(was)}. "
                "Repeat its command, or choose a new folder."
            )
        study.set_user_attr("terms", terms)
        return study

    def _next_trials(self, study: Any, postponed: set[int]) -> list[Any]:
        """First those that an earlier start left open, which continue in their folders."""
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            if "overrides" not in trial.user_attrs:  # killed while it was being drawn
                study.tell(trial.number, state=TrialState.FAIL)
        running = study.get_trials(states=[TrialState.RUNNING])
        trials = [trial for trial in running if trial.number not in postponed]
        while len(trials) < self.n_jobs and len(tried := _tried(study)) < self.n_trials:
            if (trial := self.sampling.ask(study, [each.params for each in tried])) is None:
                break
            drawn = [self.space[key].override(value) for key, value in trial.params.items()]
            trial.set_user_attr("folder", folder_name([*self.fixed, *drawn]))
            trial.set_user_attr("overrides", [*self.fixed, *drawn])
            trials.append(trial)
        return trials

    def _tell(self, study: Any, number: int, result: dict[str, Any]) -> bool:
        """False for a trial that stays open. On a full disk, not even its failure is recorded."""
        if result.get("status") not in ("finished", "failed") or result.get("is_system_fault"):
            return False
        score = result.get("metrics", {}).get(result.get("optimized_metric"))
        if result["status"] == "finished" and score is not None and math.isfinite(score):
            study.tell(number, score)
        else:
            study.tell(number, state=TrialState.FAIL)
        return True

    def _write_best(self, best: Any) -> None:
        config = self._job(best).config
        text = as_experiment(config, self.loader, self.config.hydra.job.config_name)
        write_text(self.folder / "experiment/best.yaml", text)
        point = " ".join(self.space[key].override(value) for key, value in best.params.items())
        log.info("\nBest trial: #%d, %s %.4f", best.number, config["optimized_metric"], best.value)
        log.info("  %s", printable(point))
        place = printable(shlex.quote(short_path(self.folder)))
        log.info("To run it again:\n  %s --config-dir %s experiment=best", program("train"), place)


def _tried(study: Any) -> Sequence[Any]:
    return [trial for trial in study.get_trials(deepcopy=False) if "overrides" in trial.user_attrs]


def _defining(overrides: Sequence[str]) -> list[str]:
    """The overrides that make a search what it is: all but those that say where it runs."""
    roles = Roles.built_in()
    keys = {each: key_of(each) for each in overrides}
    return sorted(
        x for x, key in keys.items() if key != "trainer" and not roles.has(key, *KEEP_THE_RUN)
    )


def _storage(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")
