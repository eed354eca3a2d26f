"""What every rank does around a job: logging, threads, and joining the other ranks."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from torchbed.app import logs
from torchbed.app.launch import cluster
from torchbed.app.launch.outcome import Outcome, outcome_of
from torchbed.engine.distributed import Ranks
from torchbed.engine.rendezvous import join_ranks, leave_ranks, naming_hung_ranks


def run_as_rank(
    job: Callable[[], dict[str, Any]],
    init_method: str,
    log_file: Path,
    verbose: Any,
    timeout: float,
) -> Outcome:
    """`job` returns the entries for `result.json`."""
    logs.set_up(verbose, cluster.rank() == 0)
    _share_cores()
    if cluster.rank() > 0:
        sys.breakpointhook = _skip_breakpoint
    with ExitStack() as stack:
        try:
            if cluster.rank() == 0:
                stack.enter_context(logs.also_to(log_file))
            join_ranks(init_method, timeout)
            Ranks().set_timeout(timeout)
            with naming_hung_ranks():
                outcome = Outcome("finished", job())
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error)
    if outcome.status != "failed":
        with Ranks().no_timeout():  # the main rank's tracker may be uploading
            leave_ranks()
    return outcome


def _skip_breakpoint(*args: Any, **kwargs: Any) -> None:
    """Ranks would take turns at the keyboard. This one waits for the main rank further on."""
    sys.breakpointhook = lambda *args, **kwargs: None
    advice = "Only the main rank stops there; debug=default runs all samples in one process."
    print(f"Rank {cluster.rank()} skips breakpoint(). {advice}", file=sys.stderr, flush=True)


def _share_cores() -> None:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
