"""Runs a plan: in this process, or in ranks that it starts and watches."""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from torchbed.app import cluster, logs
from torchbed.app.config import Config
from torchbed.app.outcome import MEMORY_ADVICE, Outcome, outcome_of
from torchbed.app.plan import Plan
from torchbed.utils import signals
from torchbed.utils.nested import nodes

_PRELOADED = ("torchbed.", "torchvision.", "torchmetrics.")
_ALWAYS_PRELOADED = ("torchbed.app.cli", "torchbed.app.worker", "torchbed.app.record")


def execute(plan: Plan) -> Outcome:
    try:
        count = count_ranks(plan)
    except Exception as error:
        return outcome_of(error)
    if count > 1:
        return in_children(plan, count)
    _choose_preloaded(plan.config)
    import_module("torchbed.app.preload")
    from torchbed.app.worker import work

    return work(plan)


def count_ranks(plan: Plan) -> int:
    """How many processes this one has to start."""
    trainer = plan.config["trainer"]
    accelerator, devices = trainer.get("accelerator", "auto"), trainer.get("devices", 1)
    alone = trainer.get("strategy") == "dp" or plan.config.get("mode") == "export"
    if devices == 1 or alone or cluster.world_size() > 1:
        return 1
    if accelerator == "cpu" and isinstance(devices, int):
        return max(devices, 1)
    from torchbed.engine.runtime import find_devices

    return len(find_devices(accelerator, devices))


def in_children(
    plan: Plan,
    count: int,
    stop_signal: Callable[[], int] = lambda: signals.received,
    variables: Mapping[str, str] = {},
) -> Outcome:
    """Returns once all have ended. The first failure ends the others."""
    context = _process_context(plan.config)
    ranks: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory(prefix="torchbed-") as temporary:
        try:
            for rank in range(count):
                place = {
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": count,
                    "LOCAL_WORLD_SIZE": count,
                }
                env = {**cluster.loopback_only(), **os.environ, **variables}
                env.update({name: str(number) for name, number in place.items()})
                ours, theirs = context.Pipe()
                arguments = (plan, env, Path(temporary, "store"), theirs)
                process = context.Process(target=_be_rank, args=arguments, name=f"Rank {rank}")
                with signals.shielded(), theirs:
                    process.start()
                ranks[ours] = process
            outcome = _watch(ranks, stop_signal)
            if outcome.status != "failed":
                _join(list(ranks.values()), seconds=10)
            return outcome
        finally:
            for connection in ranks:
                connection.close()
            _join(list(ranks.values()), seconds=2)
            for process in ranks.values():
                process.kill()
                process.join()


def _watch(ranks: dict[Connection, Any], stop_signal: Callable[[], int]) -> Outcome:
    outcomes: dict[Connection, Outcome] = {}
    is_told = False
    while waiting := [connection for connection in ranks if connection not in outcomes]:
        if not is_told and (signum := stop_signal()):
            is_told = True
            for connection in waiting:
                with suppress(OSError):
                    connection.send(signum)
        sentinels = [ranks[connection].sentinel for connection in waiting]
        wait([*waiting, *sentinels], timeout=0.05)
        for connection in waiting:
            is_dead = not ranks[connection].is_alive()
            with suppress(EOFError, OSError):
                if connection.poll():
                    outcomes[connection] = connection.recv()
            if is_dead and connection not in outcomes:
                return _death_of(ranks[connection])
        if failed := [each for each in outcomes.values() if each.status == "failed"]:
            # A rank that fails stays alive. One that is dead is the cause of the others' errors.
            wait([process.sentinel for process in ranks.values()], timeout=0.2 * (len(ranks) > 1))
            dead = [process for process in ranks.values() if process.exitcode]
            return _death_of(dead[0]) if dead else failed[0]
    return outcomes[next(iter(ranks))]


def _death_of(process: Any) -> Outcome:
    code = process.exitcode
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    advice = f" If memory ran out: {MEMORY_ADVICE}" if code == -9 else ""
    return Outcome("failed", error=f"{process.name} {how}.{advice}")


def _join(processes: list[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))


def _be_rank(plan: Plan, env: dict[str, str], store: Path, parent: Connection) -> None:
    os.environ.clear()  # the fork server has the first job's
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they do elsewhere
    signals.listen()
    listener = threading.Thread(target=_obey, args=(parent,), daemon=True)
    listener.start()
    from torchbed.app.worker import work

    outcome = work(plan, f"file://{store}")
    if outcome.traceback and env["WORLD_SIZE"] != "1":
        outcome.traceback = f"On rank {env['RANK']}:\n{outcome.traceback}"
    logs.flush()
    parent.send(outcome)
    if outcome.status == "failed":
        listener.join()  # leaving now would make the other ranks fail too, and hide this error


def _obey(parent: Connection) -> None:
    """Takes the parent's signals, and ends this rank when the parent hangs up or dies."""
    with suppress(EOFError, OSError):
        while True:
            signals.note(parent.recv())
    signals.kill_children()
    os._exit(0)


def _process_context(config: Config) -> Any:
    """Where it can, a fork server that has done the slow imports once for all jobs and ranks."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's; no rank knows it
        multiprocessing.set_start_method(None, force=True)
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    _choose_preloaded(config)
    _start_server()
    return multiprocessing.get_context("forkserver")


def _choose_preloaded(config: Config) -> None:
    # Not other people's modules: one that touches CUDA on import would rule out forking.
    targets = [str(node.get("_target_")) for _, node in nodes(config)]
    modules = [target.rpartition(".")[0] for target in targets if target.startswith(_PRELOADED)]
    modules += [] if config.get("mode") else ["torch._dynamo"]  # the first optimizer imports it
    os.environ["TORCHBED_PRELOAD"] = " ".join([*_ALWAYS_PRELOADED, *modules])


@cache
def _start_server() -> None:
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(["torchbed.app.preload"])
    resource_tracker.ensure_running()  # it unblocks signals, so it must come before the shield
    with signals.shielded():
        forkserver.ensure_running()
    # Left alone they would outlive us, the server by as long as it takes to unload torch.
    private: Any = (forkserver, resource_tracker)
    for pid in (private[1]._resource_tracker._pid, private[0]._forkserver._forkserver_pid):
        atexit.register(_kill, pid)


def _kill(pid: int | None) -> None:
    with suppress(OSError):
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
