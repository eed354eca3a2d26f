"""`eval.py`: its plan, and the root of its object graph."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, Literal

from omegaconf import DictConfig

from torchbed.app import stored
from torchbed.app.changes import cannot_change
from torchbed.app.compare import differences
from torchbed.app.compose import absolute, typed_overrides
from torchbed.app.experiment import Experiment, enabled
from torchbed.app.overrides import key_of
from torchbed.app.plan import Plan
from torchbed.app.roles import Roles
from torchbed.app.targets import locate
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config, is_below, lookup
from torchbed.utils.roles import Role


class EvaluationPlan(Plan):
    """A checkpoint's config, in a folder of its own."""

    def find_start(self, composed: DictConfig, hydra: DictConfig) -> None:
        if not (path := self.config.get("ckpt_path")):
            raise UsageError("Evaluation needs trained weights: ckpt_path=RUN")
        saved, self.checkpoint, evaluating = stored.read(absolute(path, hydra.runtime.cwd), "best")
        callbacks = {name: lookup(saved, f"callbacks.{name}") for name in evaluating}
        callbacks = self._choose_callbacks(enabled(callbacks), typed_overrides(hydra))
        # It runs on this machine's best device, unless the run chose the CPU, and needs no extra.
        trainer = dict(saved["trainer"])
        if trainer.get("accelerator") != "cpu":
            trainer.update(accelerator="auto", devices=1, strategy="ddp")
        elif trainer.get("strategy", "ddp") != "ddp":
            trainer.update(devices=1, strategy="ddp")
        own = {
            "name": self.config["name"],
            "trainer": trainer,
            "callbacks": callbacks,
            "logger": {},
        }
        self.earlier, self.config = saved, stored.adopt(saved | own, self.config, hydra)

        roles = Roles(self.config)
        for key, (old, new) in differences(saved, self.config).items():
            if key in ("seed", "weights_path"):
                raise cannot_change(key, old, new, "a checkpoint has its own")
            is_test_file = roles.has(key, Role.INPUT_PATH) and self.config["mode"] != "validate"
            if roles.has(key, Role.SPLIT) and not is_test_file:
                raise UsageError(
                    f"With another {key}, samples that the run trained on might be scored. Leave "
                    "it out. To score other data, give it as the test split."
                )
        self.check(composed)

    def enter_folder(self) -> None:
        held = self.run.config
        if self.run.checkpoints or (held and not held.get("mode")):
            raise UsageError(f"{self.folder} holds a run. Give the evaluation a folder of its own.")

    def graph(self) -> Config:
        graph, needs_data = super().graph(), self.needs_data()
        if graph.get("input") or not needs_data:
            batch_size = graph["data"].get("batch_size", 64)
            graph["data"] = {"_target_": "torchbed.engine.Data", "batch_size": batch_size}
        if not needs_data:
            graph["trainer"]["devices"] = 1
        return graph

    def needs_data(self) -> bool:
        return locate("_target_", self.config["_target_"]).needs_data

    def _choose_callbacks(self, of_run: Config, typed: list[str]) -> Config:
        """Only callbacks with an `on_evaluate` run. Returns the run's, and refuses other keys."""
        from torchbed.engine import Callback

        is_scoring, chosen = self.config["mode"] in ("test", "validate"), {}
        if is_scoring and "callbacks" in map(key_of, typed):
            for name, node in (self.config.get("callbacks") or {}).items():
                kind = lookup(node, "_target_") and locate(f"callbacks.{name}", node["_target_"])
                if getattr(kind, "on_evaluate", Callback.on_evaluate) is not Callback.on_evaluate:
                    chosen[name] = node
            self.config["callbacks"] = chosen
        of_run = of_run if is_scoring else {}
        for override in typed:
            key = key_of(override).replace("/", ".")
            is_running = is_below(key, [f"callbacks.{name}" for name in chosen or of_run])
            is_running |= key == "callbacks" and bool(chosen)
            if is_below(key, ["callbacks", "logger"]) and not is_running:
                raise UsageError(
                    f"{override}: an evaluation runs no callbacks or loggers, but for those "
                    "with an on_evaluate, and writes its results to result.json. Leave it out."
                )
        return of_run


@dataclass(kw_only=True)
class Evaluation(Experiment):
    """An extra adds a mode as a subclass, with an option in the group `mode` that names it."""

    mode: Literal["test", "validate", "predict"]
    input: Annotated[str | None, Role.INPUT_PATH]
    accept_changed_code: bool = False

    needs_data: ClassVar[bool] = True  # If not, no data is built, and one process does the work.

    def run(self, plan: Plan) -> dict[str, Any]:
        from torchbed.app.trained_run import TrainedRun
        from torchbed.engine import checkpoints

        if self.input and self.mode != "predict":
            raise UsageError(f"input={self.input} goes with mode=predict.")
        assert plan.checkpoint
        saved = checkpoints.read(plan.checkpoint, lazily=True)
        self.trained = TrainedRun(plan, saved)
        if self.accept_changed_code or self.input or not self.needs_data:
            self.trained.warn_of_changed_code()
        elif self.mode not in ("test", "validate") and self.trained.changed_code:
            with self.trainer.restoring(self.model, self.data, plan.checkpoint) as evaluator:
                self.trained.check_changed_code(evaluator)
        return {
            "mode": self.mode,
            "global_step": saved["global_step"],
            **self.evaluate(plan, saved),
        }

    def evaluate(self, plan: Plan, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns the mode's entries for `result.json`. `saved` is the checkpoint."""
        if self.mode == "predict":
            from torchbed.app.predict import predict

            return predict(self.trainer, self.model, self.data, plan, saved["spec"])
        from torchbed.engine.loggable import scalars_of

        stage, callbacks = "test" if self.mode == "test" else "val", enabled(self.callbacks)
        arguments = self.model, self.data, plan.checkpoint, callbacks, plan.folder
        with self.trainer.restoring(*arguments) as evaluator:
            evaluator.require_split(stage, or_callbacks=True)
            if not self.accept_changed_code:
                self.trained.check_changed_code(evaluator)
            metrics = scalars_of(evaluator.run(stage))
            version = self.trained.version_now(evaluator)
            self.trained.warn_of_drift(metrics, evaluator)
        return {
            "metrics": metrics,
            "version": asdict(version),
            "run_start_id": self.trained.start_id,
        }
