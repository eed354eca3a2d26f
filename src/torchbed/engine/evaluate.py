"""Validate, test and predict: each sample counts once, and the training is not affected."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import torch

from torchbed.engine import rng
from torchbed.engine.checkpoints import overlay_weights
from torchbed.engine.containers import on_host
from torchbed.engine.contracts import Data
from torchbed.engine.feeds import Feed, FeedOptions, MicroBatch, make_feed
from torchbed.engine.metrics import Means, MetricObjects
from torchbed.engine.parallel import Strategy
from torchbed.engine.step_output import StepResult, read_output
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError

READ_EVERY = 64  # batches between two waits for the device; more would only cost memory


class Evaluator:
    def __init__(self, data: Data, strategy: Strategy, seed: int) -> None:
        self.data, self.strategy, self.seed = data, strategy, seed
        self.task, self.runtime = strategy.task, strategy.runtime
        self._feeds: dict[str, tuple[Any, Feed]] = {}  # each with the split that it reads

    def feeds(self, stage: str) -> dict[str, Feed]:
        """The feeds of "val" or "test", under the prefixes of their metrics."""
        settings = self.runtime.settings
        splits = getattr(self.data, stage)
        options = FeedOptions(stage, self.seed, getattr(settings, f"limit_{stage}_batches"))
        if stage == "val" and settings.overfit_batches and options.limit:
            splits, limit = self.data.train_split(0), settings.overfit_batches
            options = FeedOptions("train", self.seed, limit, shuffle=self.data.shuffle)
        if splits is None or not options.limit:
            return {}
        named = splits if isinstance(splits, Mapping) else {"": splits}
        prefixed = {f"{stage}/{name}/" if name else f"{stage}/": x for name, x in named.items()}
        for prefix, split in prefixed.items():
            if prefix in self._feeds and self._feeds[prefix][0] is split:
                self._feeds[prefix][1].measure()  # it may have grown
            else:
                self._feeds[prefix] = split, make_feed(split, self.data, self.runtime, options)
        return {prefix: self._feeds[prefix][1] for prefix in prefixed}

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
                outputs += self._in_order([(each.position, on_host(x)) for each, x in batches])
        return outputs

    def _score(self, stage: str, step: Any, feed: Feed, max_batches: int | None) -> dict[str, Any]:
        objects = MetricObjects(self.task.metrics, self.runtime)
        done: list[tuple[int, StepResult]] = []
        pending: list[tuple[int, StepResult]] = []  # still on the device
        for micro_batch, output in self._outputs(step, feed, max_batches):
            objects.update(output)
            pending.append((micro_batch.position, read_output(output, micro_batch)))
            if len(pending) == READ_EVERY:
                done += [(position, result.on_host()) for position, result in pending]
                pending = []
        done += [(position, result.on_host()) for position, result in pending]
        results = self._in_order(done)
        if not results:
            raise UsageError(
                f"data.{stage} gave no batch. It must not be empty, and must start anew each "
                "time that it is iterated (a generator doesn't)."
            )
        means = Means().add(results)
        values = means.result() | objects.compute()
        return {**values, **self.task.reduce_epoch(stage, dict(values), means.outputs)}

    def _outputs(
        self, step: Callable[[Any], Any], feed: Any, max_batches: int | None = None
    ) -> Iterator[tuple[MicroBatch, Any]]:
        with closing(feed.batches(0)) as batches:
            for micro_batch in islice(batches, max_batches):
                if signals.received:
                    return
                output = self.strategy.evaluation_step(step, micro_batch)
                if micro_batch.size:
                    yield micro_batch, output

    def _in_order(self, own: list[tuple[int, Any]]) -> list[Any]:
        """All ranks' items by position. Ranks wait for each other only here, so none can hang."""
        ranks = self.runtime.all_gather_object((signals.received, own))
        if signum := max(signum for signum, _ in ranks):
            raise Interrupted(signum)
        pairs = [pair for _, items in ranks for pair in items]
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]

    @contextmanager
    def _evaluating(self, weights: Mapping[str, Any]) -> Iterator[None]:
        """Eval mode, `weights` and separate randomness, all undone afterwards."""
        task, runtime = self.task, self.runtime
        modes = {module: module.training for module in task.modules()}
        trained = copy.deepcopy(task.state_dict()) if weights else {}
        try:
            if weights:
                overlay_weights(task, weights)
            self.strategy.start_evaluation()
            task.eval()
            seed = rng.derive(self.seed, "evaluate", runtime.rank)
            with torch.no_grad(), rng.isolated(seed, runtime.device):
                yield
        finally:
            if weights:
                task.load_state_dict(trained)
            for module, training in modes.items():
                module.training = training
