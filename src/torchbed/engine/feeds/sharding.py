"""Whether a user's loader or stream gives each rank a share of its own, or all ranks the same."""

from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from torchbed.engine.contracts import Data
from torchbed.engine.feeds import iterables
from torchbed.engine.feeds.batches import FeedOptions
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import say_once, warn_once


def known_sharding(source: Any, data: Data, name: str, runtime: Runtime) -> bool | None:
    """None if only comparing the ranks' samples can tell."""
    if runtime.world_size == 1:
        return False
    if _distributed_sampler(source):
        return True
    if data.sharded is None or isinstance(data.sharded, bool):
        return data.sharded
    return name in data.sharded


def is_sharded(source: Any, data: Data, runtime: Runtime, options: FeedOptions) -> bool:
    key, of_samples = f"data.{options.name}", isinstance(source, IterableDataset)
    sharded = known_sharding(source, data, options.name, runtime)
    if sharded is None:
        probe = iterables.peek(source, max(data.batch_size, 16) if of_samples else 1)
        sharded = _differ_between_ranks(probe, runtime) or not probe
        if sharded:
            warn_once(
                f"{key} starts differently on each process, so each is taken to hold its own "
                "share: confirm that with data.sharded. If they only shuffle differently, samples "
                "count more than once: give the shuffle a fixed seed."
            )
        else:
            say_once(f"{key} starts alike on all processes, so it is taken as data.sharded=false.")
    sampler = _distributed_sampler(source)
    if sampler and not options.training and sampler.total_size != len(sampler.dataset):
        warn_once(f"{key}: DistributedSampler miscounts samples. Pass the Dataset.")
    if runtime.world_size > 1 and options.training and not (sharded or of_samples):
        warn_once(
            f"{key} is a loader that isn't sharded: every process trains on all of it. "
            "Pass its Dataset instead, or give it a DistributedSampler."
        )
    return sharded


def _distributed_sampler(source: Any) -> Any:
    return next((x for x in iterables.parts_of(source) if isinstance(x, DistributedSampler)), None)


def warn_if_unalike(first_items: list[Any], runtime: Runtime, options: FeedOptions) -> None:
    if _differ_between_ranks(first_items, runtime):
        warn_once(
            f"data.sharded says that data.{options.name} is one stream, but it starts differently "
            "on each process, so dividing it repeats and misses samples. Have it shuffle with the "
            "global generators or a fixed seed."
        )


def _differ_between_ranks(items: list[Any], runtime: Runtime) -> bool:
    return len(set(runtime.all_gather_object(iterables.fingerprint(items)))) > 1
