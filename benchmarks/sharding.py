"""A step under `trainer=fsdp_sim` against a hand-written FSDP2 loop, in the same two processes."""

import os
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from benchmarks.clock import Clock
from benchmarks.measure import compare, run_python
from torchbed.app.launch.cluster import loopback_only
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Data, Trainer
from torchbed.engine.rendezvous import join_ranks, leave_ranks
from torchbed.tasks.classifier import Classifier

BATCH, LENGTH, STEPS = 8, 64, 6
WIDTHS = (512, 128)


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 10)
        layer = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True)
        self.blocks = nn.Sequential(*(layer(width, 4, 4 * width) for _ in range(8)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens)).mean(1))


def by_hand(width: int, tokens: Tensor, labels: Tensor) -> float:
    net, mesh = Transformer(width), init_device_mesh("cpu", (2,))
    for part in [*net.blocks, net]:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    dist.barrier()
    start = time.perf_counter()
    for batch in torch.arange(len(tokens)).split(BATCH):
        own = batch.chunk(2)[dist.get_rank()]
        cross_entropy(net(tokens[own]), labels[own]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (time.perf_counter() - start) / STEPS


def ours(width: int, tokens: Tensor, labels: Tensor) -> float:
    data, clock = Data(TensorDataset(tokens, labels), batch_size=BATCH), Clock()
    trainer = Trainer(max_epochs=1, accelerator="cpu", strategy="fsdp")
    trainer.fit(Classifier(Transformer(width)), data, callbacks=[clock, ModelCheckpoint(None)])
    return clock.seconds / STEPS


def on_rank(rank: int, store: str, rounds: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    join_ranks(f"file://{store}")
    if rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    torch.manual_seed(0)
    batches = torch.randint(256, (BATCH * STEPS, LENGTH)), torch.randint(10, (BATCH * STEPS,))
    for width in WIDTHS:
        print(f"{sum(x.numel() for x in Transformer(width).parameters()):,} parameters")
        sides = {"FSDP2 by hand": by_hand, "torchbed": ours}
        compare({name: partial(x, width, *batches) for name, x in sides.items()}, rounds, "ms")
    leave_ranks()


def step(options: Namespace) -> None:
    """A transformer of 8 blocks on two CPU ranks, with 8 sequences of 64 tokens."""
    print(run_python("-m", "benchmarks.sharding", options.rounds)[1], end="")


if __name__ == "__main__":
    os.environ.update(loopback_only())
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"{folder}/store", int(sys.argv[1])), 2)
