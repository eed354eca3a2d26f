"""Starts a job's ranks on this machine, and watches them until all have ended."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from torchbed.app import logs
from torchbed.app.launch import cluster
from torchbed.app.launch.deadline import StopDeadline
from torchbed.app.outcome import MEMORY_ADVICE, Outcome
from torchbed.utils import signals

Work = Callable[[str], Outcome]  # one rank's, given the `init_method` by which the ranks meet


def run_ranks(
    work: Work,
    count: int,
    context: Any,
    deadline: StopDeadline,
    stop_signal: Callable[[], int] = lambda: signals.received,
    variables: Mapping[str, str] = {},
    meanwhile: Callable[[], None] | None = None,
) -> Outcome:
    """Passes `stop_signal` on to the ranks once it isn't 0. The first failure ends the others."""
    ranks: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory(prefix="torchbed-") as temporary:
        init_method = f"file://{Path(temporary, 'store')}"
        try:
            for rank in range(count):
                env = {**cluster.loopback_only(), **os.environ, **variables}
                env.update(RANK=str(rank), LOCAL_RANK=str(rank))
                env.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
                ours, theirs = context.Pipe()
                # Jobs side by side run in workers, and can't share the keyboard.
                has_stdin = rank == 0 and not multiprocessing.parent_process()
                arguments = (work, init_method, env, has_stdin, theirs)
                process = context.Process(target=_rank_main, args=arguments, name=f"Rank {rank}")
                with signals.shielded(), theirs:
                    process.start()
                ranks[ours] = process
            if meanwhile:
                meanwhile()
            outcome = _watch(ranks, stop_signal, deadline)
            if not outcome.error:
                _join(list(ranks.values()), seconds=10)
            return outcome
        finally:
            for connection in ranks:
                connection.close()
            _join(list(ranks.values()), seconds=2)
            for process in ranks.values():
                process.kill()
                process.join()


def _watch(
    ranks: dict[Connection, Any], stop_signal: Callable[[], int], deadline: StopDeadline
) -> Outcome:
    outcomes: dict[Connection, Outcome] = {}
    signum = 0
    while waiting := [connection for connection in ranks if connection not in outcomes]:
        if signum and deadline.has_passed():
            return deadline.outcome(signum)
        if not signum and (signum := stop_signal()):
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
                return _outcome_of_death(ranks[connection])
        if failed := [each for each in outcomes.values() if each.status == "failed"]:
            # A rank that raises stays alive, so one that has died caused the others' errors.
            wait([process.sentinel for process in ranks.values()], timeout=0.2 * (len(ranks) > 1))
            dead = [process for process in ranks.values() if process.exitcode]
            return _outcome_of_death(dead[0]) if dead else failed[0]
    return outcomes[next(iter(ranks))]


def _outcome_of_death(process: Any) -> Outcome:
    code = process.exitcode
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    advice = f" If memory ran out: {MEMORY_ADVICE}" if code == -9 else ""
    is_from_outside = code in (-9, -15)  # SIGKILL or SIGTERM; a crash would come again
    return Outcome(
        "failed", error=f"{process.name} {how}.{advice}", is_system_fault=is_from_outside
    )


def _join(processes: list[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))


def _rank_main(
    work: Work, init_method: str, env: dict[str, str], has_stdin: bool, parent: Connection
) -> None:
    if has_stdin:  # multiprocessing has replaced it, and a debugger needs it
        with suppress(OSError):
            sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()  # the fork server still has the first job's variables
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they do elsewhere
    signals.listen()
    listener = threading.Thread(target=_listen_to_parent, args=(parent,), daemon=True)
    listener.start()
    outcome = work(init_method)
    if outcome.traceback and env["WORLD_SIZE"] != "1":
        outcome.traceback = f"On rank {env['RANK']}:\n{outcome.traceback}"
    logs.flush()
    parent.send(outcome)
    if outcome.status == "failed":
        listener.join()  # leaving now would make the other ranks fail too, and hide this error


def _listen_to_parent(parent: Connection) -> None:
    """Takes the parent's signals, and ends this rank when the parent hangs up or dies."""
    with suppress(EOFError, OSError):
        while True:
            signals.note(parent.recv())
    signals.kill_children()
    os._exit(0)
