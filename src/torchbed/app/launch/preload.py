"""Importing this does a job's slow imports: in the fork server, once for all jobs and ranks."""

import atexit
import gc
import os
import re
import sys
from contextlib import suppress
from importlib import import_module

gc.disable()  # while torch loads, collections find nothing and take a fifth of the time
for name in os.environ.get("TORCHBED_PRELOAD", "").split():
    with suppress(Exception):  # the job meets the same error, and reports it
        import_module(name)
gc.freeze()  # or later collections would walk, and in a fork copy, all of torch
gc.enable()

# From 3.9 on, Triton prints its frozen objects as leaks at the exit. Collecting takes a second.
triton_version = getattr(sys.modules.get("triton"), "__version__", "0")
if [int(number) for number in re.findall(r"\d+", triton_version)] >= [3, 9]:
    atexit.register(gc.unfreeze)
