"""What a pruner saves in a search, and what it costs."""

import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.measure import run_python
from torchbed import Run
from torchbed.utils.text import format_table

SEARCH = (
    *("train.py", "-m", "hparams_search=optuna", "data=fashion_mnist", "seed=0"),
    *("hydra.sweeper.n_trials=40", "trainer.limit_train_batches=0.2"),
)
KEY = "hydra.sweeper.pruner"
PRUNERS = {
    "MedianPruner": [],
    "PercentilePruner": [f"{KEY}.percentile=25"],
    "SuccessiveHalvingPruner": [],
}


def pruning(options: Namespace) -> None:
    """The default search with 40 trials on Fashion-MNIST, with a fifth of the batches an epoch."""
    rows, unpruned = [], 0
    for name in (None, *PRUNERS):
        pruner = [f"{KEY}._target_=optuna.pruners.{name}", *PRUNERS[name]] if name else []
        with tempfile.TemporaryDirectory() as folder:
            places = f"paths.data_dir={options.data_dir}", f"hydra.sweep.dir={folder}"
            run_python(*SEARCH, *pruner, *places)
            results = [Run(path.parent).result for path in Path(folder).glob("*/result.json")]
        updates = sum(result["global_step"] for result in results)
        unpruned = unpruned or updates
        finished = [result["metrics"] for result in results if result["status"] == "finished"]
        best = max(finished, key=lambda metrics: metrics["val/acc"])
        scores = [f"{best[metric]:.4f}" for metric in ("val/acc", "test/acc")]
        rows.append([name or "none", len(finished), updates, f"{updates / unpruned:.2f}", *scores])
    header = ["pruner", "finished", "updates", "share", "best val/acc", "its test/acc"]
    print(format_table([header, *rows]), flush=True)
