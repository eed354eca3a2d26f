"""What every rank does: seed, build the graph, run it."""

import copy
import logging
import os
import re
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchbed.app import checks, cluster, logs
from torchbed.app.config import Config
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.app.plan import Plan
from torchbed.engine import seed_everything
from torchbed.engine.runtime import Ranks, join_ranks, leave_ranks
from torchbed.utils.calls import blame
from torchbed.utils.nested import nodes

log = logging.getLogger(__name__)


def work(plan: Plan, meeting_point: str = "env://") -> Outcome:
    logs.set_up(plan.verbose, cluster.rank() == 0)
    _share_cores()
    with ExitStack() as stack:
        try:
            if cluster.rank() == 0:
                stack.enter_context(logs.also_to(plan.folder / "train.log"))
            join_ranks(meeting_point)
            log.debug("Config: %s", plan.config)
            outcome = Outcome("finished", _build(plan).run(plan))
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error)
    if outcome.status != "failed":
        leave_ranks()
    return outcome


def _share_cores() -> None:
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if neighbours > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))


def _build(plan: Plan) -> Any:
    graph = _graph(plan)
    checks.check_targets(graph)
    seed_everything(plan.config["seed"])
    # A user's Dataset may download or write a cache while it is constructed.
    constructs_data = any("_target_" in node for key, node in nodes(graph["data"]) if key)
    with (
        Ranks().first_on_machine(str(graph["data"].get("train")))
        if constructs_data
        else nullcontext()
    ):
        try:
            return instantiate(graph, _convert_="all")
        except InstantiationException as error:
            cause = error.__cause__ or error
            key = re.findall(r"full_key: (\S+)", str(error))
    if key and (node := dict(nodes(graph)).get(key[-1])):
        blame(
            cause, key[-1], {name: x for name, x in node.items() if name not in checks.HYDRA_KEYS}
        )
    raise cause


def _graph(plan: Plan) -> Config:
    """The config, less what this job must not build or fetch."""
    graph = copy.deepcopy(checks.built_from(plan.config))
    if graph.get("mode"):
        graph.update(callbacks={}, logger={})
    if graph.get("input") or graph.get("mode") == "export":
        graph["data"] = {
            "_target_": "torchbed.engine.Data",
            "batch_size": graph["data"].get("batch_size", 64),
        }
    for _, node in nodes(graph["model"]):
        if plan.checkpoint and str(node.get("_target_")).endswith(".TorchvisionNet"):
            node["weights"] = None
    return graph
