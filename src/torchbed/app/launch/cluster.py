"""Ranks that torchrun or srun started: finding one another, and agreeing on one folder."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def world_size() -> int:
    # Not SLURM_NTASKS, which a batch script has too. That, like `srun --pty`, is one process.
    from_slurm = "SLURM_PTY_PORT" not in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS")
    from_torchrun = "RANK" in os.environ and os.environ.get("WORLD_SIZE")
    return int(from_torchrun or from_slurm or 1)


def rank() -> int:
    return int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]) if world_size() > 1 else 0


def loopback_only() -> dict[str, str]:
    """The variables that keep a job on one machine off the network."""
    device = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    return {f"{backend}_SOCKET_IFNAME": device for backend in ("GLOO", "NCCL")} if device else {}


def join(shared_folder: Path, timeout: float) -> None:
    """Without MASTER_ADDR, Slurm's ranks find the address in a file, and need no fixed port."""
    env, address_file = os.environ, None
    if "RANK" not in env:
        per_node = -(-world_size() // int(env["SLURM_STEP_NUM_NODES"]))
        env.update(RANK=str(rank()), WORLD_SIZE=str(world_size()), LOCAL_RANK=env["SLURM_LOCALID"])
        env["LOCAL_WORLD_SIZE"] = str(per_node)
        if cores := env.get("SLURM_CPUS_PER_TASK"):
            env.setdefault("OMP_NUM_THREADS", cores)
        if not ("MASTER_ADDR" in env and "MASTER_PORT" in env):
            step = [
                env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")
            ]
            address_file = shared_folder / f".ranks-{'-'.join(step)}"
    if env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]:
        env.update({**loopback_only(), **env})
    from torchbed.engine import rendezvous  # only now: torch reads the thread count once

    method = f"{rendezvous.ADDRESS_FILE}{address_file}" if address_file else "env://"
    rendezvous.join_ranks(method, timeout)
    if address_file and rank() == 0:
        address_file.unlink()


def from_main(value: Any) -> Any:
    if world_size() == 1:
        return value
    from torchbed.engine.distributed import Ranks

    return Ranks().broadcast_object(value)


def first_folder(folder: Path) -> Path:
    """After a restart by torchrun, the folder that the first attempt chose."""
    # The file is ROOT/attempt_N/RANK/error.json, and ROOT lasts as long as torchrun does.
    with suppress(KeyError, IndexError, OSError):
        attempt = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1]
        if attempt.name.startswith("attempt_"):
            note = attempt.with_name("torchbed-folder")
            if not note.exists():
                note.write_bytes(os.fsencode(folder))
            return Path(os.fsdecode(note.read_bytes()))
    return folder
