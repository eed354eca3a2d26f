"""What the process of a trial does: it builds the experiment, and trains or scores it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from torchbed.app.experiment import enabled
from torchbed.app.job import built
from torchbed.app.launch import cluster
from torchbed.app.plan import Plan
from torchbed.engine import Callback, Context
from torchbed.engine.combined import is_dict_of_sets
from torchbed.engine.data import has_sharded
from torchbed.engine.loggable import scalars_of
from torchbed.engine.streams import is_map_style
from torchbed.extras.check.evidence import Evidence, Reason
from torchbed.extras.check.probe import Probe
from torchbed.extras.check.rebatching import scores_by_batch_size
from torchbed.extras.check.variant import Variant, write_evidence


def train(plan: Plan, variant: Variant) -> dict[str, Any]:
    with _probing(plan, variant) as (root, probe):
        root.data.batch_size //= variant.pieces
        notes = DataNotes(probe.evidence, root.trainer.limit_train_batches)
        root.callbacks = {**enabled(root.callbacks), "(data notes)": notes, "(probe)": probe}
        root.logger = {"probe": probe}
        scores = probe.without_ignored(root.run(plan)["metrics"])
        probe.evidence.scores = {n: x for n, x in scores.items() if not n.startswith("train/")}
    return {}


def score(plan: Plan, variant: Variant) -> dict[str, Any]:
    """Scores the plan's checkpoint as `eval.py` does, and then at two batch sizes."""
    with _probing(plan, variant) as (root, probe):
        callbacks = {
            name: callback
            for name, callback in enabled(root.callbacks).items()
            if type(callback).on_evaluate is not Callback.on_evaluate
        }
        arguments = root.model, root.data, plan.checkpoint, callbacks, plan.folder
        with root.trainer.restoring(*arguments) as evaluator:
            evaluator.needs_split = False  # The training has scored only these stages.
            for stage in variant.stages:
                probe.evidence.scores |= scalars_of(evaluator.run(stage))
            for stage in variant.stages:
                for size, scores in scores_by_batch_size(evaluator, stage):
                    entry = size, probe.without_ignored(scores)
                    probe.evidence.scores_by_batch_size.append(entry)
    return {}


@contextmanager
def _probing(plan: Plan, variant: Variant) -> Iterator[tuple[Any, Probe]]:
    with built(plan) as root:
        probe = Probe(root.model, root.data, variant)
        try:
            yield root, probe
        finally:
            write_evidence(plan.folder, cluster.rank(), probe.evidence)


class DataNotes(Callback):
    """Notes how the training data is batched and divided."""

    def __init__(self, evidence: Evidence, limit: int) -> None:
        self.evidence, self.limit = evidence, limit

    def on_step_end(self, context: Context) -> None:
        if context.progress.step > 1:
            return
        data = context.data
        split = data.train_split(0) if data.train is None else data.train
        if is_dict_of_sets(split):
            split = split[data.ends_epoch or next(iter(split))]
        is_short = is_map_style(split) and len(split) < self.limit * data.batch_size
        owners = split, getattr(split, "batch_sampler", None)
        samplers = [getattr(each, "sampler", None) for each in owners]
        is_distributed = any(isinstance(each, DistributedSampler) for each in samplers)
        found = {
            Reason.READY_BATCHES: not (is_map_style(split) or isinstance(split, IterableDataset)),
            Reason.SAMPLED_BATCHES: data.batch_sampler is not None,
            Reason.SHARDED: has_sharded(data, "train") or is_distributed,
            Reason.DROPS_LAST: data.drop_last and is_short,
        }
        self.evidence.reasons |= {reason for reason, is_found in found.items() if is_found}
        self.evidence.batch_size = data.batch_size
