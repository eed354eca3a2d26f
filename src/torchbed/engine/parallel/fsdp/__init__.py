"""`trainer=fsdp`: each rank holds some rows of every weight, gradient and optimizer state."""

from torchbed.engine.parallel.fsdp.mesh import ranks_by_node
from torchbed.engine.parallel.fsdp.strategy import FSDP

__all__ = ["FSDP", "ranks_by_node"]
