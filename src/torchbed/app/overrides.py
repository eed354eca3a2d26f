"""What was typed: easing it into Hydra, and explaining Hydra's complaints."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchbed.utils.errors import UsageError, missing_extra, suggest, suggest_key
from torchbed.utils.nested import flatten

_PATH_KEY = re.compile(r"(^|[._])(path|dir|root|input|weights)$")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(value: object) -> str:
    """A text as one value in Hydra's grammar."""
    if re.fullmatch(r"[A-Za-z_./][\w./+-]*", str(value), re.ASCII):
        return str(value)
    text = re.sub(r"(\\*)('|\$\{|\Z)", lambda m: m[1] * 2 + (m[2] and f"\\{m[2]}"), str(value))
    return f"'{text}'"


def for_shell(key: str, value: object) -> str:
    return shlex.quote(f"{key}={quote(value)}")


def prepare(typed: Sequence[str], loader: ConfigLoader) -> list[str]:
    """Quotes paths, and adds `++` where a signature judges the key and the YAML can't."""
    options = loader.repository.get_group_options  # type: ignore[attr-defined]
    for override in typed:
        key, _, value = override.partition("=")
        if "=" not in override and os.path.isdir(override):
            raise UsageError(f"{override} has no key. Did you mean ckpt_path={override}?")
        if "." in key and value in options(group := key.replace(".", "/")):
            raise UsageError(f"{override} chooses from a group, so it is written {group}={value}")
    stored = any(key_of(each) == "ckpt_path" and not each.endswith("=null") for each in typed)
    own_nodes = _nodes_with_typed_target(typed)
    prepared = []
    for override in map(_quote_path, typed):
        key = key_of(override)
        is_value = not key.startswith("hydra") and not options(key)
        if is_value and stored and override.startswith("~"):
            override = f"++{key}=null"
        elif is_value and (stored or key.startswith(own_nodes)) and not override.startswith("~"):
            override = "++" + override.lstrip("+")
        prepared.append(override)
    return prepared


def for_printing(argv: list[str], typed: list[str]) -> list[str]:
    """The arguments for `--cfg` and its like, which should accept what a run accepts."""
    nodes = _nodes_with_typed_target(typed)
    eased = {each: "++" + each.lstrip("+") for each in typed if each.lstrip("+").startswith(nodes)}
    return (
        argv if "-sc" in argv or "--shell-completion" in argv else [eased.get(a, a) for a in argv]
    )


def _nodes_with_typed_target(typed: Sequence[str]) -> tuple[str, ...]:
    return tuple(key[: -len("_target_")] for key in map(key_of, typed) if key.endswith("._target_"))


def _quote_path(override: str) -> str:
    key, _, value = override.partition("=")
    if not _PATH_KEY.search(key) or value in ("", "null") or value[0] in "'\"" or "${" in value:
        return override
    is_literal = os.path.exists(os.path.expanduser(value)) or not re.search(r"[,(\\]", value)
    return f"{key}={quote(value)}" if is_literal else override


@contextmanager
def explaining(loader: ConfigLoader, config_name: str, typed: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if extra := re.search("joblib|submitit", option):
            raise missing_extra(extra[0]) from error
        if not group:
            raise UsageError(str(error).partition("\n")[0]) from error
        advice = suggest(option, error.options or loader.get_group_options(group))
        raise UsageError(f"{group}={option} is not an option. {advice}") from error
    except OverrideParseException as error:
        advice = """Write key=value, and quote text with special characters: "key='a=b'"."""
        raise UsageError(f"{error.override} can't be read. {advice}") from error
    except (HydraException, OmegaConfBaseException) as error:
        unknown = re.match(r"Could not (?:override|delete from config.) '([^']+)'", str(error))
        override = unknown and next((each for each in typed if key_of(each) == unknown[1]), None)
        if unknown and override:
            advice = suggest_key(unknown[1], _known_keys(loader, config_name, typed))
            raise UsageError(f"{override}: there is no key {unknown[1]}. {advice}") from error
        if "Ambiguous value" in str(error):
            raise UsageError(
                f"{str(error).splitlines()[0]}. Add -m to sweep, or write a list as [a,b]."
            ) from error
        lines = [*str(error).splitlines()[:3], *str(error.__cause__ or "").splitlines()[:1]]
        raise UsageError("\n".join(lines)) from error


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
    return [*groups, *flatten(plain)]
