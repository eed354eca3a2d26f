"""Seeds and the global random generators of torch, NumPy and `random`."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*parts: object) -> int:
    """A 62-bit seed for one purpose. Hashed: seed + epoch would repeat across runs."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Seeds the host's generators and `device`'s, by default those of all devices."""
    if device is None:
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
    # NumPy and torch share an algorithm, so the same seed would give them the same bits.
    np.random.seed((seed ^ (seed >> 32) ^ 0x9E3779B9) % 2**32)
    random.seed(seed)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    """In a form that a checkpoint can load safely."""
    state = _raw_state(device)
    name, keys, *rest = state["numpy"]
    return {**state, "numpy": (name, torch.from_numpy(keys.astype(np.int64)), *rest)}


def _raw_state(device: torch.device) -> dict[str, Any]:
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    name, keys, *rest = state["numpy"]
    torch.set_rng_state(state["torch"])
    # From a list: NumPy reads an array's entries one by one, ten times slower.
    np.random.set_state((name, keys.tolist(), *rest))
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def isolated(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """The block draws from `seed`, and the code around it notices nothing."""
    state = _raw_state(device)
    seed_everything(seed, device)
    try:
        yield
    finally:
        set_state(state, device)
