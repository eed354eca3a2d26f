"""Keeps secrets from the environment out of everything that a run stores.

In a config, a `Secret` stands where the value would. Only the graph that is built has the value.
"""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from torchbed.app.config.overrides import quote
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, is_below, join_key, lookup
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)

MASK = re.compile(r"<secret:(\w+)>")  # with the variable's name
SHORTEST = 4  # a shorter value would be found in other texts by chance

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_PASSWORD_IN_URL = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")
_SECRET_WORD = re.compile(r"secrets?|pass(word|wd|phrase)|credentials?|auth(orization)?|webhook")
_SECRET_ENDING = re.compile(r"(api|access|private|license|signing)key|\w*token|pass|pw|pat|dsn")
_HARMLESS_ENDING = re.compile(r"path|file|dir|folder|root|user(name)?")
_OF_A_VOCABULARY = re.compile(
    r"pad(ding)?|bos|eos|sos|unk|sep|cls|mask|start|end|stop|special|blank|image|prefix|max|min"
)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+/=.-]{20,}")


class Secret(str):
    """Reads like "Bearer <secret:API_TOKEN>". Unlike such a text in a file, it has the value."""

    value: Any
    masks: dict[str, str]  # for each secret text in the value

    def __new__(cls, text: str, value: Any = None, masks: dict[str, str] | None = None) -> Self:
        secret = super().__new__(cls, text)
        secret.value, secret.masks = value, masks or {}
        return secret


class _Slot(NamedTuple):
    """The place of a value that an interpolation gave."""

    container: Any
    index: Any
    key: str
    written: str


def mask_secrets(config: dict[str, Any], written: Any) -> None:
    """`written` is the config before it was resolved."""
    names = [name for name in _VARIABLE.findall(str(written)) if os.environ.get(name)]
    slots = list(_interpolated(config, written, "")) if names else []
    for name in dict.fromkeys(names):
        text = os.environ[name]
        reached = [slot for slot in slots if _holds(slot, name, text)]
        if _is_secret(name, text, reached):
            for slot in reached:
                slot.container[slot.index] = _masked(slot.container[slot.index], name, text)


def mask_retyped(config: dict[str, Any], stored: dict[str, Any]) -> None:
    """A run's secret stays one, also if it is typed again without `oc.env`."""
    for key, earlier in flatten(stored).items():
        parent, _, name = key.rpartition(".")
        node = lookup(config, parent) if parent else config
        value = node.get(name) if isinstance(node, dict) else None
        if type(value) is str and is_masked(earlier) and not MASK.search(value):
            node[name] = Secret(earlier, value, {value: earlier})


def stored_form(tree: Any) -> Any:
    return _map(tree, lambda leaf: str(leaf) if isinstance(leaf, Secret) else leaf)


def revealed(tree: Any) -> Any:
    return _map(tree, lambda leaf: leaf.value if isinstance(leaf, Secret) else leaf)


def masks_of(tree: Any) -> dict[str, str]:
    """What to replace in messages."""
    secrets = [leaf for leaf in _leaves(tree) if isinstance(leaf, Secret)]
    return {text: x for each in secrets for text, x in each.masks.items() if len(text) >= SHORTEST}


def is_masked(value: Any) -> bool:
    """Whether it is nothing but a secret, of which no run knows the value."""
    return isinstance(value, str) and MASK.fullmatch(value) is not None


def may_be_equal(first: Any, second: Any) -> bool:
    """Whether they differ only where one has a secret, whose value the other may spell out."""
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        pairs = zip(first, second, strict=True)
        return all(repr(a) == repr(b) or may_be_equal(a, b) for a, b in pairs)
    # Only `second` becomes a pattern, since `first` may come from anyone.
    if isinstance(first, str) and isinstance(second, Secret):
        pattern = ".*".join(map(re.escape, MASK.split(second)[::2]))
        return re.fullmatch(pattern, first, re.DOTALL) is not None
    return is_masked(first) or is_masked(second)


def as_interpolations(text: str) -> str:
    return MASK.sub(r"${oc.env:\1}", text)


def overrides_for_secrets(config: dict[str, Any], groups: tuple[str, ...]) -> list[str]:
    """What must be typed again, for a shell."""
    masked = [(key, x) for key, x in flatten(config).items() if MASK.search(str(x))]
    return [_override(key, value) for key, value in masked if is_below(key, groups)]


def refuse_missing_secrets(graph: dict[str, Any]) -> None:
    """A stored mask is never filled from the environment: the run would choose what it reads."""
    masked = {key: x for key, x in flatten(revealed(graph)).items() if MASK.search(str(x))}
    if masked:
        typed = " ".join(_override(key, value) for key, value in masked.items())
        raise UsageError(
            f"The run doesn't store the secret in {printable(', '.join(masked))}. "
            f"If you trust the run with yours, type it again:\n  {printable(typed)}"
        )


def say_what_is_masked(config: dict[str, Any]) -> None:
    flat = flatten(config).items()
    if keys := [key for key, x in flat if any(isinstance(leaf, Secret) for leaf in _leaves(x))]:
        log.info("Kept out of the run's files, as secret: %s.", printable(", ".join(keys)))


def warn_of_secrets_in(spec: Any, config: dict[str, Any]) -> None:
    """The spec can't be masked: on continuing, it would differ from what `setup` returns."""
    if found := [mask for text, mask in masks_of(config).items() if text in str(spec)]:
        log.warning(
            "The data's spec holds %s, and checkpoints store the spec unmasked. Before you share "
            "a run, leave that out of what your data's setup returns, and train anew.",
            ", ".join(found),
        )


def _override(key: str, value: Any) -> str:
    def typed(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(typed, value))}]"
        if isinstance(value, dict):
            return f"{{{','.join(f'{name}:{typed(x)}' for name, x in value.items())}}}"
        return quote(value) if isinstance(value, str) and not is_masked(value) else show(value)

    return shlex.quote(f"{key}={as_interpolations(typed(value))}")


def _interpolated(resolved: Any, written: Any, key: str) -> Iterator[_Slot]:
    for index, value in resolved.items() if isinstance(resolved, dict) else enumerate(resolved):
        source = written if isinstance(written, str) else written[index]  # a str gave all of it
        inner = join_key(key, index) if isinstance(resolved, dict) else key
        if isinstance(value, dict | list):
            yield from _interpolated(value, source, inner)
        elif "${" in str(source):
            yield _Slot(resolved, index, inner, source)


def _holds(slot: _Slot, name: str, text: str) -> bool:
    value = str(revealed(slot.container[slot.index]))
    is_inside = value == text or (len(text) >= SHORTEST and text in value)
    return is_inside or name in _VARIABLE.findall(slot.written)


def _is_secret(name: str, text: str, reached: list[_Slot]) -> bool:
    values = " ".join(str(revealed(slot.container[slot.index])) for slot in reached)
    if _PASSWORD_IN_URL.search(text) or text in _PASSWORD_IN_URL.findall(values):
        return True
    by_keys = {_sounds_secret(slot.key, text) for slot in reached}
    return True in by_keys or (_sounds_secret(name, text) is True and by_keys != {False})


def _sounds_secret(name: str, text: str) -> bool | None:
    """None for a name that says nothing either way."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    *others, before, last = ["", "", *re.findall(r"[a-z]+", spaced)]
    if _HARMLESS_ENDING.fullmatch(last):
        return None
    if any(map(_SECRET_WORD.fullmatch, [*others, before, last])):
        return True
    if last == "token" and _OF_A_VOCABULARY.fullmatch(before):
        return False
    if _SECRET_ENDING.fullmatch(last) or (
        last == "key" and _SECRET_ENDING.fullmatch(before + last)
    ):
        return True
    # A plain key may name a column or a model, and masking that would pool different runs.
    return True if last == "key" and _RANDOM_TEXT.fullmatch(text) else None


def _masked(value: Any, name: str, text: str) -> Secret:
    """Keeps the text around the secret, which may tell two runs apart."""
    mask, shown = f"<secret:{name}>", str(value)
    shown = shown.replace(text, mask) if len(text) >= SHORTEST and text in shown else mask
    return Secret(shown, revealed(value), {**getattr(value, "masks", {}), text: mask})


def _map(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {name: _map(value, function) for name, value in tree.items()}
    return [_map(value, function) for value in tree] if isinstance(tree, list) else function(tree)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _map(tree, found.append)
    return found
