"""Runs trials: short runs of the experiment, each in new processes and in a folder of its own."""

import copy
import multiprocessing
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from torchbed.app.launch import forkserver, supervisor
from torchbed.app.launch.deadline import StopDeadline
from torchbed.app.launch.rank import run_as_rank
from torchbed.app.launch.start import slow_imports
from torchbed.app.outcome import JobFailed, Outcome
from torchbed.app.plan import Plan
from torchbed.extras.check.evidence import Evidence
from torchbed.extras.check.variant import Variant, read_evidence
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted
from torchbed.utils.runs import checkpoint_path
from torchbed.utils.settings import is_one_process, time_limits

EPOCHS = 3  # A run stops in the second, so that another starts after it has resumed.
EVALUATED_BATCHES = 2
HASH_SEED = "PYTHONHASHSEED"  # It decides the order in which a set yields its strings.


class Runner:
    def __init__(self, plan: Plan, updates: int, ignored: Sequence[str] = ()) -> None:
        self.plan, self.updates, self.ignored = plan, updates, ignored
        config = plan.config
        self.accumulated = config["trainer"].get("accumulate_grad_batches", 1)
        self.strategy = config["trainer"].get("strategy", "ddp")
        config["trainer"] |= _short_and_exact(config["trainer"], updates)
        config["seed"], config["logger"] = config["seed"] or 0, {}
        (config.get("callbacks") or {}).pop("provenance", None)  # Its snapshot takes time.

    @cached_property
    def reference(self) -> Evidence:
        """Runs the plain trial, which the others are compared with."""
        return self.run("reference")[0]

    @cached_property
    def again(self) -> Evidence:
        """Repeats the plain trial in a new interpreter."""
        return self.run("again", is_fresh=True)[0]

    @cached_property
    def loaded(self) -> Evidence:
        """Scores the plain trial's last checkpoint."""
        scored = {name.partition("/")[0] for name in self.reference.scores}
        stages = [stage for stage in ("val", "test") if stage in scored]
        return self.run("loaded", Variant(stages=stages), resumes="reference")[0]

    def run(
        self,
        name: str,
        variant: Variant = Variant(),  # noqa: B008
        resumes: str | None = None,
        is_fresh: bool = False,
        batches_per_update: int = 1,
        **settings: Any,
    ) -> list[Evidence]:
        """Returns each rank's evidence. `resumes` names the trial whose checkpoint it loads.

        `is_fresh` starts a new interpreter. An update takes `batches_per_update` times as many
        batches as usual, and `settings` are the trainer's.
        """
        plan = copy.deepcopy(self.plan)
        plan.folder = self.plan.folder / name
        plan.folder.mkdir(exist_ok=True)
        plan.checkpoint = checkpoint_path(self.plan.folder / resumes, "last") if resumes else None
        trainer, batches = plan.config["trainer"], self.accumulated * batches_per_update
        trainer |= {"limit_train_batches": self.updates * batches, **settings}
        ranks = trainer["devices"]
        if ranks > 1 and not is_one_process(self.strategy):
            trainer["strategy"] = self.strategy

        work = partial(_run_quietly, plan, variant._replace(ignored=self.ignored))
        deadline = StopDeadline(time_limits(trainer).stop_seconds, plan.folder)
        with ExitStack() as stack:
            if HASH_SEED not in os.environ:
                os.environ[HASH_SEED] = "2" if is_fresh else "1"
                stack.callback(os.environ.pop, HASH_SEED)
            outcome = supervisor.run_ranks(work, ranks, self.context(is_fresh), deadline)
        if signals.received:
            raise Interrupted(signals.received)
        if outcome.status == "failed" or (outcome.signum and not variant.stop_at):
            raise JobFailed(outcome)
        return [read_evidence(plan.folder, rank) for rank in range(ranks)]

    def context(self, is_fresh: bool) -> Any:
        """Forked processes save the imports' time, but share what was drawn during the imports."""
        if is_fresh:
            return multiprocessing.get_context("spawn")
        return forkserver.process_context([*slow_imports(self.plan), f"{__package__}.trial"])

    def has_two_devices(self) -> bool:
        if (accelerator := self.plan.config["trainer"]["accelerator"]) == "cpu":
            return True
        from torchbed.engine.devices import find_devices

        return len(find_devices(accelerator, -1)) > 1


def _short_and_exact(trainer: dict[str, Any], updates: int) -> dict[str, Any]:
    """The probe ends a run after `min_epochs`. The limits stay, since schedules go by them."""
    epochs, steps = trainer.get("max_epochs", 20), trainer.get("max_steps")
    accelerator = trainer.get("accelerator", "auto")
    limits = {
        key: EVALUATED_BATCHES if trainer.get(key, 1) else 0
        for key in ("limit_val_batches", "limit_test_batches")
    }
    return limits | {
        "min_epochs": EPOCHS,
        "max_epochs": epochs and max(epochs, EPOCHS),
        "max_steps": steps and max(steps, EPOCHS * updates),
        "max_time": None,
        "accelerator": "cpu" if accelerator == "auto" else accelerator,
        "devices": 1,
        "strategy": "ddp",
        "sync_batchnorm": False,
        "precision": 64 if trainer.get("precision") == 64 else 32,
        "compile": False,
        "deterministic": True,
        "tf32": False,
        "cudnn_benchmark": None,
        "check_val_every_n_epoch": 1,
        "val_check_interval": None,
        "validate_on_start": True,
        "log_every_n_steps": 1,
        "profile": False,
    }


def _run_quietly(plan: Plan, variant: Variant, init_method: str) -> Outcome:
    """Runs in a trial's process."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    forkserver.preload_here(slow_imports(plan))
    from torchbed.extras.check import trial  # It loads torch, which the command doesn't need.

    job = partial(trial.score if variant.stages else trial.train, plan, variant)
    return run_as_rank(plan, job, init_method)
