"""The plan for `train.py`: a new run, a continued one, or a branch."""

import logging
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hydra.types import RunMode
from omegaconf import DictConfig

from torchbed.app.config import paths, stored
from torchbed.app.config.checks import check_arguments, check_targets
from torchbed.app.config.compare import Differences, differences
from torchbed.app.config.conventions import UNDECLARED_PATH
from torchbed.app.config.form import check_form
from torchbed.app.config.graph import root_arguments
from torchbed.app.config.masking import overrides_for_secrets
from torchbed.app.config.overrides import for_shell, key_of
from torchbed.app.config.roles import KEEP_THE_RUN, Roles
from torchbed.app.config.signatures import locate
from torchbed.app.config.trust import check_trust, remote_code_overrides, trust_override
from torchbed.app.config.values import GROUPS, Config, absolute, resolve, typed_overrides
from torchbed.app.config.yaml_source import read_yaml
from torchbed.app.launch.outcome import Outcome
from torchbed.app.run.changes import refuse_fixed, warn_of_lost_ties
from torchbed.app.run.commands import program, short_path
from torchbed.app.run.plan import Plan
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import assign, lookup
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, find_checkpoint, is_newest, run_folder_of
from torchbed.utils.sources import find_config
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)

_LISTED_DIFFERENCES = 6


@dataclass
class TrainingPlan(Plan):
    in_place: bool = False  # `ckpt_path` names this very folder
    typed_paths: Config = field(default_factory=dict)  # by key, before they became absolute

    # The first optimizer and the first save import these.
    slow_imports = ("torchbed.app.launch.preload_optimizer", "torch.utils.serialization")

    @classmethod
    def make(cls, composed: DictConfig, hydra: DictConfig, folder: Path) -> Self:
        plan, cwd = cls(resolve(composed, hydra), folder.resolve()), hydra.runtime.cwd
        if not (ckpt_path := plan.config.get("ckpt_path")):
            plan.typed_paths = paths.make_absolute(plan.config, cwd)
            plan.check(composed)
            return plan
        path = absolute(ckpt_path, cwd)
        plan.earlier, plan.checkpoint, _ = stored.read(path, "last")
        plan.config = stored.adopt(plan.earlier, plan.config, hydra)
        plan.check(composed)
        check_targets(plan.graph_to_build())  # first, or a misspelt key would count as a fixed one
        source = run_folder_of(plan.checkpoint) if plan.checkpoint else Path(path).resolve()
        plan._choose_folder(source, composed, hydra)
        refuse_fixed(plan.earlier, plan.config, is_branch=not plan.in_place)
        if source:
            composed_then = Run(source, missing_ok=True).composed_config
            warn_of_lost_ties(composed_then, plan.earlier, plan.config)
        return plan

    def _choose_folder(self, source: Path | None, composed: DictConfig, hydra: DictConfig) -> None:
        """A run goes on in its own folder from its newest checkpoint. All else is a branch."""
        is_at_newest = source and (not self.checkpoint or is_newest(self.checkpoint, source))
        typed = map(key_of, typed_overrides(hydra, "hydra"))
        is_chosen = hydra.mode == RunMode.MULTIRUN or "hydra.run.dir" in typed
        if source and is_at_newest and (not is_chosen or source == self.folder):
            self.folder, self.in_place = source, True
        elif not is_chosen and self.folder.parent.name == str(composed.name):
            # Hydra made the path from the default name, and the branch has the run's.
            self.folder = self.folder.parents[1] / str(self.config["name"]) / self.folder.name

    def enter_folder(self) -> None:
        held = self.run.config
        if not held and self.run.checkpoints:
            held = stored.read(str(self.folder), "last").config
        if held:
            check_form(held, self.folder)
            self._resume_if_same_run(held)
        if self.config["seed"] is None:
            self.config["seed"] = secrets.randbelow(2**31)

    def _resume_if_same_run(self, held: Config) -> None:
        config, status, is_saved = self.config, self.run.result.get("status"), self.run.checkpoints
        taken = {"seed": held.get("seed")} if config["seed"] is None else {}
        if self.in_place:
            taken["ckpt_path"] = held.get("ckpt_path")  # where the run came from
        check_trust(taken, config["trusted_targets"])
        config.update(taken)
        check_arguments("", locate("_target_", config["_target_"]), root_arguments(config))
        for key, value in self.typed_paths.items():
            if lookup(held, key) == value:  # it was a name, although a folder has it by now
                assign(config, key, value)

        roles = Roles(config)
        changed = {
            key: values
            for key, values in differences(held, config).items()
            if key != "changes" and not roles.has(key, *KEEP_THE_RUN)
        }
        for key in [key for key in changed if roles.has(key, UNDECLARED_PATH)]:
            old, new = map(show, changed.pop(key))
            log.warning("%s", printable(f"{key} was {old} in this run, and is now {new}."))
        foreign = {key: values for key, values in changed.items() if not roles.has(key, Role.LIMIT)}
        has_nothing_to_lose = status == "failed" and not is_saved
        if foreign and not (self.in_place or has_nothing_to_lose):
            raise _another_experiment(self.folder, foreign)
        self.is_done = status == "finished" and not changed
        if is_saved and not self.is_done:
            self.checkpoint, self.earlier = find_checkpoint(self.folder, "last"), held
            if "changes" in held:
                config["changes"] = held["changes"]

    def next_steps(self, outcome: Outcome) -> list[str]:
        if outcome.status == "interrupted":
            return [f"Interrupted. To continue:\n  {self._command('train', GROUPS)}"]
        if not self.config["test"] and self.config["trainer"].get("limit_val_batches") == 0:
            return []  # it was told to score nothing
        best, last = outcome.result.get("best_step"), outcome.result.get("global_step")
        stages = {name.partition("/")[0] for name in outcome.result.get("metrics", ())}
        has_only_val = self.config["test"] and "val" in stages and "test" not in stages
        evaluate = self._command("eval", ("model", "data"))
        return [
            f"\nScores of the weights at step {best} of {last}.",
            f"Evaluate: {evaluate}{' mode=validate' if has_only_val else ''}",
        ]

    def _command(self, name: str, groups: tuple[str, ...]) -> str:
        """A command for this run. It builds the `groups`, and so needs their secrets."""
        arguments = [for_shell("ckpt_path", short_path(self.folder)), trust_override(self.config)]
        log_dir = self.config["paths"]["log_dir"]
        if "logger" in groups and log_dir != absolute(_default_log_dir()):
            arguments.append(for_shell("paths.log_dir", log_dir))  # a tracker's store may be there
        arguments += remote_code_overrides(self.config)
        arguments += overrides_for_secrets(self.config, groups)
        return printable(" ".join([program(name), *filter(None, arguments)]))


def _default_log_dir() -> str:
    return read_yaml(find_config("paths/default.yaml"))[1].get("log_dir", "")


def _another_experiment(folder: Path, changed: Differences) -> UsageError:
    lines = [f"{folder} holds another experiment:"]
    for key, (old, new) in list(changed.items())[:_LISTED_DIFFERENCES]:
        lines.append(printable(f"  {key}: {show(old)} there, {show(new)} here"))
    if len(changed) > _LISTED_DIFFERENCES:
        lines.append(f"  and {len(changed) - _LISTED_DIFFERENCES} more")
    lines.append("Choose another hydra.run.dir, or change that run with ckpt_path=...")
    return UsageError("\n".join(lines))
