"""Evaluates a run: python eval.py ckpt_path=RUN"""

from torchbed.app.cli import evaluate

# Hydra's bash completion serves only scripts that hold the text @hydra.main.
if __name__ == "__main__":
    evaluate()
