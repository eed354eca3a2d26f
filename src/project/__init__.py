"""Your code. `python train.py experiment=example` trains the example that is here."""
