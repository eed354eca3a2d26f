"""From a cell's text to a number, a date or a class's name."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from functools import lru_cache
from typing import Literal

from torchbed.utils.text import printable

log = logging.getLogger(__name__)

Decimal = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy", "ymd"]

MARKS = {"point": ".", "comma": ","}
# Under "clear" are the spellings that can mean only one day. Month names are English.
DAY_FORMATS = {
    "clear": (
        *("%Y-%m-%d", "%Y-%m", "%Y/%m", "%m/%Y", "%Y %b %d", "%d %b %y", "%b %Y", "%B %Y"),
        *("%d %b %Y", "%d %B %Y", "%a %d %b %Y", "%A %d %B %Y"),
        *("%b %d %Y", "%B %d %Y", "%a %b %d %Y", "%A %B %d %Y"),
    ),
    "dmy": ("%d-%m-%Y", "%d-%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}

_GAP = re.compile("[ '\u2019\u00a0\u202f]")
_GROUPED = re.compile(r"[-+]?[1-9]\d?\d?(_\d\d\d)+(\.\d*)?")
_CLOCK = re.compile(r"[T ,]+(\d\d?)(:\d\d[\d:.]*)\s?([AP]M)? ?(?:UTC|GMT|(Z|[-+][\d:]+))?$", re.I)


def read_number(text: str, decimal: str) -> float | None:
    """The other mark, spaces or apostrophes may stand between thousands."""
    other = MARKS["comma" if decimal == "point" else "point"]
    plain = _GAP.sub("_", text.replace(other, "_")).replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if "_" not in plain or _GROUPED.fullmatch(plain):
        with suppress(ValueError):
            return float(plain)
    return None


def read_date(text: str, order: str) -> float | None:
    """Returns Unix time in seconds. A time without a zone counts as UTC."""
    clock = _CLOCK.search(text)
    if not (day := _read_day(text[: clock.start()] if clock else text, order)):
        return None
    hour, rest, half, zone = clock.groups("") if clock else ("0", "", "", "")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    with suppress(ValueError):
        moment = time.fromisoformat(f"{hours:02}{rest}{zone or 'Z'}")
        return datetime.combine(day, moment).timestamp()
    return None


def class_name(label: str) -> str:
    """One name for 1 and 1.0, and for true, True and TRUE, as formats differ in those."""
    label = label.strip()
    whole, _, decimals = label.partition(".")
    if whole.removeprefix("-").isdecimal() and not decimals.strip("0"):
        return whole
    return label.lower() if label.lower() in ("true", "false") else label


def warn_of_twins(classes: Iterable[str]) -> None:
    by_letters: dict[str, str] = {}
    for name in classes:
        if (other := by_letters.setdefault(name.casefold().rstrip("."), name)) != name:
            both = printable(f"{other} and {name}")
            log.warning("%s count as two classes. If they are one, spell them alike.", both)


@lru_cache(2**16)
def _read_day(text: str, order: str) -> date | None:
    if re.search("[A-Za-z]{3}", text):
        text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", re.sub("[-/., ]+", " ", text))
    elif parts := re.fullmatch(r"(\d+)[-/.](\d+)[-/.](\d+)|(19\d\d|20\d\d)(\d\d)(\d\d)", text):
        text = "-".join(filter(None, parts.groups()))
    if re.search(r"\d[-/]\d|\d [A-Za-z]|[A-Za-z] \d", text):  # This saves time on other texts.
        for form in DAY_FORMATS[order]:
            with suppress(ValueError):
                return datetime.strptime(text, form).date()
    return None
