import argparse
import os
from importlib.util import find_spec

# One thread on every side, so that the figures compare overheads and not thread pools.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from benchmarks import (
    images,
    large,
    memory,
    overhead,
    processes,
    saving,
    scaling,
    search,
    sharding,
    steps,
)

BENCHMARKS = {
    "step": overhead.overhead,
    "peers": steps.peers,
    "process": processes.whole_process,
    "ddp": processes.two_ranks,
    "sweep": processes.sweep,
    "pruning": search.pruning,
    "images": images.image_folder,
    "transforms": images.image_transforms,
    "scaling": scaling.scaling,
    "large": large.large,
    "saving": saving.stall,
    "memory": memory.checkpoints,
    "fsdp-memory": memory.sharded,
    "fsdp": sharding.step,
    "resnet": steps.resnet,
}
if find_spec("benchmarks.gpt"):  # a recipe, which a fork may have deleted
    from benchmarks.gpt import building, gpt

    BENCHMARKS |= {"gpt": gpt, "gpt-memory": building}
if find_spec("benchmarks.finetune"):
    from benchmarks.finetune import finetune

    BENCHMARKS["finetune"] = finetune
if find_spec("benchmarks.table"):
    from benchmarks import table

    BENCHMARKS |= {"table": table.scores, "table-loading": table.loading}


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints median ratios with their spread.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data-dir", default="data", help="where Fashion-MNIST is, or goes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    only_by_name = {"pruning"} if options.device == "cuda" else {"pruning", "resnet"}
    usual = [name for name in BENCHMARKS if name not in only_by_name]
    for name in options.names or usual:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
