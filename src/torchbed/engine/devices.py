"""The devices of this machine, and which of them this build of torch can use."""

import logging
import os
import shutil
import socket
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)

ANOTHER_BUILD = "Install a build of torch that fits: the README says how."
ASK_SLURM = "Ask for one with --gpus-per-node=N, or in a sweep hydra.launcher.gpus_per_node=N."


def find_devices(accelerator: str, devices: int | Sequence[int]) -> list[torch.device]:
    """The devices asked for on this machine. The CPU appears once per process."""
    if accelerator == "cpu" and isinstance(devices, int) and devices > 0:
        return [torch.device("cpu")] * devices
    gpus, problems = survey_gpus() if accelerator != "cpu" else ([], [])
    mps = [0] if torch.backends.mps.is_available() else []
    available = {"gpu": gpus, "mps": mps, "cpu": [0]}  # the best first
    kind = next(filter(available.get, available)) if accelerator == "auto" else accelerator
    present = available[kind]
    if isinstance(devices, int):
        count = len(present) if devices == -1 else devices
        ids = present[:count]
    else:
        count, ids = len(devices), [each for each in dict.fromkeys(devices) if each in present]
    if not ids or len(ids) < count:
        found = f"{len(gpus)} CUDA GPU(s) to use" + (" and an MPS device" if mps else "")
        reasons = [*problems, ANOTHER_BUILD] if problems else []
        if is_slurm_job_without_gpus():
            reasons.append(f"This Slurm job asked for no GPU. {ASK_SLURM}")
        advice = "trainer=cpu works anywhere, and trainer=ddp_sim for several processes."
        raise UsageError(
            f"trainer.accelerator={accelerator} with trainer.devices={devices}: this machine has "
            f"{found}. {' '.join([*reasons, advice])}"
        )
    return [torch.device("cuda", i) if kind == "gpu" else torch.device(kind) for i in ids]


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def survey_gpus() -> tuple[list[int], list[str]]:
    """The ids of the GPUs that work, and why the others don't. `device_count` counts both."""
    if not torch.backends.cuda.is_built():
        is_missed = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        return [], [f"torch {torch.__version__} is built without CUDA."] if is_missed else []
    if not (count := torch.cuda.device_count()):
        return [], []
    with warnings.catch_warnings(action="ignore"):  # torch's own are long, and name no way out
        try:
            torch.cuda.init()
        except RuntimeError as error:  # most often a driver that is too old
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            return [], [f"CUDA {torch.version.cuda} doesn't start: {reason}."]
    built_for = torch.cuda.get_arch_list() if torch.version.cuda else []  # ROCm names others
    usable, problems = [], []
    for index in range(count):
        major, minor = torch.cuda.get_device_capability(index)
        if not built_for or any(_runs_on(each, major, minor) for each in built_for):
            usable.append(index)
        else:
            problems.append(
                f"GPU {index} ({torch.cuda.get_device_name(index)}) is sm_{major}{minor}, and "
                f"torch {torch.__version__} is built for {', '.join(built_for)}."
            )
    return usable, problems


def is_slurm_job_without_gpus() -> bool:
    granted = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
    return "SLURM_JOB_ID" in os.environ and not any(map(os.environ.get, granted))


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Machine code (sm_80) runs within its generation, and PTX (compute_80) on later ones too."""
    kind, _, number = architecture.partition("_")
    oldest = divmod(int(number.rstrip("af")), 10)
    return oldest <= (major, minor) and (kind == "compute" or oldest[0] == major)


class Placement(NamedTuple):
    """One rank's GPUs, by UUID: ranks that see different GPUs number them differently."""

    host: str
    used: list[str]
    visible: list[str]
    problems: list[str]  # of the GPUs that were passed over


def own_placement(used: list[torch.device]) -> Placement:
    usable, problems = survey_gpus()
    names = {index: str(torch.cuda.get_device_properties(index).uuid) for index in usable}
    own = [names[device.index] for device in used if device.type == "cuda"]
    return Placement(socket.gethostname(), own, list(names.values()), problems)


def describe_placements(ranks: list[Placement]) -> None:
    """Warns where the job's use of GPUs is likely not what was meant."""
    users: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rank, each in enumerate(ranks):
        for gpu in each.used:
            users[each.host, gpu].append(str(rank))
    visible = {(each.host, gpu) for each in ranks for gpu in each.visible}

    if problems := list(dict.fromkeys(problem for each in ranks for problem in each.problems)):
        outcome = "That GPU stays idle" if users else "This runs on the CPU"
        log.warning("%s %s. %s", " ".join(problems), outcome, ANOTHER_BUILD)
    if is_slurm_job_without_gpus():
        outcome = "takes one that may be another job's" if users else "runs on the CPU"
        advice = f"{ASK_SLURM} trainer=cpu says that the CPU is meant."
        log.warning("This Slurm job asked for no GPU, and %s. %s", outcome, advice)
    if users and len(users) < len(visible):
        advice = "Start one rank for each." if len(ranks) > 1 else "trainer=ddp uses all."
        log.warning("%d of %d GPUs stay idle. %s", len(visible) - len(users), len(visible), advice)
    if shared := next((each for each in users.values() if len(each) > 1), None):
        log.warning(
            "Ranks %s share one GPU, which NCCL refuses. Give the job a GPU for each rank, and "
            "check CUDA_VISIBLE_DEVICES.",
            list_some(shared),
        )
