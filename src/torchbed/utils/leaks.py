"""Whether a file seems to hold a secret, and so must stay out of a run's snapshot."""

import re

_SECRET_NAME = re.compile(r"secret|credential|password|(?<![a-z])(token|key)s?\.(?!py)", re.I)
# What follows a word in an assignment of a long value with a digit.
_VALUE = rb"['\"]?\s*[:=]\s*['\"]?(?=[\w/+-]*\d)([\w/+-]{16,})"
# One pattern each: with a literal start, a search is ten times as fast.
_SURELY_SECRET = [re.compile(word + _VALUE) for word in (b"secret", b"password")]
_MAYBE_SECRET = [re.compile(word + _VALUE) for word in (b"key", b"token")]
_FOR_ACCESS = re.compile(rb"(api|access|auth|private|secret|signing|license|bearer)[_-]?\Z")
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}")


def seems_secret(name: str, content: bytes) -> bool:
    is_option = re.search(rb"^_target_:", content, re.MULTILINE)  # its name is a class's
    if _SECRET_NAME.search(name) and not is_option:
        return True
    text = content.lower()
    if b"private key" + b"-" * 5 in text or any(each.search(text) for each in _SURELY_SECRET):
        return True
    # A key or a token may as well name a metric or a word, like "val/top5_accuracy".
    return any(
        _is_random(found[1]) or _FOR_ACCESS.search(text[max(found.start() - 9, 0) : found.start()])
        for pattern in _MAYBE_SECRET
        for found in pattern.finditer(text)
    )


def _is_random(value: bytes) -> bool:
    """Names are made of short words, with a number here and there."""
    words = re.findall(rb"[a-z0-9]+", value)
    is_long = any(len(word) >= 20 for word in words)
    is_mixed = any(len(word) >= 12 and len(re.findall(rb"\d+", word)) > 1 for word in words)
    return is_long or is_mixed or _UUID.search(value) is not None
