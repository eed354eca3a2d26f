import argparse
import os
from pkgutil import resolve_name

from torchbed import extras

# One thread on every side, so that the figures compare overheads and not thread pools.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Each benchmark's function, and the extra that it needs.
ALL = {
    "step": ("overhead:overhead", None),
    "dataset": ("loading:epoch", None),
    "workers": ("loading:workers", None),
    "peers": ("steps:peers", None),
    "process": ("processes:whole_process", None),
    "ddp": ("processes:two_ranks", None),
    "sweep": ("processes:sweep", None),
    "pruning": ("search:pruning", "search"),
    "images": ("images:image_folder", "image_folder"),
    "transforms": ("images:image_transforms", "image_folder"),
    "image-copies": ("images:copies", "image_folder"),
    "scaling": ("scaling:scaling", None),
    "large": ("large:large", None),
    "saving": ("saving:stall", None),
    "memory": ("memory:checkpoints", "fsdp"),
    "fsdp-memory": ("memory:sharded", "fsdp"),
    "fsdp": ("sharding:step", "fsdp"),
    "resnet": ("steps:resnet", "torchvision"),
    "gpt": ("gpt:gpt", "gpt"),
    "gpt-memory": ("gpt:building", "gpt"),
    "finetune": ("finetune:finetune", "timm"),
    "table": ("table:scores", "tables"),
    "table-loading": ("table:loading", "tables"),
    "table-wide": ("table:wide", "tables"),
    "table-copies": ("table:copies", "tables"),
}
BENCHMARKS = {name: path for name, (path, x) in ALL.items() if x in (None, *extras.present())}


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
        benchmark = resolve_name(f"benchmarks.{BENCHMARKS[name]}")
        print(f"\n{name}: {benchmark.__doc__}", flush=True)
        benchmark(options)


if __name__ == "__main__":
    main()
