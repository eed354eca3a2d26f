"""`hydra.sweeper.repeats`: the seeds or folds over which each trial is run and averaged."""

import shlex
from collections.abc import Sequence
from itertools import product
from typing import Any

from omegaconf import OmegaConf

from torchbed.app.commands import as_typed
from torchbed.app.roles import Roles
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config, flatten
from torchbed.utils.roles import Role

KEY = "hydra.sweeper.repeats"


class Repeats:
    def __init__(self, config: Any) -> None:
        given: Any = (
            OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
        )
        lists = flatten(given) if isinstance(given, dict) else {}
        are_lists = all(isinstance(values, list) and values for values in lists.values())
        if not (are_lists and isinstance(given, dict | None)):
            raise UsageError(
                f"{KEY} takes a list of values for each key. Type it in quotes, or the shell takes "
                f"its braces apart: '{KEY}={{seed:[0,1,2]}}'"
            )
        self.values = {key: list(map(as_typed, values)) for key, values in lists.items()}
        for key, values in self.values.items():
            if len(set(values)) < len(values) or "null" in values:
                raise UsageError(f"{KEY}: {key} needs different values, and none may be null.")

    def jobs(self, overrides: Sequence[str]) -> list[list[str]]:
        """Returns a trial's jobs. Without repeats, it has one."""
        axes = [[f"{key}={each}" for each in values] for key, values in self.values.items()]
        return [[*overrides, *repeat] for repeat in product(*axes)]

    def grid(self) -> list[str]:
        """Returns the shell's arguments that run the repeats as a grid."""
        typed = [shlex.quote(f"{key}={','.join(values)}") for key, values in self.values.items()]
        return ["-m", *typed] if typed else []

    def check_roles(self, config: Config) -> None:
        """A trial's runs must be those that a report pools into one row."""
        for key in self.values:
            if not Roles(config).has(key, Role.REPLICATE):
                raise UsageError(
                    f"{KEY} takes seed, data.fold, or a key of yours with Role.REPLICATE. Another "
                    f"{key} makes another experiment."
                )
