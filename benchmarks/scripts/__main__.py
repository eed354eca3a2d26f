"""Runs the named script, and imports as torchbed does: with the garbage collector off."""

import gc
import sys
from importlib import import_module

name, *arguments = sys.argv[1:]
gc.disable()
script = import_module(f"benchmarks.scripts.{name}")
import_module("torch._dynamo")  # The first optimizer would import it.
gc.freeze()
gc.enable()
script.main(*arguments)
