"""Finds the numbers that the user's objects keep in plain attributes.

A counter or an exploration rate that isn't saved may take many updates to change the weights.
"""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from torchbed.utils.sources import is_users_module


def numbers_in(owners: Iterable[Any]) -> dict[str, float]:
    """Names them like `Agent.epsilon`. It also looks into the user's objects that they hold."""
    found: dict[str, float] = {}
    waiting, seen = list(owners), set()
    while waiting:
        owner = waiting.pop(0)
        if id(owner) in seen or not is_users_module(type(owner).__module__):
            continue
        seen.add(id(owner))
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, Real) and not isinstance(value, bool):
                found.setdefault(f"{type(owner).__name__}.{name}", float(value))
            else:
                waiting.append(value)
    return found
