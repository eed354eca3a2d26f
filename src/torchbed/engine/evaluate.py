"""Validate, test and predict: every sample once, and no trace left in the training."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import torch

from torchbed.engine import rng
from torchbed.engine.batches import Part, Plan
from torchbed.engine.checkpoint import overlay_weights
from torchbed.engine.containers import on_host
from torchbed.engine.contracts import Data, Task
from torchbed.engine.metrics import Means, MetricObjects, Outcome, read_output
from torchbed.engine.runtime import Runtime
from torchbed.engine.streams import make_feed
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError

READ_EVERY = 64  # batches: the device needs the head start, and memory stays flat


class Evaluator:
    def __init__(self, task: Task, data: Data, runtime: Runtime, seed: int) -> None:
        self.task, self.data, self.runtime, self.seed = task, data, runtime, seed
        self._feeds: dict[str, tuple[Any, Any]] = {}

    def feeds(self, stage: str) -> dict[str, Any]:
        """The feeds of "val" or "test", under the prefixes of their metrics."""
        settings = self.runtime.settings
        splits = getattr(self.data, stage)
        plan = Plan(stage, self.seed, getattr(settings, f"limit_{stage}_batches"))
        if stage == "val" and settings.overfit_batches and plan.limit:
            splits = self.data.train_split(0)
            plan = Plan("train", self.seed, settings.overfit_batches, shuffle=self.data.shuffle)
        if splits is None or not plan.limit:
            return {}
        named = splits if isinstance(splits, Mapping) else {"": splits}
        feeds = {}
        for name, split in named.items():
            prefix = f"{stage}/{name}/" if name else f"{stage}/"
            if self._feeds.get(prefix, [None])[0] is split:
                self._feeds[prefix][1].measure()  # it may have grown
            else:
                self._feeds[prefix] = split, make_feed(split, self.data, self.runtime, plan)
            feeds[prefix] = self._feeds[prefix][1]
        return feeds

    def run(
        self, stage: str, weights: Mapping[str, Any], max_batches: int | None = None
    ) -> dict[str, Any]:
        """The stage's scalars and images, with `weights` in place of the task's own."""
        step = self.task.validation_step if stage == "val" else self.task.test_step
        results = {}
        with self._evaluating(weights):
            for prefix, feed in self.feeds(stage).items():
                values = self._score(stage, step, feed, max_batches)
                results.update({prefix + name: value for name, value in values.items()})
        return results

    def predict(self) -> list[Any]:
        """What `predict_step` returns for the test split's batches, in order, on every rank."""
        outputs = []
        with self._evaluating({}):
            for feed in self.feeds("test").values():
                batches = self._outputs(self.task.predict_step, feed)
                outputs += self._in_order([(part.position, on_host(out)) for part, out in batches])
        return outputs

    def _score(self, stage: str, step: Any, feed: Any, max_batches: int | None) -> dict[str, Any]:
        objects = MetricObjects(self.task.metrics, self.runtime)
        read: list[tuple[int, Outcome]] = []
        pending: list[tuple[int, Outcome]] = []
        for part, output in self._outputs(step, feed, max_batches):
            objects.update(output)
            outcome = read_output(output, part.size)
            outcome.hidden = None
            pending.append((part.position, outcome))
            if len(pending) == READ_EVERY:
                read += [(at, each.read()) for at, each in pending]
                pending = []
        outcomes = self._in_order(read + [(at, each.read()) for at, each in pending])
        if not outcomes:
            raise UsageError(
                f"data.{stage} gave no batch. It must not be empty, and must start anew each "
                "time that it is iterated (a generator doesn't)."
            )
        means = Means().add(outcomes)
        values = means.result() | objects.compute()
        return {**values, **self.task.reduce_epoch(stage, dict(values), means.outputs)}

    def _outputs(
        self, step: Callable[[Any], Any], feed: Any, max_batches: int | None = None
    ) -> Iterator[tuple[Part, Any]]:
        with closing(feed.batches(0)) as parts:
            for part in islice(parts, max_batches):
                if signals.received:
                    return
                if part.size:
                    with self.runtime.autocast():
                        output = step(self.runtime.move(part.batch))
                    yield part, output

    def _in_order(self, own: list[tuple[int, Any]]) -> list[Any]:
        """All ranks' items by position. The only point at which ranks meet, so none can hang."""
        ranks = self.runtime.gather((signals.received, own))
        if signum := max(signum for signum, _ in ranks):
            raise Interrupted(signum)
        pairs = [pair for _, items in ranks for pair in items]
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]

    @contextmanager
    def _evaluating(self, weights: Mapping[str, Any]) -> Iterator[None]:
        task, runtime = self.task, self.runtime
        modes = {module: module.training for module in task.modules()}
        trained = copy.deepcopy(task.state_dict()) if weights else {}
        try:
            if weights:
                overlay_weights(task, weights)
            runtime.share_buffers(task)
            task.eval()
            seed = rng.derive(self.seed, "evaluate", runtime.rank)
            with torch.no_grad(), rng.isolated(seed, runtime.device):
                yield
        finally:
            if weights:
                task.load_state_dict(trained)
            for module, training in modes.items():
                module.training = training
