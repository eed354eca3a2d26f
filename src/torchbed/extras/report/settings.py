"""Which of the runs' keys tell configurations apart, and which a table shows."""

from collections import defaultdict
from typing import Any

from torchbed.app.compare import normalised
from torchbed.app.masking import is_masked, names_a_setting
from torchbed.app.roles import Roles
from torchbed.extras.report.runs import RunSummary
from torchbed.utils.nested import join_key
from torchbed.utils.roles import Role
from torchbed.utils.text import show

Flat = dict[str, Any]  # a config by dotted keys

# Runs that differ only in keys with these roles are pooled into one row.
POOLED = (Role.REPLICATE, Role.NEUTRAL, Role.LABEL, Role.OUTPUT_PATH)

_ABSENT = "\0"
_SAME_FOR_A_DATA_OPTION = ("data.mean", "data.std")


class RunKeys:
    """The keys' roles and defaults. What one run recorded holds for the others too."""

    def __init__(self, runs: list[RunSummary]) -> None:
        self._built_in = Roles.built_in()
        self._roles: dict[str, set[object]] = {}
        # By the key and the name of the target that they belong to.
        self._defaults: dict[tuple[str, str], Flat] = defaultdict(dict)
        self._floats = {key for run in runs for key in run.floats}
        masked = {key for run in runs for key, x in run.settings.items() if is_masked(x)}
        # Earlier releases masked some settings, which must not hide those of other runs.
        self._secrets = {key for key in masked if not names_a_setting(key)}
        for run in runs:
            for key, roles in run.roles.items():
                self._roles.setdefault(key, set()).update(roles)
            for key, default in run.defaults.items():
                target = join_key(key.rpartition(".")[0], "_target_")
                self._defaults[target, str(run.settings.get(target))][key] = default

    def has(self, key: str, *roles: Role) -> bool:
        if key not in self._roles:
            self._roles[key] = set(self._built_in[key])
        return not self._roles[key].isdisjoint(roles)

    def is_setting(self, key: str) -> bool:
        return key not in self._secrets and not self.has(key, *POOLED)

    def with_defaults(self, config: Flat) -> Flat:
        """Adds the keys that came with a later version, or that only other runs spelt out."""
        filled = dict(config)
        for (target, name), defaults in self._defaults.items():
            if config.get(target) == name:
                for key, default in defaults.items():
                    if key not in config and not any(x.startswith(f"{key}.") for x in config):
                        filled[key] = default
        return filled

    def configuration(self, config: Flat) -> str:
        """The same text for runs that are pooled."""
        settings = [(key, self._text(config, key)) for key in config if self.is_setting(key)]
        return repr((sorted(settings), self.replicate_keys(config)))

    def replicate_keys(self, config: Flat) -> list[str]:
        """Those that are set. A run with no fold is not one more of the folds."""
        return sorted(k for k, x in config.items() if x is not None and self.has(k, Role.REPLICATE))

    def replicate(self, config: Flat) -> tuple[str, str]:
        """What tells pooled runs apart: the fold and the seed, each with the keys like it."""
        pairs = [(key, repr(config[key])) for key in self.replicate_keys(config)]
        of_fold = [pair for pair in pairs if self.has(pair[0], Role.SPLIT)]
        return repr(of_fold), repr([pair for pair in pairs if pair not in of_fold])

    def folds(self, config: Flat) -> int | None:
        """For a run on one fold, their number: `data.folds` beside `data.fold`."""
        of_fold = [key for key in self.replicate_keys(config) if self.has(key, Role.SPLIT)]
        counts = (config.get(f"{key}s") for key in of_fold)
        return next((count for count in counts if isinstance(count, int) and count > 1), None)

    def split(self, config: Flat) -> str:
        """The same text for runs whose data was cut alike."""
        keys = [key for key in config if self.has(key, Role.SPLIT) and self.is_setting(key)]
        return repr(sorted((key, self._text(config, key)) for key in keys))

    def columns(self, configs: list[Flat]) -> list[str]:
        """The keys that differ. A group's option stands for those that come and go with it."""
        keys = dict.fromkeys(key for config in configs for key in config)
        texts = {key: [self._text(config, key) for config in configs] for key in keys}
        differing = [key for key in keys if len(set(texts[key])) > 1]
        groups = [key for key in differing if self._is_group_of_settings(key)]
        prefixes = tuple(group.removeprefix("choices.").replace("/", ".") for group in groups)
        options = [tuple(texts[group][index] for group in groups) for index in range(len(configs))]

        def follows_from_options(key: str) -> bool:
            comes_with_option = (
                key.endswith("_")  # such as _target_
                or _ABSENT in texts[key]
                or key in _SAME_FOR_A_DATA_OPTION
                or self.has(key, Role.HARDWARE)
            )
            has_one_value_each = len(set(zip(options, texts[key], strict=True))) == len(
                set(options)
            )
            return comes_with_option and key.startswith(prefixes) and has_one_value_each

        settings = [key for key in differing if self.is_setting(key)]
        replicated = [set(self.replicate_keys(config)) for config in configs]
        settings += [key for key in keys if len({key in each for each in replicated}) > 1]
        return [*groups, *(key for key in settings if not follows_from_options(key))]

    def _is_group_of_settings(self, key: str) -> bool:
        parent, _, group = key.partition(".")
        return parent == "choices" and group != "hparams_search" and self.is_setting(group)

    def _text(self, config: Flat, key: str) -> str:
        value = config.get(key, _ABSENT)
        if value == str(config.get("paths.data_dir")):  # that folder may move
            return ""
        return show(normalised(value, key in self._floats))
