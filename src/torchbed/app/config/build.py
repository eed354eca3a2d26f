"""From a graph to its objects. Training, evaluation and `load` all come through here."""

from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchbed.app.config import checks
from torchbed.app.config.graph import graph_nodes, graph_of
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import Config
from torchbed.app.hydra_compat import failed_key
from torchbed.utils.calls import blame
from torchbed.utils.nested import nodes
from torchbed.utils.roles import Role


def without_pretrained(graph: Config) -> Config:
    """For a job whose weights come from a checkpoint: it needs no download and no other file."""
    graph = graph_of(graph)
    roles = Roles(graph)
    for key, node in graph_nodes(graph):
        node.update({name: None for name in node if Role.PRETRAINED in roles.of(key, node, name)})
    return graph


def build(graph: Config) -> Any:
    """Calls `instantiate` once. A constructor's complaint about a value becomes a short error."""
    try:
        return instantiate(graph, _convert_="all")
    except InstantiationException as error:
        cause, key = error.__cause__ or error, failed_key(error)
    if key and (node := dict(nodes(graph)).get(key)):
        checks.blame_unknown_key(cause, key, node)
        blame(cause, key, checks.arguments_of(node))
    raise cause
