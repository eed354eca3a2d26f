"""A Hydra sweeper on Optuna's ask and tell."""

import copy
import logging
import shlex
from collections.abc import Sequence
from typing import Any, Literal

from torchbed import migrate
from torchbed.app.commands import program, short_path
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import key_of
from torchbed.app.roles import KEEP_THE_RUN, Roles
from torchbed.app.sweep import Sweep, folder_name, share_a_mistake
from torchbed.extras.search import goal
from torchbed.extras.search.best import as_experiment
from torchbed.extras.search.trial_file import trial_file
from torchbed.utils import signals
from torchbed.utils.errors import SystemFault, UsageError, missing_packages
from torchbed.utils.files import write_text
from torchbed.utils.hints import Positive, check_value
from torchbed.utils.links import own_file
from torchbed.utils.runs import Run
from torchbed.utils.text import list_some, show

try:
    import optuna
    from optuna.exceptions import StorageInternalError
    from optuna.trial import TrialState
    from sqlalchemy.exc import DatabaseError

    from torchbed.extras.search.dimension import Dimension
    from torchbed.extras.search.picture import draw_search
    from torchbed.extras.search.sampling import Sampling
    from torchbed.extras.search.study import SCORED, Study, make_pruner, stored_terms
except ImportError:
    raise missing_packages("optuna") from None

log = logging.getLogger(__name__)

MAX_FAILURES_ALIKE = 3  # then the command is taken to be wrong, or the machine to be broken
TO_RETRY = "Mend the cause, and repeat the command with this hydra.sweep.dir."


class Search(Sweep):
    study: Study

    def __init__(
        self,
        n_trials: int,
        n_jobs: int,
        direction: str | None,
        sampler: Any,
        params: Any,
        pruner: Any = None,
    ) -> None:
        check_value("hydra.sweeper.n_trials", n_trials, Positive)
        check_value("hydra.sweeper.n_jobs", n_jobs, Positive)
        check_value("hydra.sweeper.direction", direction, Literal["minimize", "maximize"] | None)
        self.n_trials, self.n_jobs, self.direction = n_trials, n_jobs, direction
        self.sampler, self.params, self.pruner = sampler, params or {}, make_pruner(pruner)

    def sweep(self, arguments: list[str]) -> Outcome:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._read_space(arguments)
        self.sampling = Sampling(self.sampler, self.space)
        self.check([[*self.fixed, *(each.example() for each in self.space.values())]])
        own_file(database := self.folder / "study.db", signature=b"SQLite format")
        try:
            direction = self._read_goal(stored_terms(database).get("goal", []))
            with self.running():
                self.study = Study(database, direction, self.pruner)
                self._check_terms(direction)
                return self._conclude_search(self._run_trials())
        except (DatabaseError, StorageInternalError) as error:
            reason = getattr(error.__cause__ or error, "orig", error.__cause__ or error)
            raise SystemFault(f"Could not use {database}: {reason}. {TO_RETRY}") from error

    def _run_trials(self) -> set[int]:
        """Returns the numbers of the trials that stay open, since the machine failed them."""
        earlier, postponed = len(self.study.inner.trials), set[int]()
        in_a_row = 0  # of new trials: one that fails at every start must not block the search
        while not signals.received and (trials := self._next_trials(postponed)):
            for trial, job in zip(trials, self._launch_trials(trials), strict=True):
                if self._tell(trial.number, job.result):
                    in_a_row = 0
                else:
                    postponed.add(trial.number)
                    in_a_row += trial.number >= earlier
            tried = self._jobs()
            is_wrong = len(tried) >= MAX_FAILURES_ALIKE and share_a_mistake(tried)
            if is_wrong or in_a_row >= MAX_FAILURES_ALIKE:
                break
        return postponed

    def _launch_trials(self, trials: list[Any]) -> list[Run]:
        typed = [trial.user_attrs["overrides"] for trial in trials]
        jobs = {folder_name(job): list(map(migrate.override, job)) for job in typed}
        is_known = bool(self.direction or self._scored_by())
        for trial, name in zip(trials, jobs, strict=True):
            self.study.hand_over(trial.number, trial_file(self.folder / name), is_known)
        is_kept = self.metric != str(self.config.optimized_metric)
        return self.launch(jobs, [f"optimized_metric={self.metric}"] if is_kept else [])

    def _conclude_search(self, postponed: set[int]) -> Outcome:
        outcome = self.conclude(self._jobs(), needs_all=False)
        trials = list(map(self._as_it_stands, self.study.tried()))
        if outcome.is_mistake:  # so that the mended command has its whole budget
            (self.folder / "study.db").unlink()
        elif any(trial.state == TrialState.COMPLETE for trial in trials):
            self._write_best(trials)
        elif self.study.in_state(TrialState.PRUNED) and not outcome.signum:
            log.error("No trial has finished. Make hydra.sweeper.pruner more patient.")
        if postponed and not outcome.signum:
            place = short_path(self.folder)
            raise SystemFault(
                f"The search in {place} is not complete: {len(postponed)} trial(s) failed for "
                f"reasons outside them. {TO_RETRY}"
            )
        return outcome

    def _as_it_stands(self, trial: Any) -> Any:
        """The user may have trained a pruned trial to its end, which the study can't take in."""
        result = self._job(trial).result if trial.state == TrialState.PRUNED else {}
        if (score := result.get("metrics", {}).get(self._scored_by())) is not None:
            trial = copy.copy(trial)
            trial.state, trial.value = TrialState.COMPLETE, score
        return trial

    def _jobs(self) -> list[Run]:
        return [self._job(trial) for trial in self.study.tried()]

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
        self.swept = list(self.space)
        if "data.fold" in self.space:
            raise UsageError(
                "A search over data.fold would pick the luckiest fold. Search on one fold, and "
                "then run the best settings on all of them in a grid."
            )
        if not self.space:
            raise UsageError("There is nothing to search. Give hydra.sweeper.params a range.")

    def _read_goal(self, stored: list[str]) -> str:
        """Sets the metric, and returns the direction. `stored` has the study's two."""
        earlier = stored[1] if stored[1:] else None
        self.metric = migrate.search_metric(str(self.config.optimized_metric), earlier)
        return goal.direction_for(self.config, self.metric, self.direction, stored)

    def _scored_by(self) -> str | None:
        """None until a trial has shown what "auto" stands for."""
        is_named = self.metric != goal.AUTO
        return self.metric if is_named else self.study.inner.user_attrs.get("metric")

    def _terms(self, direction: str) -> dict[str, Any]:
        choices = {key: list(each.texts.values()) for key, each in self.space.items()}
        metric = None if self.config.optimized_metric is None else self.metric
        return {"fixed": _defining(self.fixed), "keys": choices, "goal": [direction, metric]}

    def _check_terms(self, direction: str) -> None:
        terms = self._terms(direction)
        earlier = self.study.inner.user_attrs.get("terms", terms)
        earlier = {**earlier, "fixed": _defining(earlier["fixed"])}
        if not self.study.in_state(*SCORED):
            self.study.inner.set_user_attr("metric", None)
            self.study.turn(direction)
        elif earlier != terms:
            was = [f"{name} {show(x)}" for name, x in earlier.items() if x != terms[name]]
            raise UsageError(
                f"{self.folder} holds another search, with {'; '.join(was)}. "
                "Repeat its command, or choose a new folder."
            )
        self.study.inner.set_user_attr("terms", terms)

    def _next_trials(self, postponed: set[int]) -> list[Any]:
        """First those that an earlier start left open, which continue in their folders."""
        study = self.study
        for trial in study.in_state(TrialState.RUNNING):
            if "overrides" not in trial.user_attrs:  # killed while it was being drawn
                study.inner.tell(trial.number, state=TrialState.FAIL)
        trials = [
            each for each in study.in_state(TrialState.RUNNING) if each.number not in postponed
        ]
        while len(trials) < self.n_jobs and len(tried := study.tried()) < self.n_trials:
            if (trial := self.sampling.ask(study.inner, [each.params for each in tried])) is None:
                break
            drawn = [self.space[key].override(value) for key, value in trial.params.items()]
            trial.set_user_attr("folder", folder_name([*self.fixed, *drawn]))
            trial.set_user_attr("overrides", [*self.fixed, *drawn])
            trials.append(trial)
        return trials

    def _tell(self, number: int, result: dict[str, Any]) -> bool:
        """False for a trial that stays open. On a full disk, not even its failure is recorded."""
        status = result.get("status")
        if status not in ("finished", "pruned", "failed") or result.get("is_system_fault"):
            return False
        if self.metric == goal.AUTO and status != "failed":
            self._follow_auto(number, result)
        self.study.tell(number, result)
        return True

    def _follow_auto(self, number: int, result: dict[str, Any]) -> None:
        try:
            goal.check_auto(result, self._scored_by())
        except UsageError:
            self.study.inner.tell(number, state=TrialState.FAIL)
            raise
        if not self._scored_by():
            metric, mode = result["optimized_metric"], result["optimized_mode"]
            goal.warn_if_against(self.direction, mode, metric)
            self.study.turn(self.direction or f"{mode}imize")
            self.study.inner.set_user_attr("terms", self._terms(self.study.direction))
            self.study.inner.set_user_attr("metric", metric)

    def _write_best(self, trials: list[Any]) -> None:
        finished = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        pick = max if self.study.direction == "maximize" else min
        score = pick(trial.value for trial in finished)
        best, *tied = [trial for trial in finished if trial.value == score]
        metric = str(self._job(best).result.get("optimized_metric"))
        text = as_experiment(self._job(best).config, self.loader, self.config.hydra.job.config_name)
        write_text(self.folder / "experiment/best.yaml", text)
        draw_search(trials, best, self.space, metric, self.folder / "search.png")
        log.info("Wrote search.png and experiment/best.yaml there too.")
        if pruned := sum(trial.state == TrialState.PRUNED for trial in trials):
            log.info("%d of %d trials were pruned.", pruned, len(trials))
        ties = f", tied with {list_some([f'#{trial.number}' for trial in tied])}" if tied else ""
        log.info("\nBest trial: #%d, %s %.4f%s", best.number, metric, score, ties)
        for key, value in best.params.items():
            log.info("  %s", self.space[key].override(value))
        place = shlex.quote(short_path(self.folder))
        log.info("To run it again:\n  %s --config-dir %s experiment=best", program("train"), place)


def _defining(overrides: Sequence[str]) -> list[str]:
    """The overrides that make a search what it is: all but those that say where it runs."""
    roles = Roles.built_in()
    keys = {each: key_of(each) for each in migrate.job(overrides)}
    return [x for x, key in keys.items() if key != "trainer" and not roles.has(key, *KEEP_THE_RUN)]
