"""Whether a file seems to hold a secret, and so must stay out of a run's snapshot.

detect-secrets would take eleven seconds for this template's files, at each start of a run.
"""

import re
from functools import lru_cache

# A URL's user, password and host. A password may hold @ and /, but digits before a / are a port.
URL_LOGIN = r"://([^/@\s:\[]*):(?!\d+[/?#,])([^@\s]+(?:@[^/@\s,]*)*)@([\w.:-]*)"
# This password is an interpolation, a mask, a placeholder, or a piece of the code around the URL.
NO_PASSWORD = r""".*[{}<>'"\\].*|\*+|\$[A-Z_]+|%s|pass(word)?|PASS(WORD)?"""

_SECRET_NAME = re.compile(r"secret|credential|password|(?<![a-z])(token|key)s?\.(?!py)", re.I)
# From a word to its value, as in `["WORD"] = "`, `word: str = "`, `("WORD", "` and `--word `.
_TO_VALUE = rb"(?:['\"]?\]?(?:: *[\w\[\]| ]{1,30})? *[:=] *|['\"], *| +)"
# The value has a digit. It is in quotes, or made of what keys are made of.
_VALUE = rb"(?:[bru]?['\"](?=\S*\d)([^\s'\"{}]{%d,})['\"]|(?=[\w/+-]*\d)([\w/+-]{16,}))"
_IN_CONNECTION_STRING = rb"(?=\w*\d)[^\s;&'\"{$%,()]{6,}[;&'\" ]"
# One pattern each: with a literal start, a search is ten times as fast.
_SURELY_SECRET = [
    *(re.compile(word + _TO_VALUE + _VALUE % 8) for word in (b"secret", b"password", b"passwd")),
    *(re.compile(start + rb"[\w-]{30}") for start in (rb"hf_(?=[a-z\d]{30})", b"ghp_", b"glpat-")),
    *(re.compile(start + rb"(?=[\w-]*\d)[\w.-]{30}") for start in (rb"sk-(?<!\wsk-)", b"bearer ")),
    re.compile(rb"private key-{5}"),
    *(re.compile(word + _IN_CONNECTION_STRING) for word in (b"password=", b"pwd=")),
]
_MAYBE_SECRET = [re.compile(word + _TO_VALUE + _VALUE % 16) for word in (b"key", b"token")]
_FOR_ACCESS = re.compile(rb"(api|access|auth|private|secret|signing|license|bearer)[_-]?\Z")
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}")


@lru_cache(maxsize=4096)  # A sweep's jobs are forked from a process that has asked already.
def seems_secret(name: str, content: bytes) -> bool:
    # A config option is named after its class, as `tokens.yaml` is.
    if _SECRET_NAME.search(name) and not re.search(rb"^_target_:", content, re.MULTILINE):
        return True
    text, urls = content.lower(), re.finditer(URL_LOGIN, content.decode("latin-1"))
    if any(not re.fullmatch(NO_PASSWORD, url[2]) for url in urls):
        return True
    # A key or a token may as well name a metric or a word, like "val/top5_accuracy".
    return any(pattern.search(text) for pattern in _SURELY_SECRET) or any(
        _is_random(found[1] or found[2])
        or _FOR_ACCESS.search(text[max(found.start() - 9, 0) : found.start()])
        for pattern in _MAYBE_SECRET
        for found in pattern.finditer(text)
    )


def _is_random(value: bytes) -> bool:
    """Names are made of short words, with a number here and there."""
    words = re.findall(rb"[a-z0-9]+", value)
    is_long = any(len(word) >= 20 for word in words)
    is_mixed = any(len(word) >= 12 and len(re.findall(rb"\d+", word)) > 1 for word in words)
    return is_long or is_mixed or _UUID.search(value) is not None
