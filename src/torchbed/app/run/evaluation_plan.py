"""The plan for `eval.py`: a checkpoint's config, in a folder of its own."""

import logging
from pathlib import Path
from typing import Self

from omegaconf import DictConfig

from torchbed.app.config import stored
from torchbed.app.config.compare import differences
from torchbed.app.config.overrides import key_of
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import Config, absolute, is_evaluation, resolve
from torchbed.app.run.plan import Plan
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import is_below
from torchbed.utils.roles import Role

log = logging.getLogger(__name__)


class EvaluationPlan(Plan):
    @classmethod
    def make(cls, composed: DictConfig, hydra: DictConfig, folder: Path) -> Self:
        config, typed = resolve(composed, hydra), hydra.overrides.task
        for override in typed:
            if is_below(key_of(override).replace("/", "."), ["callbacks", "logger"]):
                raise UsageError(
                    f"{override}: an evaluation runs no callbacks or loggers, and writes its "
                    "results to result.json. Leave it out."
                )
        if not config.get("ckpt_path"):
            raise UsageError("Evaluation needs trained weights: ckpt_path=RUN")
        cwd = hydra.runtime.cwd
        saved, checkpoint = stored.read(absolute(config["ckpt_path"], cwd), "best")
        config = stored.adopt(_for_evaluation(saved, config["name"]), config, typed, cwd)
        _check_changes(saved, config)
        plan = cls(config, folder.resolve(), checkpoint, saved)
        plan.check(composed)
        return plan

    def enter_folder(self) -> None:
        held = self.run.config
        if self.run.checkpoints or (held and not is_evaluation(held)):
            raise UsageError(f"{self.folder} holds a run. Give the evaluation a folder of its own.")

    def graph(self) -> Config:
        graph = super().graph()
        exports = graph["mode"] == "export"
        if exports or graph.get("input"):  # neither needs the run's data
            batch_size = graph["data"].get("batch_size", 64)
            graph["data"] = {"_target_": "torchbed.engine.Data", "batch_size": batch_size}
        if exports:
            graph["trainer"]["devices"] = 1
        return graph


def _for_evaluation(saved: Config, name: str) -> Config:
    """Without plug-ins, and on this machine's best device unless the run chose the CPU."""
    trainer = saved["trainer"]
    if trainer.get("accelerator") != "cpu":
        trainer = {**trainer, "accelerator": "auto", "devices": 1, "strategy": "ddp"}
    return {**saved, "name": name, "trainer": trainer, "callbacks": {}, "logger": {}}


def _check_changes(saved: Config, config: Config) -> None:
    roles = Roles(config)
    for key, (old, new) in differences(saved, config).items():
        if key in ("seed", "weights_path"):
            raise stored.refuse_change(key, old, new, "a checkpoint has its own")
        if roles.has(key, Role.SPLIT):
            log.warning("With another %s, samples that the run trained on may be scored.", key)
