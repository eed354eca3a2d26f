"""What every rank does around a job: logging, threads, and joining the other ranks."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from torchbed.app import logs
from torchbed.app.launch import cluster
from torchbed.app.launch.outcome import Outcome, outcome_of
from torchbed.engine.runtime import join_ranks, leave_ranks


def run_as_rank(
    job: Callable[[], dict[str, Any]], init_method: str, log_file: Path, verbose: Any
) -> Outcome:
    """`job` returns the entries for `result.json`."""
    logs.set_up(verbose, cluster.rank() == 0)
    _share_cores()
    with ExitStack() as stack:
        try:
            if cluster.rank() == 0:
                stack.enter_context(logs.also_to(log_file))
            join_ranks(init_method)
            outcome = Outcome("finished", job())
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error)
    if outcome.status != "failed":
        leave_ranks()
    return outcome


def _share_cores() -> None:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
