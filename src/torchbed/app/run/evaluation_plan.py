"""The plan for `eval.py`: a checkpoint's config, in a folder of its own."""

import logging
from pathlib import Path
from typing import Self

from omegaconf import DictConfig

from torchbed.app.config import stored
from torchbed.app.config.compare import differences
from torchbed.app.config.overrides import key_of
from torchbed.app.config.roles import Roles
from torchbed.app.config.signatures import locate
from torchbed.app.config.values import Config, absolute, is_evaluation, resolve, typed_overrides
from torchbed.app.run.plan import Plan
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import is_below, lookup
from torchbed.utils.roles import Role

log = logging.getLogger(__name__)


class EvaluationPlan(Plan):
    @classmethod
    def make(cls, composed: DictConfig, hydra: DictConfig, folder: Path) -> Self:
        config, typed = resolve(composed, hydra), typed_overrides(hydra)
        if not config.get("ckpt_path"):
            raise UsageError("Evaluation needs trained weights: ckpt_path=RUN")
        cwd = hydra.runtime.cwd
        saved, checkpoint, evaluating = stored.read(absolute(config["ckpt_path"], cwd), "best")
        running = evaluating if config["mode"] in ("test", "validate") else []
        nodes = {name: lookup(saved, f"callbacks.{name}") for name in running}
        callbacks = {name: node for name, node in nodes.items() if node}
        chosen = {}
        if "callbacks" in map(key_of, typed) and config["mode"] in ("test", "validate"):
            chosen = config["callbacks"] = _evaluating(config.get("callbacks") or {})
        _refuse_plug_ins(typed, chosen or callbacks, bool(chosen))
        config = stored.adopt(_for_evaluation(saved, config["name"], callbacks), config, hydra)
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
        needs_data = self.needs_data()
        if graph.get("input") or not needs_data:
            batch_size = graph["data"].get("batch_size", 64)
            graph["data"] = {"_target_": "torchbed.engine.Data", "batch_size": batch_size}
        if not needs_data:
            graph["trainer"]["devices"] = 1
        return graph

    def needs_data(self) -> bool:
        return locate("_target_", self.config["_target_"]).needs_data


def _evaluating(callbacks: Config) -> Config:
    """Those of the typed callbacks that have an `on_evaluate`."""
    from torchbed.engine import Callback

    found = {}
    for name, node in callbacks.items():
        if isinstance(node, dict) and "_target_" in node:
            kind = locate(f"callbacks.{name}._target_", node["_target_"])
            if getattr(kind, "on_evaluate", Callback.on_evaluate) is not Callback.on_evaluate:
                found[name] = node
    return found


def _refuse_plug_ins(typed: list[str], callbacks: Config, are_chosen: bool) -> None:
    for override in typed:
        key = key_of(override).replace("/", ".")
        is_running = is_below(key, [f"callbacks.{name}" for name in callbacks])
        is_running |= key == "callbacks" and are_chosen
        if is_below(key, ["callbacks", "logger"]) and not is_running:
            raise UsageError(
                f"{override}: an evaluation runs no callbacks or loggers, but for those "
                "with an on_evaluate, and writes its results to result.json. Leave it out."
            )


def _for_evaluation(saved: Config, name: str, callbacks: Config) -> Config:
    """On this machine's best device, unless the run chose the CPU. It needs no extra's strategy."""
    trainer = saved["trainer"]
    if trainer.get("accelerator") != "cpu":
        trainer = {**trainer, "accelerator": "auto", "devices": 1, "strategy": "ddp"}
    elif trainer.get("strategy", "ddp") != "ddp":
        trainer = {**trainer, "devices": 1, "strategy": "ddp"}
    return {**saved, "name": name, "trainer": trainer, "callbacks": callbacks, "logger": {}}


def _check_changes(saved: Config, config: Config) -> None:
    roles = Roles(config)
    for key, (old, new) in differences(saved, config).items():
        if key in ("seed", "weights_path"):
            raise stored.refuse_change(key, old, new, "a checkpoint has its own")
        if roles.has(key, Role.SPLIT):
            log.warning("With another %s, samples that the run trained on may be scored.", key)
