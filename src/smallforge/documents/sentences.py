"""Cuts a piece into sentences, and joins their translations as the target language does."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from unicodedata import category, east_asian_width

from smallforge.data.languages import language_of, script_of
from smallforge.documents.pieces import Kind, Languages, Part, has_prose, partners, text_of

_ENDED = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u2019\u00bb)\]\u300d]*$")
_STAND_IN = {Kind.WORD: "X", Kind.WRAP: " ", Kind.OPEN: "", Kind.CLOSE: ""}
_LABEL = re.compile(r"\s*:\s+")
_CORE, _EDGE = re.compile(r"[^\s:](?:.*[^\s:])?", re.DOTALL), re.compile(r"\s+|:")


def ends_sentence(text: str) -> bool:
    return bool(_ENDED.search(text.rstrip()[-8:]))


def is_wide(character: str) -> bool:
    """Whether it is Chinese or Japanese, which are written without spaces. Korean has them."""
    is_korean = "\uac00" <= character <= "\ud7a3"
    return east_asian_width(character) in "WF" and category(character) != "So" and not is_korean


@lru_cache(64)
def _code_and_spacing(language: str | None) -> tuple[str, bool | None]:
    found = language_of(language or "")
    if not (language and found and found.language):
        return "en", None
    return found.language, script_of(language) not in ("Hans", "Hant", "Hani", "Jpan")


def segments(parts: Sequence[Part], languages: Languages) -> Iterator[list[Part]]:
    """Each sentence, and what stands between two of them, which has no prose."""
    code, spaced = _code_and_spacing(languages.source)[0], _code_and_spacing(languages.target)[1]
    for fixed, group in groupby(parts, lambda part: part.kind is Kind.FIXED):
        stretch = list(group)
        if fixed or not has_prose(stretch):
            yield stretch
            continue
        sentences = list(_split(stretch, code))
        for number, sentence in enumerate(sentences, 1):
            before, core, after = trim(sentence)
            if number < len(sentences) and core and spaced is not None:
                after = _joint(core[-1].text, after, spaced)
            yield from filter(None, (before, core, after))


def _joint(sentence: str, after: list[Part], spaced: bool) -> list[Part]:
    was_spaced = not is_wide(sentence[-1])
    if was_spaced and not spaced:
        return [part for part in after if part.kind is not Kind.PROSE or part.text.strip()]
    if spaced and not was_spaced and not text_of(after)[-1:].isspace():
        return [*after, Part(Kind.PROSE, " ")]
    return after


def _split(parts: list[Part], code: str) -> Iterator[list[Part]]:
    """The library sees the text as a reader does, without its tags."""
    import sentencex

    seen = [_STAND_IN.get(part.kind, part.text) for part in parts]
    text = "".join(seen)
    found = [each["start_index"] for each in sentencex.get_sentence_boundaries(code, text)[1:]]
    # The library also cuts at "1..5", where no space follows the full stop.
    starts = [at for at in reversed(found) if text[at - 1] not in ".!?" or text[at].isspace()]
    sentence: list[Part] = []
    at = 0
    for part, shown in zip(parts, seen, strict=True):
        done = 0
        while starts and part.kind is not Kind.CLOSE and starts[-1] < at + max(len(shown), 1):
            cut = max(starts.pop() - at, 0)
            yield [*sentence, Part(part.kind, part.text[done:cut])] if cut > done else sentence
            sentence, done = [], cut
        sentence.append(Part(part.kind, part.text[done:]))
        at += len(shown)
    yield sentence


def trim(parts: Sequence[Part]) -> tuple[list[Part], list[Part], list[Part]]:
    """Sets aside what the model need not see: the spaces and tags around a sentence, and a
    placeholder that a colon sets apart, as in `%s: cannot open: %m`."""
    if not has_prose(parts):
        return list(parts), [], []
    parts = [each for part in parts for each in _without_edges(part)]
    closes = partners(parts)
    opens = {end: start for start, end in closes.items()}
    first, last = 0, len(parts) - 1
    while True:
        head, tail = parts[first], parts[last]
        if _is_space(head) or (head.kind in _TAGS and closes.get(first, last) >= last):
            first += 1
        elif _is_space(tail) or (tail.kind in _TAGS and opens.get(last, -1) < first):
            last -= 1
        elif head.kind is Kind.WORD and _LABEL.fullmatch(text_of(parts[first + 1 : first + 3])):
            first += 3
        elif (
            tail.kind is Kind.WORD
            and last - 2 > first
            and _LABEL.fullmatch(text_of(parts[last - 2 : last]))
        ):
            last -= 3
        else:
            return parts[:first], merged(parts[first : last + 1]), parts[last + 1 :]


_TAGS = (Kind.OPEN, Kind.CLOSE)


def _is_space(part: Part) -> bool:
    return part.kind is Kind.WRAP or (part.kind is Kind.PROSE and part.text.isspace())


def _without_edges(part: Part) -> list[Part]:
    """The spaces and colons at either end become parts of their own."""
    if part.kind is not Kind.PROSE:
        return [part]
    if not (core := _CORE.search(part.text)):
        texts = _EDGE.findall(part.text)
    else:
        before, after = part.text[: core.start()], part.text[core.end() :]
        texts = [*_EDGE.findall(before), core[0], *_EDGE.findall(after)]
    return [Part(Kind.PROSE, text) for text in texts]


def merged(parts: Sequence[Part]) -> list[Part]:
    """Neighbouring prose as one part."""
    if len(parts) == 1 and parts[0].text:
        return [parts[0]]
    found: list[Part] = []
    for is_prose, group in groupby(parts, lambda part: part.kind is Kind.PROSE):
        some = list(group)
        found += [Part(Kind.PROSE, text_of(some))] if is_prose and some[1:] else some
    return [part for part in found if part.text]
