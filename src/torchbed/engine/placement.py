"""Says at the start where a job's use of GPUs is likely not what was meant."""

import logging
import socket
from collections import defaultdict
from typing import NamedTuple

import torch

from torchbed.engine import devices
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """One rank's GPUs, by UUID: ranks that see different GPUs number them differently."""

    host: str
    used: list[str]
    visible: list[str]
    problems: list[str]  # of the GPUs that were passed over


def own_placement(used: list[torch.device]) -> Placement:
    usable, problems = devices.survey_gpus()
    names = {index: str(torch.cuda.get_device_properties(index).uuid) for index in usable}
    own = [names[device.index] for device in used if device.type == "cuda"]
    return Placement(socket.gethostname(), own, list(names.values()), problems)


def describe_placements(ranks: list[Placement]) -> None:
    users: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rank, each in enumerate(ranks):
        for gpu in each.used:
            users[each.host, gpu].append(str(rank))
    visible = {(each.host, gpu) for each in ranks for gpu in each.visible}

    if problems := list(dict.fromkeys(problem for each in ranks for problem in each.problems)):
        outcome = "That GPU stays idle" if users else "This runs on the CPU"
        log.warning("%s %s. %s", " ".join(problems), outcome, devices.ANOTHER_BUILD)
    if devices.is_slurm_job_without_gpus():
        outcome = "takes one that may be another job's" if users else "runs on the CPU"
        advice = f"{devices.ASK_SLURM} trainer=cpu says that the CPU is meant."
        log.warning("This Slurm job asked for no GPU, and %s. %s", outcome, advice)
    if users and len(users) < len(visible):
        advice = "Start one rank for each." if ranks[1:] else "trainer=ddp uses all."
        log.warning("%d of %d GPUs stay idle. %s", len(visible) - len(users), len(visible), advice)
    if shared := next((each for each in users.values() if each[1:]), None):
        log.warning(
            "Ranks %s share one GPU, which NCCL refuses. Give the job a GPU for each rank, and "
            "check CUDA_VISIBLE_DEVICES.",
            list_some(shared),
        )
