"""Validate, test and predict: each sample counts once, and the training is not affected."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import torch

from torchbed.engine import rng
from torchbed.engine.checkpoints import weights_swapped
from torchbed.engine.containers import on_host
from torchbed.engine.contracts import Data
from torchbed.engine.feeds import (
    Feed,
    FeedOptions,
    MicroBatch,
    RecordedFeed,
    can_read_whole,
    make_feed,
    read_whole,
)
from torchbed.engine.hooks import Hooks
from torchbed.engine.loggable import loggables_of
from torchbed.engine.metrics import Means, MetricObjects
from torchbed.engine.modules import modes_restored
from torchbed.engine.parallel import Strategy
from torchbed.engine.step_output import StepResult, read_output
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError

log = logging.getLogger(__name__)

SAY_EVERY = 30  # seconds; a long evaluation would look like a hang
READ_EVERY = 64  # batches between two waits for the device; more would only cost memory


class Prediction(NamedTuple):
    output: Any  # of `predict_step`
    size: int | None  # the samples in its batch; None if that is in doubt


class Evaluator:
    def __init__(
        self, data: Data, strategy: Strategy, hooks: Hooks, training_feed: Feed | None = None
    ) -> None:
        self.data, self.strategy, self.hooks, self.seed = data, strategy, hooks, hooks.seed
        self.task, self.runtime = strategy.task, strategy.runtime
        self.higher_is_better: dict[str, bool] = {}  # of the metrics whose objects say it
        self._training_feed = training_feed
        self._feeds: dict[str, tuple[Any, Feed]] = {}  # each with the split that it reads

    def feeds(self, stage: str) -> dict[str, Feed]:
        """The feeds of "val" or "test", under the prefixes of their metrics."""
        settings = self.runtime.settings
        splits = getattr(self.data, stage)
        options = FeedOptions(stage, self.seed, getattr(settings, f"limit_{stage}_batches"))
        if stage == "val" and settings.overfit_batches and options.limit:
            if isinstance(self._training_feed, RecordedFeed):
                return {"val/": self._training_feed}
            splits, limit = self.data.train_split(0), settings.overfit_batches
            options = FeedOptions("train", self.seed, limit, shuffle=self.data.shuffle)
            if self._training_feed:
                options = options._replace(stores_order=self._training_feed.options.stores_order)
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
        self,
        stage: str,
        weights: Mapping[str, Any],
        progress: Mapping[str, Any] | None = None,
        max_batches: int | None = None,
    ) -> dict[str, Any]:
        """The stage's values, with `weights` and their `progress` in place of the task's own.

        With `max_batches` it is a sanity check, which runs no callback.
        """
        step = self.task.validation_step if stage == "val" else self.task.test_step
        values: dict[str, Any] = {}
        with self.evaluating(weights, progress):
            for prefix, feed in (feeds := self.feeds(stage)).items():
                values |= self._score(stage, prefix, step, feed, max_batches)
            logged = self.call_callbacks(stage) if feeds and not max_batches else {}
        for name in values.keys() & logged.keys():
            raise UsageError(f"Both the task and a callback give {name}. Rename one.")
        return values | logged

    def call_callbacks(self, stage: str) -> dict[str, Any]:
        with ExitStack() as stack:  # a callback may leave a loader in its middle
            return self.hooks.evaluate(
                stage, lambda split: stack.enter_context(closing(self._whole_split(split)))
            )

    def predict(self) -> list[Prediction]:
        """What `predict_step` returns for the test split's batches, in order, on every rank."""
        outputs = []
        with self.evaluating({}):
            for feed in self.feeds("test").values():
                own = []
                with closing(self._batches(self.task.predict_step, feed)) as batches:
                    for each, output in self.strategy.run_steps(self.task.predict_step, batches):
                        size = None if each.is_guessed else each.size
                        own.append((each.position, Prediction(on_host(output), size)))
                outputs += self._in_order(own)
        return outputs

    @contextmanager
    def evaluating(
        self, weights: Mapping[str, Any], progress: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Eval mode, `weights` and separate randomness, all undone afterwards."""
        task, runtime = self.task, self.runtime
        seed = rng.derive(self.seed, "evaluate", runtime.rank)
        present = task.trainer_progress.state_dict()
        try:
            task.trainer_progress.set(**(progress or present))
            with modes_restored(task), weights_swapped(task, weights):
                self.strategy.start_evaluation()
                task.eval()
                try:
                    with torch.no_grad(), rng.isolated(seed, runtime.device):
                        yield
                finally:
                    self.strategy.end_evaluation()
        finally:
            task.trainer_progress.set(**present)

    def _score(
        self, stage: str, prefix: str, step: Any, feed: Feed, max_batches: int | None
    ) -> dict[str, Any]:
        objects = MetricObjects(self.task.metrics, self.runtime)
        done: list[tuple[int, StepResult]] = []
        pending: list[tuple[int, StepResult]] = []  # still on the device

        def has_enough() -> bool:
            return len(done) + len(pending) == max_batches

        with closing(self._batches(step, feed, has_enough)) as batches:
            for micro_batch, output in self.strategy.run_steps(step, batches):
                if output is None:
                    continue
                objects.update(output)
                pending.append((micro_batch.position, read_output(output, micro_batch)))
                if len(pending) == READ_EVERY:
                    done += [(position, result.on_host()) for position, result in pending]
                    pending = []
        done += [(position, result.on_host()) for position, result in pending]
        if not (results := self._in_order(done)):
            raise UsageError(
                f"data.{stage} gave no batch, or {step.__name__} returned None for each. The split "
                "must not be empty, and must start anew each time that it is iterated (a "
                "generator doesn't)."
            )
        means = Means().add(results)
        values = means.result() | objects.compute()
        self.higher_is_better |= {prefix + n: x for n, x in objects.higher_is_better.items()}
        extra = self.task.reduce_epoch(stage, dict(values), means.outputs)
        return loggables_of({**values, **extra}, prefix)

    def _batches(
        self, step: Callable[[Any], Any], feed: Any, has_enough: Callable[[], bool] = bool
    ) -> Generator[MicroBatch, None, None]:
        """This rank's batches that have samples, until a signal comes."""
        due = time.monotonic() + SAY_EVERY
        with closing(feed.batches(0)) as batches:
            for done, micro_batch in enumerate(batches):
                if signals.received:
                    return
                if time.monotonic() >= due:
                    due = time.monotonic() + SAY_EVERY
                    log.info("%s: %d/%s batches", step.__name__, done, feed.length or "?")
                if micro_batch.size:
                    yield micro_batch
                if has_enough():
                    return

    def _in_order(self, own: list[tuple[int, Any]]) -> list[Any]:
        """All ranks' items by position."""
        ranks = self.runtime.all_gather_object((signals.received, own))
        if signum := max(signum for signum, _ in ranks):
            raise Interrupted(signum)
        pairs = [pair for _, items in ranks for pair in items]
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]

    def _whole_split(self, split: Any) -> Any:
        """`context.batches`: in order, and with neither a limit nor the training's collating."""
        name = split if isinstance(split, str) else "split"
        if name == "train":
            split = self.data.train_split(0) if self.data.train is None else self.data.train
        elif isinstance(split, str):
            split = getattr(self.data, name) if name in ("val", "test") else None
        if split is None or isinstance(split, Mapping):
            raise UsageError(
                f"context.batches({name!r}): the data has no single split of that name. Pass "
                '"train", "val", "test", or a split itself, such as context.data.val["NAME"].'
            )
        if not can_read_whole(split, self.data, self.runtime, name):
            raise UsageError(
                f"context.batches({name!r}) can't read a stream that is in use or may be sharded. "
                "Pass it a Dataset, or set data.sharded=false."
            )
        options = FeedOptions(f"{name}, whole", self.seed, 1.0)
        return read_whole(split, self.data, self.runtime, options)
