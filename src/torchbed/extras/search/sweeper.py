"""A Hydra sweeper on Optuna's ask and tell."""

import copy
import logging
import shlex
from collections.abc import Collection, Sequence
from typing import Any, Literal

from torchbed import migrate
from torchbed.app.commands import program, short_path
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import key_of
from torchbed.app.roles import KEEP_THE_RUN, Roles
from torchbed.app.sweep import Job, Sweep, folder_name, share_a_mistake
from torchbed.extras.search import goal
from torchbed.extras.search.best import as_experiment
from torchbed.extras.search.repeats import Repeats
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
ENDED = ("finished", "pruned", "failed")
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
        repeats: Any = None,
    ) -> None:
        check_value("hydra.sweeper.n_trials", n_trials, Positive)
        check_value("hydra.sweeper.n_jobs", n_jobs, Positive)
        check_value("hydra.sweeper.direction", direction, Literal["minimize", "maximize"] | None)
        self.n_trials, self.n_jobs, self.direction = n_trials, n_jobs, direction
        self.sampler, self.params, self.pruner = sampler, params or {}, make_pruner(pruner)
        self.repeats = Repeats(repeats)
        if self.pruner and self.repeats.values:
            raise UsageError(
                "A pruner would end a trial for one run's luck, which hydra.sweeper.repeats is "
                "there to prevent. Leave out one of the two."
            )

    def sweep(self, arguments: list[str]) -> Outcome:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._read_space(arguments)
        self.sampling = Sampling(self.sampler, self.space)
        example = [*self.fixed, *(each.example() for each in self.space.values())]
        self.repeats.check_roles(self.check(self.repeats.jobs(example)[:1]).config)
        own_file(database := self.folder / "study.db", signature=b"SQLite format")
        try:
            stored = stored_terms(database)
            self._refuse_luck(stored.get("keys", ()))
            direction = self._read_goal(stored.get("goal", []))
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
            self._launch_trials(trials)
            for trial in trials:
                if self._tell(trial.number, [run.result for run in self._runs_of(trial)]):
                    in_a_row = 0
                else:
                    postponed.add(trial.number)
                    in_a_row += trial.number >= earlier
            tried = self._jobs()
            is_wrong = len(tried) >= MAX_FAILURES_ALIKE and share_a_mistake(tried)
            if is_wrong or in_a_row >= MAX_FAILURES_ALIKE:
                break
        return postponed

    def _launch_trials(self, trials: list[Any]) -> None:
        jobs, is_known = dict[str, Job](), bool(self.direction or self._scored_by())
        for trial in trials:
            jobs |= (of_trial := self._jobs_of(trial))
            for name in of_trial:
                self.study.hand_over(trial.number, trial_file(self.folder / name), is_known)
        is_kept = self.metric != str(self.config.optimized_metric)
        self.launch(jobs, [f"optimized_metric={self.metric}"] if is_kept else [])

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
        result = self._runs_of(trial)[0].result if trial.state == TrialState.PRUNED else {}
        if (score := result.get("metrics", {}).get(self._scored_by())) is not None:
            trial = copy.copy(trial)
            trial.state, trial.value = TrialState.COMPLETE, score
        return trial

    def _jobs(self) -> list[Run]:
        return [run for trial in self.study.tried() for run in self._runs_of(trial)]

    def _jobs_of(self, trial: Any) -> dict[str, Job]:
        # They aren't named by the study's "folder", which could lead anywhere.
        jobs = self.repeats.jobs(trial.user_attrs["overrides"])
        return {folder_name(job): list(map(migrate.override, job)) for job in jobs}

    def _runs_of(self, trial: Any) -> list[Run]:
        return list(map(self.run_in, self._jobs_of(trial)))

    def _read_space(self, arguments: list[str]) -> None:
        latest = {each.key_or_group: each for each in self.parse(self.params, arguments)}
        try:
            self.space = {key: Dimension(o) for key, o in latest.items() if o.is_sweep_override()}
        except ValueError as error:
            raise UsageError(f"The search space is not valid: {error}") from error
        self.fixed = [str(o.input_line) for key, o in latest.items() if key not in self.space]
        self.swept = [*self.space, *self.repeats.values]
        if twice := sorted(self.repeats.values.keys() & latest.keys()):
            raise UsageError(f"hydra.sweeper.repeats sets {twice[0]}. Give it no other value.")
        if not self.space:
            raise UsageError("There is nothing to search. Give hydra.sweeper.params a range.")

    def _refuse_luck(self, searched_before: Collection[str]) -> None:
        for key in ("seed", "data.fold"):
            if key in self.space and key not in searched_before:
                raise UsageError(
                    f"A search over {key} would pick the luckiest {key.removeprefix('data.')}. To "
                    f"score each trial by a mean, type: 'hydra.sweeper.repeats={{{key}:[0,1,2]}}'"
                )

    def _read_goal(self, stored: list[str]) -> str:
        """Sets the metric, and returns the direction. `stored` has the study's two."""
        earlier = stored[1] if stored[1:] else None
        asked = str(self.config.optimized_metric)
        is_typed = "optimized_metric" in map(key_of, self.fixed)
        self.metric = migrate.search_metric(asked, earlier, is_typed)
        if asked not in (self.metric, goal.AUTO):
            log.warning("This search began with optimized_metric=%s, and goes on so.", self.metric)
        return goal.direction_for(self.config, self.metric, self.direction, stored)

    def _scored_by(self) -> str | None:
        """None until a trial has shown what "auto" stands for."""
        is_named = self.metric != goal.AUTO
        return self.metric if is_named else self.study.inner.user_attrs.get("metric")

    def _terms(self, direction: str) -> dict[str, Any]:
        choices = {key: list(each.texts.values()) for key, each in self.space.items()}
        metric = None if self.config.optimized_metric is None else self.metric
        terms = {"fixed": _defining(self.fixed), "keys": choices, "goal": [direction, metric]}
        return terms | {"repeats": self.repeats.values}

    def _check_terms(self, direction: str) -> None:
        terms = self._terms(direction)
        earlier = self.study.inner.user_attrs.get("terms", terms)
        earlier = {"repeats": {}, **earlier, "fixed": _defining(earlier["fixed"])}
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
            trial.set_user_attr("folder", folder_name(self.repeats.jobs([*self.fixed, *drawn])[0]))
            trial.set_user_attr("overrides", [*self.fixed, *drawn])
            trials.append(trial)
        return trials

    def _tell(self, number: int, results: list[dict[str, Any]]) -> bool:
        """False for a trial that stays open. On a full disk, not even its failure is recorded."""
        if any(x.get("status") not in ENDED or x.get("is_system_fault") for x in results):
            return False
        for result in results:
            if self.metric == goal.AUTO and result["status"] != "failed":
                self._follow_auto(number, result)
        self.study.tell(number, results)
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
        run, *others = self._runs_of(best)
        metric, name = str(run.result.get("optimized_metric")), self.config.hydra.job.config_name
        text = as_experiment(run.config, self.loader, name, left_out=self.repeats.values)
        write_text(self.folder / "experiment/best.yaml", text)
        draw_search(trials, best, self.space, metric, self.folder / "search.png")
        log.info("Wrote search.png and experiment/best.yaml there too.")
        if pruned := sum(trial.state == TrialState.PRUNED for trial in trials):
            log.info("%d of %d trials were pruned.", pruned, len(trials))
        ties = f", tied with {list_some([f'#{trial.number}' for trial in tied])}" if tied else ""
        mean = f" as the mean of {len(others) + 1} runs" if others else ""
        log.info("\nBest trial: #%d, %s %.4f%s%s", best.number, metric, score, mean, ties)
        for key, value in best.params.items():
            log.info("  %s", self.space[key].override(value))
        place = shlex.quote(short_path(self.folder))
        command = [program("train"), "--config-dir", place, "experiment=best", *self.repeats.grid()]
        log.info("To run it again:\n  %s", " ".join(command))


def _defining(overrides: Sequence[str]) -> list[str]:
    """The overrides that make a search what it is: all but those that say where it runs."""
    roles = Roles.built_in()
    keys = {each: key_of(each) for each in migrate.job(overrides)}
    return [x for x, key in keys.items() if key != "trainer" and not roles.has(key, *KEEP_THE_RUN)]
