"""Notices translations that look wrong. These are rules of thumb, and know nothing of meaning."""

import re
from unicodedata import digit, east_asian_width

_RATIO, _SLACK = 2.5, 15
"""A translation is suspect past this ratio of lengths, give or take so many letters."""
_WIDE_LETTERS = 3
"""A Chinese, Japanese or Korean character says about as much as three letters."""
_MAYBE_WIDE = re.compile(r"[^\x00-\u10ff]")
_LOOP = re.compile(r"(.{2,60}?)\1{3,}")
_NUMBER = re.compile(r"\d+(?:[.,:'\u2019]\d+|[ \u00a0\u202f]\d{3}(?!\d))*")


def problems(source: str, translation: str) -> list[str]:
    """What looks wrong with the prose of one sentence."""
    before, after = _length(source), _length(translation)
    checks = {
        "far too short": after * _RATIO + _SLACK < before,
        "far too long": after > before * _RATIO + _SLACK,
        "looping": _loops(translation) and not _loops(source),
        "unchanged": source == translation and len(re.findall(r"[^\W\d_]{2,}", source)) >= 3,
    }
    found = [name for name, applies in checks.items() if applies]
    numbers = _NUMBER.findall(source)
    if not numbers or numbers == (others := _NUMBER.findall(translation)):
        return found
    written = {*map(_digits, others + re.findall(r"\d+", translation))}
    for number in numbers:
        groups = {*map(_digits, re.findall(r"\d+", number))}
        if _digits(number) not in written and not groups <= written:
            found.append(f"the number {number} is missing")
    return found


def _length(text: str) -> int:
    wide = sum(east_asian_width(each) == "W" for each in _MAYBE_WIDE.findall(text))
    return len(text) + (_WIDE_LETTERS - 1) * wide


def _loops(text: str) -> bool:
    words = text.split()
    if len(set(words)) > len(words) - 2:  # no word comes three times, so a loop is inside a word
        text = "\n".join(word for word in words if len(word) >= 8)
    return any(any(map(str.isalpha, match[1])) for match in _LOOP.finditer(text + " "))


def _digits(number: str) -> str:
    """Languages differ in their digits, and in how they group them."""
    return "".join(str(digit(each)) for each in number if each.isdecimal()).lstrip("0")
