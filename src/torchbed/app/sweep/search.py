"""A Hydra sweeper on Optuna's ask and tell."""

import logging
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from hydra.errors import InstantiationException
from hydra.utils import instantiate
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
from torchbed.utils.errors import UsageError, missing_extra
from torchbed.utils.files import write_text
from torchbed.utils.hints import Positive, check_value
from torchbed.utils.monitor import direction_of
from torchbed.utils.runs import Run
from torchbed.utils.text import printable, show

try:
    import optuna
    from optuna.trial import TrialState

    from torchbed.app.sweep.dimension import Dimension
except ImportError:
    raise missing_extra("optuna") from None

log = logging.getLogger(__name__)

MAX_DRAWS_FOR_NEW_POINT = 1000
MAX_TRIALS_WITH_ONE_MISTAKE = 3  # then the command itself is taken to be wrong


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
        self.check([[*self.fixed, *(each.example() for each in self.space.values())]])
        direction = self._direction()
        with self.running():
            study = self._open_study(direction)
            while not signals.received and (trials := self._next_trials(study)):
                jobs = self.launch([trial.user_attrs["overrides"] for trial in trials])
                for trial, job in zip(trials, jobs, strict=True):
                    self._tell(study, trial.number, job.result)
                tried = self._jobs(study)
                if len(tried) >= MAX_TRIALS_WITH_ONE_MISTAKE and share_a_mistake(tried):
                    break
            outcome = self.conclude(self._jobs(study), needs_all=False)
            if outcome.is_mistake:  # so that the mended command has its whole budget
                (self.folder / "study.db").unlink()
            elif study.get_trials(states=[TrialState.COMPLETE]):
                self._write_best(study.best_trial)
            return outcome

    def _jobs(self, study: Any) -> list[Run]:
        return [self.run_in(trial.user_attrs["folder"]) for trial in _tried(study)]

    def _read_space(self, arguments: list[str]) -> None:
        latest = {each.key_or_group: each for each in self.parse(self.params, arguments)}
        try:
            self.space = {key: Dimension(o) for key, o in latest.items() if o.is_sweep_override()}
        except ValueError as error:
            raise UsageError(f"The search space is not valid: {error}") from error
        self.fixed = [str(o.input_line) for key, o in latest.items() if key not in self.space]
        self.distributions = {key: each.distribution for key, each in self.space.items()}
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

    def _next_trials(self, study: Any) -> list[Any]:
        """First those that a stop left running, which continue in their folders."""
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            if "overrides" not in trial.user_attrs:  # killed while it was being drawn
                study.tell(trial.number, state=TrialState.FAIL)
        trials = study.get_trials(states=[TrialState.RUNNING])
        while len(trials) < self.n_jobs and len(_tried(study)) < self.n_trials:
            study.sampler = self._sampler(len(study.trials))
            if not self._queue_new_point(study):
                break
            trial = study.ask(self.distributions)
            drawn = [self.space[key].override(value) for key, value in trial.params.items()]
            trial.set_user_attr("folder", folder_name([*self.fixed, *drawn]))
            trial.set_user_attr("overrides", [*self.fixed, *drawn])
            trials.append(trial)
        return trials

    def _sampler(self, number: int) -> Any:
        """Seeded for each trial: a restart would otherwise draw the first points again."""
        seed = self.sampler.get("seed")
        reseeded = {} if seed is None else {"seed": seed * 10**6 % 2**31 + number}
        try:
            return instantiate(self.sampler, **reseeded)
        except InstantiationException as error:
            raise UsageError(f"hydra.sweeper.sampler: {error.__cause__ or error}") from error

    def _queue_new_point(self, study: Any) -> bool:
        """Samplers repeat points in a finite space. False if none is left."""
        if any(each.is_continuous for each in self.space.values()):
            return True
        seen = [trial.params for trial in _tried(study)]
        scratch = optuna.create_study(direction=study.direction, sampler=study.sampler)
        scratch.add_trials(study.get_trials(states=[TrialState.COMPLETE]))
        for attempt in range(MAX_DRAWS_FOR_NEW_POINT):
            if (point := scratch.ask(self.distributions).params) not in seen:
                study.enqueue_trial(point, skip_if_exists=True)
                return True
            if attempt == 10:
                scratch.sampler = optuna.samplers.RandomSampler(len(seen))
        return False

    def _tell(self, study: Any, number: int, result: dict[str, Any]) -> None:
        score = result.get("metrics", {}).get(result.get("optimized_metric"))
        if result.get("status") == "finished" and score is not None and math.isfinite(score):
            study.tell(number, score)
        elif not signals.received or result.get("status") in ("finished", "failed"):
            study.tell(number, state=TrialState.FAIL)

    def _write_best(self, best: Any) -> None:
        config = self.run_in(best.user_attrs["folder"]).config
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
