"""Trains a model: python train.py --help"""

from torchbed.app.cli import train

# Hydra's bash completion serves only scripts that hold the text @hydra.main.
if __name__ == "__main__":
    train()
