"""Validate, test and predict. Each sample counts once, and the task is left as it was found."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, Self

import torch

from torchbed.engine import rng
from torchbed.engine.batches import Feed, FeedOptions, MicroBatch
from torchbed.engine.containers import on_host
from torchbed.engine.cursor import Cursor, RecordedFeed, make_feed, read_whole_split
from torchbed.engine.hooks import Hooks
from torchbed.engine.loggable import loggables_of
from torchbed.engine.metric_objects import ConfiguredMetrics
from torchbed.engine.metrics import Means, StepResult, read_output
from torchbed.engine.strategy import Strategy
from torchbed.engine.streams import StreamFeed
from torchbed.engine.weights import using_weights
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError

log = logging.getLogger(__name__)

SAY_EVERY = 30  # seconds between two messages, without which a long evaluation looks like a hang
READ_EVERY = 64  # batches between two waits for the device


class Prediction(NamedTuple):
    output: Any  # of `predict_step`
    size: int | None  # the samples in its batch, or None if that isn't certain
    indices: Any = None  # those samples' indices, if a loader has chosen them from a Dataset


class Evaluator:
    def __init__(self, strategy: Strategy, hooks: Hooks, cursor: Cursor | None = None) -> None:
        self.strategy, self.hooks, self.data = strategy, hooks, hooks.context.data
        self.task, self.runtime, self.seed = strategy.task, strategy.runtime, strategy.seed
        self.higher_is_better: dict[str, bool] = {}  # for the metrics whose objects say it
        self.needs_split = True  # If not, the callbacks score a stage that has no split.
        # A run of an earlier release keeps its scores, which are those of the first batches.
        self.spreads_limits = self.data.split_record.get("revision") != 1
        self._cursor = cursor
        self._feeds: dict[str, Feed] = {}
        strategy.cleanup.callback(self.close)

    def run(
        self,
        stage: str,
        weights: Mapping[str, Any] = {},
        progress: Mapping[str, Any] | None = None,
        max_batches: int | None = None,
    ) -> dict[str, Any]:
        """The values of "val" or "test", with `weights` and `progress` in place of the task's own.

        With `max_batches` it is a sanity check, which runs no callback.
        """
        if not ((feeds := self.feeds(stage)) or self.has_stage(stage)):
            return {}
        values: dict[str, Any] = {}
        with self.evaluating(weights, progress):
            for prefix, feed in feeds.items():
                values |= self.score_split(stage, prefix, feed, max_batches)
            logged = {} if max_batches else self.call_callbacks(stage)
        if clashes := values.keys() & logged.keys():
            raise UsageError(f"Both the task and a callback give {min(clashes)}. Rename one.")
        return values | logged

    def score_split(
        self, stage: str, prefix: str, feed: Feed, max_batches: int | None
    ) -> dict[str, Any]:
        step = self.task.validation_step if stage == "val" else self.task.test_step
        configured = ConfiguredMetrics(self.task.metrics, self.runtime)  # These get `preds`.
        task_metrics = self.strategy.task_metrics  # The task keeps and updates these itself.
        task_metrics.reset()
        own: list[tuple[int, StepResult]] = []  # this rank's results, each with its position
        with closing(self._batches(step, feed, lambda: len(own) == max_batches)) as batches:
            for micro_batch, output in self.strategy.run_steps(step, batches):
                result = read_output(output, micro_batch, task_metrics)
                if output is not None:
                    configured.update(output)
                    own.append((micro_batch.position, result))
                    if len(own) % READ_EVERY == 0:  # This frees the device's memory.
                        own[-READ_EVERY:] = [(at, x.on_host()) for at, x in own[-READ_EVERY:]]
        if not (results := self._gather_in_order([(at, x.on_host()) for at, x in own])):
            raise UsageError(
                f"data.{stage} gave no batch, or {step.__name__} returned None for each. The split "
                "must not be empty, and must start anew each time that it is iterated (a "
                "generator doesn't)."
            )
        means = Means().add(results)
        values = means.result()
        for scores, higher_is_better in (configured.compute(), task_metrics.compute()):
            values |= scores
            self.higher_is_better |= {prefix + name: x for name, x in higher_is_better.items()}
        reduced = self.task.reduce_epoch(stage, dict(values), means.outputs)
        task_metrics.refuse_averaged_values()
        return loggables_of({**values, **reduced}, prefix)

    def predict(self) -> list[Prediction]:
        """What `predict_step` returns for the test split's batches, in order, on every rank."""
        predictions, step = [], self.task.predict_step
        with self.evaluating():
            for feed in self.feeds("test").values():
                order, own = feed.fix_order() if isinstance(feed, StreamFeed) else {}, []
                with closing(self._batches(step, feed, lambda: False)) as batches:
                    for each, output in self.strategy.run_steps(step, batches):
                        prediction = Prediction(
                            on_host(output), each.size, order.get(each.position)
                        )
                        own.append((each.position, prediction))
                predictions += self._gather_in_order(own)
        return predictions

    @contextmanager
    def evaluating(
        self, weights: Mapping[str, Any] = {}, progress: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Eval mode, no gradients and separate randomness. Afterwards the task is as before."""
        task, runtime = self.task, self.runtime
        current = task.trainer_progress.state_dict()
        with ExitStack() as undo:
            undo.callback(task.trainer_progress.set, **current)
            task.trainer_progress.set(**(progress or current))
            undo.enter_context(self.strategy.task_metrics.restoring())
            undo.enter_context(using_weights(task, weights))
            undo.enter_context(self.strategy.evaluating())
            task.eval()
            seed = rng.derive(self.seed, "evaluate", runtime.rank)
            with torch.no_grad(), rng.isolated(seed, runtime.device):
                yield

    def call_callbacks(self, stage: str) -> dict[str, Any]:
        """What the callbacks log in `on_evaluate`."""
        with ExitStack() as stack:  # A callback may leave a loader in its middle.

            def batches(split: Any) -> Iterator[Any]:
                whole = read_whole_split(split, self.data, self.runtime, self.seed)
                return stack.enter_context(closing(whole))

            return self.hooks.call_on_evaluate(stage, batches)

    def feeds(self, stage: str) -> dict[str, Feed]:
        """A feed for each split of "val" or "test", under the prefix of its metrics."""
        settings, training = self.runtime.settings, self._cursor and self._cursor.feed
        splits, limit = getattr(self.data, stage), getattr(settings, f"limit_{stage}_batches")
        options = FeedOptions(stage, self.seed, limit, batch_size_of=self.task.batch_size)
        if self.spreads_limits and not (stage == "val" and settings.overfit_batches):
            options = options._replace(spreads_limit=True)
        if stage == "val" and settings.overfit_batches and limit:  # It scores the training batches.
            if isinstance(training, RecordedFeed):
                return {"val/": training}
            split = training.split if training else self.data.train_split(0)
            splits = None if split is None else {"": split}  # The data may not have made it yet.
            kept = training.options.kept if training else {}  # A stored run keeps its order.
            options = options._replace(
                name="train", limit=settings.overfit_batches, shuffle=self.data.shuffle, kept=kept
            )
        if splits is None or not limit:
            return {}
        named = splits if isinstance(splits, Mapping) else {"": splits}
        prefixed = {f"{stage}/{name}/" if name else f"{stage}/": x for name, x in named.items()}
        for prefix, split in prefixed.items():
            earlier = self._feeds.get(prefix)
            self._feeds[prefix] = make_feed(split, self.data, self.runtime, options, earlier)
        return {prefix: self._feeds[prefix] for prefix in prefixed}

    def has_stage(self, stage: str) -> bool:
        is_on = getattr(self.runtime.settings, f"limit_{stage}_batches")
        return bool(self.feeds(stage) or (is_on and not self.needs_split))

    def require_split(self, stage: str, or_callbacks: bool = False) -> Self:
        """Refuses data that has nothing for this stage."""
        if or_callbacks and self.data.val is None:
            self.needs_split = not self.hooks.listeners["on_evaluate"]
        if not self.has_stage(stage):
            raise UsageError(
                f"There is nothing to evaluate: the data has no {stage} split, "
                f"or trainer.limit_{stage}_batches is 0."
            )
        return self

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()

    def _batches(
        self, step: Callable[[Any], Any], feed: Feed, has_enough: Callable[[], bool]
    ) -> Generator[MicroBatch, None, None]:
        """Yields those of this rank's batches that have samples, until a stop signal comes."""
        due = time.monotonic() + SAY_EVERY
        with closing(feed.batches(0)) as batches:
            for done, micro_batch in enumerate(batches):
                if signals.received:
                    return
                if time.monotonic() >= due:
                    due = time.monotonic() + SAY_EVERY
                    log.info("%s: %d/%s batches", step.__name__, done, feed.length or "?")
                if micro_batch.batch is not None:
                    yield micro_batch
                if has_enough():
                    return

    def _gather_in_order(self, own: list[tuple[int, Any]]) -> list[Any]:
        """All ranks' items, sorted by their positions. It raises if any rank got a stop signal."""
        ranks = self.runtime.all_gather_object((signals.received, own))
        if signum := max(signum for signum, _ in ranks):
            raise Interrupted(signum)
        pairs = [pair for _, items in ranks for pair in items]
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]
