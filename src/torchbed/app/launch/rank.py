"""What every rank does around a job: logging, threads, and joining the other ranks."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchbed.app import logs
from torchbed.app.launch import cluster
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.app.plan import Plan
from torchbed.utils.nested import lookup
from torchbed.utils.settings import time_limits

Job = Callable[[], dict[str, Any]]  # It returns the entries for `result.json`.


def run_as_rank(plan: Plan, job: Job, init_method: str) -> Outcome:
    import torch  # The process that only starts the ranks doesn't need it.

    from torchbed.engine.distributed import Ranks
    from torchbed.engine.rendezvous import join_ranks, leave_ranks, naming_hung_ranks

    logs.set_up(lookup(plan.hydra, "verbose"), is_main := cluster.rank() == 0)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if not is_main:
        sys.breakpointhook = _skip_breakpoint
    timeout = time_limits(plan.config["trainer"]).timeout_seconds
    with ExitStack() as stack:
        try:
            stack.enter_context(logs.quiet_in(plan.sweep))
            if is_main:
                stack.enter_context(logs.also_to(plan.folder / "train.log"))
            join_ranks(init_method, timeout)
            Ranks().set_timeout(timeout)
            with naming_hung_ranks():
                outcome = Outcome("finished", job())
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error)
    if outcome.status != "failed":
        with Ranks().no_timeout():  # The main rank's tracker may be uploading.
            leave_ranks()
    return outcome


def _skip_breakpoint(*args: Any, **kwargs: Any) -> None:
    """Ranks would take turns at the keyboard. This one waits for the main rank further on."""
    sys.breakpointhook = lambda *args, **kwargs: None
    advice = "Only the main rank stops there; debug=default runs all samples in one process."
    print(f"Rank {cluster.rank()} skips breakpoint(). {advice}", file=sys.stderr, flush=True)
