"""A hand-written DDP loop on two CPU ranks. It prints its training seconds."""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from benchmarks.scripts.tuned_mlp import load
from torchbed.app.launch.cluster import loopback_only
from torchbed.nets.cnn import CNN


def train(rank: int, store: str, data_dir: str, steps: int) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    images, labels = load(data_dir, "train", "cpu")
    net = torch.nn.parallel.DistributedDataParallel(CNN((1, 28, 28), 10))
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    order = torch.randperm(54_000, generator=torch.Generator().manual_seed(0))
    dist.barrier()
    start = time.perf_counter()
    for batch in order.split(128)[:steps]:
        own = batch.chunk(2)[rank]
        optimizer.zero_grad()
        cross_entropy(net(images.index_select(0, own)), labels[own]).backward()
        optimizer.step()
    if rank == 0:
        print("seconds", time.perf_counter() - start)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(loopback_only())
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f"{folder}/store", sys.argv[1], int(sys.argv[2])), 2)
