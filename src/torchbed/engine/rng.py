"""Seeds, and the global random generators of torch, NumPy and `random`."""

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    name, keys, *rest = state["numpy"]
    torch.set_rng_state(state["torch"])
    np.random.set_state((name, keys.tolist(), *rest))  # It reads a list ten times faster.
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


class DrawWatch:
    """Finds out which of the host's generators some code draws from, and undoes those draws.

    Asking NumPy and `random` for their states takes as long as loading a small batch. So it asks
    again only when the memory that holds a state has changed.
    """

    def __init__(self) -> None:
        self._memory, self._has_spare = b"", False
        self._numpy_and_python: Any = None

    def start(self) -> None:
        self._before = self._states()

    def has_moved(self) -> bool:
        (of_torch, of_others), (torch_now, others_now) = self._before, self._states()
        return not torch_now.equal(of_torch) or others_now != of_others

    def undo(self) -> set[str]:
        """Puts back the generators that have moved since `start`, and returns their names."""
        (of_torch, of_others), (torch_now, others_now) = self._before, self._states()
        moved = set()
        if not torch_now.equal(of_torch):
            moved.add("torch")
            torch.set_rng_state(of_torch)
        if others_now is not of_others:
            for name, before, now in zip(("numpy", "python"), of_others, others_now, strict=True):
                if now != before:
                    moved.add(name)
                    (np.random.set_state if name == "numpy" else random.setstate)(before)
        return moved

    def _states(self) -> tuple[Tensor, Any]:
        of_numpy, of_python = _memory_of(np.random.get_bit_generator())  # type: ignore[attr-defined]
        memory = of_numpy.raw + of_python.raw
        if memory != self._memory or self._has_spare:
            numpy: Any = np.random.get_state()
            (name, keys, *rest), python = numpy, random.getstate()
            self._memory, self._numpy_and_python = memory, ((name, keys.tolist(), *rest), python)
            # Both draw Gaussians in pairs, and keep the spare one outside that memory.
            self._has_spare = bool(rest[1]) or python[2] is not None
        return torch.default_generator.get_state(), self._numpy_and_python


@cache
def _memory_of(numpy_generator: Any) -> tuple[Any, Any]:
    """Views of the states of NumPy's MT19937, with its 625 words, and of `random`'s generator."""
    python_generator = random.random.__self__  # type: ignore[attr-defined]
    return (
        (ctypes.c_char * (4 * 625)).from_address(numpy_generator.ctypes.state_address),
        (ctypes.c_char * random.Random.__basicsize__).from_address(id(python_generator)),
    )
