"""Importing this does a job's slow imports: in the fork server, once for all jobs and ranks."""

import gc
import os
from contextlib import suppress
from importlib import import_module

gc.disable()  # while torch loads, collections find nothing and take a fifth of the time
for name in os.environ.get("TORCHBED_PRELOAD", "").split():
    with suppress(Exception):  # the job meets the same error, and reports it
        import_module(name)
gc.freeze()  # or later collections would walk, and in a fork copy, all of torch
gc.enable()
