"""How ranks find one another, and what they say when one can't connect or hangs."""

import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchbed.utils.errors import SystemFault
from torchbed.utils.files import write_text
from torchbed.utils.text import list_some

ADDRESS_FILE = "address-file://"  # an `init_method`: the main rank writes its address there
START_SECONDS = 120  # the least wait for a rank to start: importing torch from a busy disk is slow
CONNECT_SECONDS = 30  # counted once all ranks are known to be there
ANSWER_SECONDS = 5  # for the ranks that were waiting too

# gloo's errors are plain RuntimeErrors, which only their text tells apart.
_TIMEOUT = re.compile("Timed out waiting|Application timeout")
_FROM_GLOO = re.compile("gloo/transport|caused pair closure")

store: Any = None  # the keys that this attempt's ranks share, while they are joined


def join_ranks(init_method: str = "env://", seconds: float = 1800) -> None:
    """Joins the process group that RANK and WORLD_SIZE describe, if there is one."""
    global store
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or dist.is_initialized():
        return
    seconds = max(seconds, START_SECONDS)
    rank, timeout = int(os.environ["RANK"]), timedelta(seconds=seconds)
    try:
        if init_method.startswith(ADDRESS_FILE):
            shared = _store_at_address(Path(init_method.removeprefix(ADDRESS_FILE)), rank, seconds)
            shared.set_timeout(timeout)
        else:
            shared, _, _ = next(dist.rendezvous(init_method, rank, size, timeout=timeout))
        attempt = (
            _name_attempt(shared, size, seconds) if rank == 0 else _learn_attempt(shared, rank)
        )
    except dist.DistError as error:
        raise SystemFault(
            f"Rank {rank} could not meet the main rank: {_first_line(error)}\n"
            "Set MASTER_ADDR to an address of its machine, and MASTER_PORT to an open port."
        ) from error
    store = dist.PrefixStore(attempt, shared)
    with connecting("gloo"):
        limit = timedelta(seconds=CONNECT_SECONDS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
        dist.barrier()
    set_timeout(None, seconds)


def leave_ranks() -> None:
    global store
    if dist.is_available() and dist.is_initialized():
        dist.barrier()  # a rank that hangs up early would fail the others' last collective
        dist.destroy_process_group()
        store = None


def set_timeout(group: Any, seconds: float) -> None:
    """How long a collective of this gloo group waits. None is the default group."""
    default: Any = dist.group.WORLD
    (group or default).set_timeout(timedelta(seconds=seconds))


@contextmanager
def connecting(backend: str) -> Iterator[None]:
    """Encloses a backend's first use, where a wrong network interface or a broken machine shows."""
    try:
        yield
    except RuntimeError as error:
        variable = f"{backend.upper()}_SOCKET_IFNAME"
        if chosen := os.environ.get(variable):
            used = f"the interface {chosen}"
        elif backend == "gloo":
            used = f"the interface of {socket.gethostname()} ({_own_address()})"
        else:
            used = "an interface of its own choice (NCCL_DEBUG=INFO shows it)"
        interfaces = ", ".join(name for _, name in socket.if_nameindex())
        advice = f"{variable} to the one that links the machines; this one has {interfaces}."
        failure = f"Rank {os.environ.get('RANK')} could not connect to the others"
        if backend == "gloo":
            message = f"{failure}: gloo used {used}. Set {advice}\n{_first_line(error)}"
        else:  # NCCL ends its message with the cause, which is often not the network.
            message = (
                f"{failure}. NCCL says:\n{str(error).strip()}\nIt used {used}. If that is the "
                f"cause, set {advice}"
            )
        raise SystemFault(message) from error


def _name_attempt(shared: Any, size: int, seconds: float) -> str:
    """Names this attempt, and tells every rank.

    torchrun's store outlives a restart and still holds the dead ranks' keys, and its count of
    restarts can differ between machines. So each rank asks under a name that it has just drawn.
    """
    attempt, missing = uuid.uuid4().hex, list(range(1, size))
    deadline = time.monotonic() + seconds
    while missing := [rank for rank in missing if not shared.check([f"{attempt}/here/{rank}"])]:
        for rank in missing:
            if shared.check([f"asks/{rank}"]):
                shared.set(f"answer/{shared.get(f'asks/{rank}').decode()}", attempt)
        if time.monotonic() > deadline:
            names = list_some(list(map(str, missing)))
            raise SystemFault(f"Rank {names} did not start within {seconds:g} s.")
        time.sleep(0.005)
    shared.set(f"{attempt}/complete", "")
    return attempt


def _learn_attempt(shared: Any, rank: int) -> str:
    name = uuid.uuid4().hex
    shared.set(f"asks/{rank}", name)
    attempt = shared.get(f"answer/{name}").decode()
    shared.set(f"{attempt}/here/{rank}", "")
    shared.wait([f"{attempt}/complete"])
    return attempt


def _store_at_address(path: Path, rank: int, seconds: float) -> Any:
    """A store on a free port. torch's `FileStore` needs `flock`, which Lustre may lack."""
    if rank == 0:
        host, listener = socket.gethostname(), None
        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            host, listener = "127.0.0.1", socket.create_server(("127.0.0.1", 0))
        port, descriptor = (listener.getsockname()[1], listener.detach()) if listener else (0, None)
        server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        write_text(path, f"{host} {server.port}")
        return server
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            raise SystemFault(
                f"Rank {rank} found no {path}. Put the run's folder on a filesystem that all "
                "machines share, or set MASTER_ADDR and MASTER_PORT."
            )
        time.sleep(0.05)
    host, number = path.read_text(encoding="utf-8").split()
    return dist.TCPStore(host, int(number), timeout=timedelta(seconds=CONNECT_SECONDS))


def _own_address() -> str:
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "a name that doesn't resolve, so loopback"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


@contextmanager
def naming_hung_ranks() -> Iterator[None]:
    """Turns a collective's timeout into an error that names the rank which didn't come.

    The first rank to time out drops its connections, so all that wait fail at once. Each of them
    says so in the store, and a rank that doesn't is somewhere else.
    """
    try:
        yield
    except RuntimeError as error:
        if store is None or not _FROM_GLOO.search(str(error)):
            raise
        if (hung := _hung_ranks(bool(_TIMEOUT.search(str(error))))) is None:
            raise
        if not hung:
            raise SystemFault(
                "The ranks wait in different collectives, and trainer.timeout has passed. Look for "
                "a metric's compute() or another collective that only some of them reach."
            ) from error
        raise SystemFault(
            f"Rank {list_some(list(map(str, hung)))} hangs, or is slow: the others waited "
            "for trainer.timeout. If a step or a callback may take that long, raise it."
        ) from error


def _hung_ranks(has_timed_out: bool) -> list[int] | None:
    """None if no rank has timed out: then one has failed, and reports that itself."""
    size = int(os.environ["WORLD_SIZE"])

    def absent() -> list[int]:
        return [rank for rank in range(size) if not store.check([f"waiting/{rank}"])]

    with suppress(RuntimeError):  # the main rank may hold the store
        store.set_timeout(timedelta(seconds=ANSWER_SECONDS))
        store.set(f"waiting/{os.environ['RANK']}", "")
        if has_timed_out:
            store.set("timed out", "")
        if not _comes_true(lambda: store.check(["timed out"]), seconds=2):
            return None
        _comes_true(lambda: len(absent()) < 2, ANSWER_SECONDS)
        return absent()
    return [0] if has_timed_out else None


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_true
