"""Whole commands, as a user types them."""

import gzip
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.clock import seconds_in
from benchmarks.measure import compare, interleave, run_python, spread
from torchbed.data.downloaded import FashionMNIST

CLOCK = ("callbacks.clock._target_=benchmarks.clock.Clock", "callbacks.clock.prints=true")


@contextmanager
def workplace(options: Namespace) -> Iterator[str]:
    """A folder with Fashion-MNIST unpacked, as torchvision's download leaves it."""
    FashionMNIST(options.data_dir).prepare()
    with tempfile.TemporaryDirectory() as folder:
        (raw := Path(folder, "FashionMNIST/raw")).mkdir(parents=True)
        for path in Path(options.data_dir, "FashionMNIST/raw").glob("*-ubyte*"):
            content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
            (raw / path.stem).write_bytes(content)
        yield folder


def train(folder: str, *overrides: str) -> tuple[float, str]:
    return run_python("train.py", *overrides, f"paths.data_dir={folder}", f"paths.log_dir={folder}")


def whole_process(options: Namespace) -> None:
    """Fashion-MNIST, MLP 784-256-128-10, batch 128, 5 epochs, from start to exit."""
    trainer = "trainer=gpu" if options.device == "cuda" else "trainer=cpu"
    with workplace(options) as folder:

        def script(name: str, *extra: str) -> float:
            return run_python("-m", "benchmarks.scripts", name, folder, options.device, *extra)[0]

        def ours() -> float:
            return train(folder, "data=fashion_mnist", "trainer.max_epochs=5", trainer)[0]

        compare(
            {"tuned script": partial(script, "tuned_mlp"), "torchbed": ours}, 2 * options.rounds
        )
        slow = partial(script, "lightning_mlp", folder)
        compare({"torchbed": ours, "Lightning": slow}, max(options.rounds // 2, 1))


def two_ranks(options: Namespace) -> None:
    """150 updates of model=cnn on two CPU ranks, batch 128."""
    run = ("data=fashion_mnist", "model=cnn", "trainer=ddp_sim", "trainer.max_epochs=1", *CLOCK)
    limits = ("trainer.limit_train_batches=150", "trainer.limit_val_batches=0", "test=false")
    with workplace(options) as folder:
        script = ("-m", "benchmarks.scripts.ddp_cnn", folder, 150)
        sides = {
            "DDP by hand": lambda: seconds_in(run_python(*script)[1])[0],
            "torchbed": lambda: seconds_in(train(folder, *run, *limits)[1])[0],
        }
        compare(sides, options.rounds)


def sweep(options: Namespace) -> None:
    """Seconds that each further job adds beyond its training: 12 jobs on digits against 2."""
    with tempfile.TemporaryDirectory() as folder:

        def overhead(trainer: str, jobs: int) -> float:
            grid = ("-m", f"seed=range({jobs})", f"trainer={trainer}", "trainer.max_epochs=2")
            seconds, output = train(folder, *grid, *CLOCK)
            return seconds - sum(seconds_in(output))

        for trainer in ("cpu", "ddp_sim"):
            sides = {str(jobs): partial(overhead, trainer, jobs) for jobs in (2, 12)}
            few, many = interleave(sides, options.rounds).values()
            added = [(more - fewer) / 10 for fewer, more in zip(few, many, strict=True)]
            print(f"trainer={trainer}: {spread(added)} s", flush=True)
        job = next(Path(folder).glob("train/*/seed-*"))
        files = [Path(top, name) for top, _, names in os.walk(job) for name in names]
        logs = ("checkpoints", "tensorboard", "metrics.csv", "train.log")
        others = [path for path in files if path.relative_to(job).parts[0] not in logs]
        kilobytes = sum(path.stat().st_size for path in others) / 1000
        print(f"Beside checkpoints and logs, a job has {len(others)} files of {kilobytes:.0f} KB.")
