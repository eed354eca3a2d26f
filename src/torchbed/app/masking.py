"""Keeps secrets from the environment out of everything that a run stores.

In a config, a `Secret` stands where the value would. Only the graph that is built has the value.
"""

import json
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any, Self

from torchbed.utils.leaks import NO_PASSWORD, URL_LOGIN
from torchbed.utils.nested import Config, assign, flatten, join_key, lookup, map_values

MASK = re.compile(r"<secret:(\w+)>")  # It names the variable.
SHORTEST = 4  # A shorter value would be found in other texts by chance.

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
# These match a name's words in lower case, with a space before each.
_NAMES_A_FILE = re.compile(r" (path|file|dir|folder|root|user(name)?)$")
_NAMES_A_SECRET = re.compile(
    r"(secrets?|pass(word|wd|phrase)|credentials?| auth(orization)?| webhook)\b"
    r"|( (api|access|private|license|signing) ?key|token| pass| pw| pat| dsn)$"
)
_NAMES_A_SETTING = re.compile(
    r" (pad(ding)?|bos|eos|sos|unk|sep|cls|mask|start|end|stop|special|blank|image|prefix|max|min"
    r"|per) token$| (low|high|band|all|forward|backward|first|second|single|two|multi|per) pass$"
)
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?!.*\.[a-z]{2,8}$)[\w+/=.-]{20,}")  # It is no file's name.


class Secret(str):
    """Reads like "Bearer <secret:API_TOKEN>". Unlike such a text in a file, it has the value."""

    value: Any
    masks: dict[str, str]  # for each secret text in the value

    def __new__(cls, text: str, value: Any = None, masks: dict[str, str] | None = None) -> Self:
        secret = super().__new__(cls, text)
        secret.value, secret.masks = value, masks or {}
        return secret


def move_url_passwords(text: str) -> str:
    """Moves the password of each URL into the environment, before Hydra can write it anywhere."""

    def moved(url: re.Match[str]) -> str:
        user, password, host = url.groups()
        if re.fullmatch(NO_PASSWORD, password):
            return url[0]
        name = re.sub(r"[\W_]+", "_", f"PASSWORD_{user}_{host}", flags=re.ASCII).upper()
        while os.environ.setdefault(name, password) != password:  # Another URL has that name.
            name += "_2"
        return f"://{user}:${{oc.env:{name}}}@{host}"

    return re.sub(URL_LOGIN, moved, text)


def mask_secrets(config: Config, written: Any) -> None:
    """`written` is the config before it was resolved."""
    for name in dict.fromkeys(_VARIABLE.findall(str(written))):
        if not (text := os.environ.get(name)):
            continue
        reached = []  # These are the values that the variable went into.
        for container, index, key, source in _interpolated(config, written):
            value = str(revealed(container[index]))
            if (
                value == text
                or (len(text) >= SHORTEST and text in value)
                or name in _VARIABLE.findall(source)
            ):
                reached.append((container, index, key, value))
        in_urls = [each for each in reached if f":{text}@" in each[-1]]
        if in_urls and text.isalpha():  # A password like "test" is in other values by chance.
            reached = in_urls + [each for each in reached if each[-1] == text]
        if _is_secret(name, text, {key: value for *_, key, value in reached}):
            for container, index, *_ in reached:
                container[index] = _masked(container[index], name, text)


def mask_retyped(config: Config, stored: Config) -> None:
    """Keeps a run's secret one, also if it is typed again without `oc.env`."""
    for key, earlier in flatten(stored).items():
        value = lookup(config, key)
        if type(value) is str and is_masked(earlier) and not MASK.search(value):
            assign(config, key, Secret(earlier, value, {value: earlier}))


def stored_form(tree: Any) -> Any:
    return map_values(lambda leaf: str(leaf) if isinstance(leaf, Secret) else leaf, tree)


def revealed(tree: Any) -> Any:
    return map_values(lambda leaf: leaf.value if isinstance(leaf, Secret) else leaf, tree)


def masked_values(config: Config) -> Config:
    """Returns the values that hold a mask, by their keys."""
    return {key: value for key, value in flatten(config).items() if MASK.search(str(value))}


def masks_of(config: Config) -> dict[str, str]:
    """Returns what to replace in messages: each secret, also as `repr`, JSON or a URL spells it."""
    masks: dict[str, str] = {}
    map_values(lambda leaf: masks.update(getattr(leaf, "masks", {})), config)
    for text, mask in [each for each in masks.items() if len(each[0]) >= SHORTEST]:
        in_url = urllib.parse.quote(text, safe="", errors="replace")
        # With a " in it, `repr` escapes each '.
        spellings = [repr(text)[1:-1], repr(f'"{text}')[2:-1], json.dumps(text)[1:-1], in_url]
        # However often it is escaped, the long stretches between such characters stay as they are.
        masks |= dict.fromkeys([*spellings, *re.findall(r"(?:(?!['\"\\])[ -~]){8,}", text)], mask)
    return {text: mask for text, mask in masks.items() if len(text) >= SHORTEST}


def is_masked(value: Any) -> bool:
    """Whether it is nothing but a secret, of which no run knows the value."""
    return isinstance(value, str) and MASK.fullmatch(value) is not None


def names_a_setting(name: str) -> bool:
    """Whether it only ends like a secret's name, as `pad_token` and `low_pass` do."""
    return bool(_NAMES_A_SETTING.search(words := _words(name))) and "secret" not in words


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


def _interpolated(
    resolved: Any, written: Any, key: str = ""
) -> Iterator[tuple[Any, Any, str, str]]:
    """Yields each interpolated value's container, its index there, its key and its source."""
    for index, value in resolved.items() if isinstance(resolved, dict) else enumerate(resolved):
        source = written if isinstance(written, str) else written[index]  # A text gave all of it.
        inner = join_key(key, index) if isinstance(resolved, dict) else key
        if isinstance(value, dict | list):
            yield from _interpolated(value, source, inner)
        elif "${" in str(source):
            yield resolved, index, inner, source


def _is_secret(variable: str, text: str, values: dict[str, str]) -> bool:
    """Goes by the variable's name, by the keys of its `values`, and by what precedes it there."""
    joined = " ".join(values.values())
    has_login = re.search(URL_LOGIN, text) or re.search(r"://[\w-]{20,}@", text)
    fields = re.findall(r"([\w-]+)=([^\s;&]+)", text)  # It may be a whole connection string.
    if has_login or f":{text}@" in joined or any(sounds_secret(*field) for field in fields):
        return True
    labels = re.findall(rf"([\w-]+)['\"]? *[=:] *['\"]?{re.escape(text)}", joined)
    by_keys = {sounds_secret(key, text) for key in values}
    is_marked = "secret" in variable.lower()
    by_variable = sounds_secret(variable, text) and (is_marked or by_keys != {False})
    return bool(True in by_keys or by_variable or any(sounds_secret(x, text) for x in labels))


def sounds_secret(name: str, text: str) -> bool | None:
    """None for a name that says nothing either way."""
    if _NAMES_A_FILE.search(words := _words(name)):
        return None
    if names_a_setting(name):
        return False
    # A plain key may name a column or a model, and masking that would pool different runs.
    is_random_key = words.endswith(" key") and _RANDOM_TEXT.fullmatch(text)
    is_password = words.endswith(" pwd") and not os.path.isabs(text)  # PWD alone is a folder.
    return True if is_random_key or is_password or _NAMES_A_SECRET.search(words) else None


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return "".join(f" {word}" for word in re.findall(r"[a-z]+", spaced))


def _masked(value: Any, name: str, text: str) -> Secret:
    """Keeps the text around the secret, which may tell two runs apart."""
    mask, shown = f"<secret:{name}>", str(value)
    masks = {text: mask}
    if f":{text}@" in shown:  # It is a URL's password, which may be a word, or the user's name.
        shown = shown.replace(f":{text}@", f":{mask}@")
        masks = {f":{text}@": f":{mask}@"} | ({} if text.isalpha() else masks)
    else:
        shown = shown.replace(text, mask) if len(text) >= SHORTEST and text in shown else mask
    return Secret(shown, revealed(value), getattr(value, "masks", {}) | masks)
