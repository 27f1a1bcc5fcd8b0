"""Takes the line breaks out of a sentence, and puts them back into its translation."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smallforge.documents.pieces import Kind, Part, text_of
from smallforge.documents.sentences import is_wide, merged

_SYNTAX = re.compile(r"[-+#>=|<:~]|\d+[.)](?!\d)|[*_]+(?:\s|$)|```|\[[^\]]*\]:")
"""What would start a list, a heading or the like at the start of a line."""
_BREAK = re.compile(r"(?<! ) (?! )|(?<=\S)(?=\w)")
_PAUSES = ",;:\u3001\uff0c"
_PAUSE_BONUS = 0.15
"""How far a break that followed a comma may move to follow one again, as a share of the text."""
_NEAR = 40
_MOST_PLACES = 400
"""A line is sought among so many words, which keeps an endless sentence cheap."""


class _Place(NamedTuple):
    start: int
    end: int
    is_tagged: bool


def unwrapped(parts: Sequence[Part]) -> list[Part]:
    def space(at: int) -> Part:
        around = text_of(parts[at - 1 : at])[-1:] + text_of(parts[at + 1 : at + 2])[:1]
        return Part(Kind.PROSE, "" if all(map(is_wide, around)) else " ")

    return merged([space(at) if p.kind is Kind.WRAP else p for at, p in enumerate(parts)])


def wrapped(translation: Sequence[Part], source: Sequence[Part]) -> str | None:
    """Each line gets the share of the translation that it had of the source. The result is None
    if the translation has too few words to fill the lines."""
    text = text_of(translation)
    if not any(part.kind is Kind.WRAP for part in source):
        return text
    total = len(text_of(unwrapped(source)))
    wraps, at, depth, was_tagged = [], 0, 0, False
    for number, part in enumerate(source):
        depth += (part.kind is Kind.OPEN) - (part.kind is Kind.CLOSE)
        if part.kind is Kind.WRAP:
            wraps.append((part.text, at / total, source[number - 1].text[-1] in _PAUSES))
            was_tagged |= depth > 0
        at += 1 if part.kind is Kind.WRAP else len(part.text)
    # A break may be the end of a subtitle, which no pair of tags may newly cross.
    places = [place for place in _places(translation, text) if was_tagged or not place.is_tagged]
    if len(places) < len(wraps):
        return None
    lines, done, first = [], 0, 0
    for number, (gap, share, paused) in enumerate(wraps):
        free = range(first, min(len(places) - len(wraps) + number + 1, first + _MOST_PLACES))
        costs = {
            index: abs(places[index].start / len(text) - share)
            - _PAUSE_BONUS / len(wraps) * (paused and text[places[index].start - 1] in _PAUSES)
            for index in free
        }
        best = min(costs, key=costs.__getitem__)
        lines += [text[done : places[best].start], gap]
        done, first = places[best].end, best + 1
    return "".join(lines) + text[done:]


def _places(parts: Sequence[Part], text: str) -> Iterator[_Place]:
    at = depth = 0
    for part in parts:
        depth += (part.kind is Kind.OPEN) - (part.kind is Kind.CLOSE)
        for match in _BREAK.finditer(part.text) if part.kind is Kind.PROSE else ():
            start, end = at + match.start(), at + match.end()
            between_words = match[0] or (is_wide(text[start - 1]) and is_wide(text[end]))
            inside = start > 0 and end < len(text)
            if between_words and inside and not _SYNTAX.match(text, end, end + _NEAR):
                yield _Place(start, end, depth > 0)
        at += len(part.text)
