"""Seeds, and the global random generators of torch, NumPy and `random`."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")

SEEDERS: dict[str, Callable[[int], Any]] = {
    "torch": torch.default_generator.manual_seed,
    # NumPy and torch share an algorithm, so the same seed would give them the same bits.
    "numpy": lambda seed: np.random.seed((seed ^ (seed >> 32) ^ 0x9E3779B9) % 2**32),
    "python": random.seed,
}


def derive(*parts: object) -> int:
    """A 62-bit seed for one purpose. It is a hash, since seed + epoch would repeat across runs."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Seeds the host's generators and `device`'s, by default those of all devices."""
    for seeder in SEEDERS.values():
        seeder(seed)
    if device is None:
        torch.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    """All generators' states, in a form that a checkpoint can load safely."""
    name, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        "python": random.getstate(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    _set_numpy_state(*state["numpy"])
    random.setstate(state["python"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def isolated(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """The block draws from `seed`, and the code around it notices nothing."""
    state = get_state(device)
    seed_everything(seed, device)
    try:
        yield
    finally:
        set_state(state, device)


@contextmanager
def undoing_draws() -> Iterator[set[str]]:
    """Puts back the host's generators that the block moves, and adds their names to the set."""
    moved: set[str] = set()
    of_torch, of_python = torch.get_rng_state(), random.getstate()
    of_numpy: Any = np.random.get_state()
    try:
        yield moved
    finally:
        if torch.get_rng_state().numpy().tobytes() != of_torch.numpy().tobytes():
            moved.add("torch")
            torch.set_rng_state(of_torch)
        now: Any = np.random.get_state()
        if now[2:] != of_numpy[2:] or now[1].tobytes() != of_numpy[1].tobytes():
            moved.add("numpy")
            _set_numpy_state(*of_numpy)
        if random.getstate() != of_python:
            moved.add("python")
            random.setstate(of_python)


def _set_numpy_state(name: str, keys: Any, *rest: Any) -> None:
    # NumPy reads a list ten times faster than an array.
    np.random.set_state((name, keys.tolist(), *rest))  # type: ignore[arg-type]
