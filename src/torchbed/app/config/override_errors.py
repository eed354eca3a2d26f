"""Turns Hydra's complaints about a command line into short errors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from torchbed import extras
from torchbed.app.config.habits import advice_for_error, advice_for_key
from torchbed.app.config.overrides import key_of
from torchbed.utils.errors import UsageError, missing_packages, suggest, suggest_key
from torchbed.utils.nested import flatten, is_below

_LAUNCHERS = ("joblib", "submitit")
_LIST_OVER_DICT = (
    "A list can't replace a dict, nor a dict a list. Take the earlier one away, as "
    "data/transform=none does, or in a file's defaults `override /data/transform: none`."
)


@contextmanager
def explaining(loader: ConfigLoader, config_name: str, typed: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise _missing_option(error, loader) from error
    except OverrideParseException as error:
        advice = """Write key=value, and quote text with special characters: "key='a=b'"."""
        raise UsageError(f"{error.override} can't be read. {advice}") from error
    except (HydraException, OmegaConfBaseException) as error:
        if override := _with_unknown_key(error, loader, config_name, typed):
            extras.refuse_deleted(override)  # Its whole group may be gone.
            key = key_of(override)
            advice = advice_for_key(key) or suggest_key(
                key, _known_keys(loader, config_name, typed)
            )
            raise UsageError(f"{override}: there is no key {key}. {advice}") from error
        if problem := advice_for_error(error):
            raise UsageError(f"In the config, {problem}") from error
        lines = [*str(error).splitlines()[:3], *str(error.__cause__ or "").splitlines()[:1]]
        if any(re.search("Cannot merge (Dict|List)Config", line) for line in lines):
            lines = [lines[0], _LIST_OVER_DICT]
        raise UsageError("\n".join(lines)) from error
    except (TypeError, ValueError) as error:  # Hydra raises these for `model=1` and `~tags.0`
        if not (override := _first_misfit(loader, config_name, typed)):
            raise
        if options := loader.get_group_options(key_of(override)):
            advice = suggest(override.partition("=")[2], options)
            raise UsageError(f"{override} is not an option. {advice}") from error
        raise UsageError(
            f"{override} can't be applied. To change a list, type all of it."
        ) from error


def refuse_sweeps(typed: Sequence[str]) -> None:
    """For a command that runs one job."""
    for override in OverridesParser.create().parse_overrides(list(typed)):
        if override.is_sweep_override():
            raise UsageError(
                f"{override.input_line} has several values. Write a list as [a,b], or sweep "
                "with train.py -m."
            )


def _missing_option(error: MissingConfigException, loader: ConfigLoader) -> UsageError:
    group, _, option = (error.missing_cfg_file or "").rpartition("/")
    extras.refuse_deleted(f"{group}={option}")
    for launcher in _LAUNCHERS:
        if launcher in option:
            return missing_packages(launcher)
    if not group:
        return UsageError(str(error).partition("\n")[0])
    advice = suggest(option, error.options or loader.get_group_options(group))
    return UsageError(f"{group}={option} is not an option. {advice}")


def _with_unknown_key(
    error: Exception, loader: ConfigLoader, config_name: str, typed: Sequence[str]
) -> str | None:
    """The override that sets or deletes a key which the config doesn't have."""
    if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
        settings = [each for each in typed if not each.startswith("+")]
        return next(
            (each for each in settings if is_below(key_of(each), [str(cause.full_key)])), None
        )
    deletions = [each for each in typed if each.startswith("~")]
    known = _known_keys(loader, config_name, typed) if deletions and not cause else []
    unknown = (each for each in deletions if not any(is_below(k, [key_of(each)]) for k in known))
    return next(unknown, None) if known else None


def _first_misfit(loader: ConfigLoader, config_name: str, typed: Sequence[str]) -> str | None:
    """Finds the override behind an error that doesn't name it, by adding one at a time."""
    for count, override in enumerate(typed):
        key, _, values = override.partition("=")
        # Composing passes over a sweep, so its options are tried one by one.
        for each in [override, *(f"{key}={value}" for value in values.split(",") if value)]:
            try:
                # These only mean that the config is not complete without a later override.
                with suppress(HydraException, OmegaConfBaseException):
                    loader.load_configuration(config_name, [*typed[:count], each], RunMode.MULTIRUN)
            except (TypeError, ValueError):
                return each
    return None


def _known_keys(loader: ConfigLoader, config_name: str, typed: Sequence[str]) -> list[str]:
    groups = loader.list_groups("")
    groups += [f"{group}/{inner}" for group in groups for inner in loader.list_groups(group)]
    # Of a sweep over a group, its first option stands for all.
    choices = [re.sub(r"^([^[]*?),.*", r"\1", each) for each in typed if key_of(each) in groups]
    try:
        config = loader.load_configuration(config_name, choices, RunMode.MULTIRUN)
    except HydraException:
        return groups
    plain: Any = OmegaConf.to_container(config)
    return [*(group for group in groups if group in config.hydra.runtime.choices), *flatten(plain)]
