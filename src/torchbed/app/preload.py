"""The fork server imports this, so that each job and rank starts with its imports done."""

import gc
import os
from contextlib import suppress
from importlib import import_module

gc.disable()
for name in os.environ.get("TORCHBED_PRELOAD", "").split():
    with suppress(Exception):  # the job meets the same error, and reports it
        import_module(name)
gc.freeze()  # or each job's first collection would walk, and so copy, all of torch
gc.enable()
