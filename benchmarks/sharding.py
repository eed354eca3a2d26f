"""A step under `trainer=fsdp_sim` against a hand-written FSDP2 loop, in the same two processes."""

import os
import statistics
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

from benchmarks.measure import run_python, spread
from torchbed.app.launch.cluster import loopback_only
from torchbed.engine import Callback, Context, Data, Trainer
from torchbed.engine.rendezvous import join_ranks, leave_ranks
from torchbed.tasks.classifier import Classifier

BATCH, LENGTH, STEPS = 8, 64, 6
EPOCHS = {512: 2, 128: 12}  # for each width, per round


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 10)
        layer = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True)
        self.blocks = nn.Sequential(*(layer(width, 4, 4 * width) for _ in range(8)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens)).mean(1))


class ByHand:
    def __init__(self, width: int, tokens: Tensor, labels: Tensor) -> None:
        self.net, self.tokens, self.labels = Transformer(width), tokens, labels
        mesh = init_device_mesh("cpu", (2,))
        for part in [*self.net.blocks, self.net]:
            fully_shard(part, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.net.parameters(), fused=True)

    def epoch(self) -> float:
        start = time.perf_counter()
        for batch in torch.arange(len(self.tokens)).split(BATCH):
            own = batch.chunk(2)[dist.get_rank()]
            cross_entropy(self.net(self.tokens[own]), self.labels[own]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return time.perf_counter() - start


class TakingTurns(Callback):
    """Runs the hand-written loop before each epoch, so that the machine's drift cancels."""

    def __init__(self, by_hand: ByHand) -> None:
        self.by_hand = by_hand
        self.bare: list[float] = []
        self.ours: list[float] = []

    def on_epoch_start(self, context: Context) -> None:
        self.bare.append(self.by_hand.epoch())
        self.start = time.perf_counter()

    def on_step_end(self, context: Context) -> None:
        if context.progress.step_in_epoch == STEPS:
            self.ours.append(time.perf_counter() - self.start)


def on_rank(rank: int, store: str, rounds: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    join_ranks(f"file://{store}")
    torch.manual_seed(0)
    batches = torch.randint(256, (BATCH * STEPS, LENGTH)), torch.randint(10, (BATCH * STEPS,))
    for width, epochs in EPOCHS.items():
        data = Data(TensorDataset(*batches), batch_size=BATCH)
        turns = TakingTurns(ByHand(width, *batches))
        trainer = Trainer(max_epochs=epochs * rounds + 1, accelerator="cpu", strategy="fsdp")
        trainer.fit(task := Classifier(Transformer(width)), data, callbacks=[turns])
        bare, ours = turns.bare[1:], turns.ours[1:]  # The first epoch warms up.
        if rank == 0:
            print(
                f"{sum(x.numel() for x in task.parameters()):,} parameters, "
                f"{statistics.median(bare) / STEPS * 1e3:.0f} ms by hand: "
                f"{spread([own / other for own, other in zip(ours, bare, strict=True)])}"
            )
    leave_ranks()


def step(options: Namespace) -> None:
    """A transformer of 8 blocks on two CPU ranks, with 8 sequences of 64 tokens."""
    print(run_python("-m", "benchmarks.sharding", options.rounds)[1], end="")


if __name__ == "__main__":
    os.environ.update(loopback_only())
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"{folder}/store", int(sys.argv[1])), 2)
