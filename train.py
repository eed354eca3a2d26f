"""Trains a model: python train.py --help"""

import sys
from pathlib import Path

# Hydra's bash completion serves only scripts that hold the text @hydra.main.
if __name__ == "__main__":
    # This is the package beside this file, which may be a run's snapshot or a worktree.
    sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))

    from torchbed.app.cli import train

    train()
