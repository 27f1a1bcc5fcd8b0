"""Cuts a piece into sentences, and joins their translations as the target language does."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from unicodedata import category, east_asian_width

from smallforge.data.languages import language_of, script_of
from smallforge.documents.pieces import Kind, Languages, Part, has_prose, partners, text_of

_ENDED = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u2019\u00bb)\]\u300d]*$")
_STAND_IN = {Kind.WORD: "Word", Kind.WRAP: " ", Kind.OPEN: "", Kind.CLOSE: ""}
"""What the library reads for markup. It would take a single letter for an initial."""
_OPENERS = "\"'\u201c\u201e\u2018\u00ab\u300c\u300e([\uff08"
_QUOTES = re.compile(r"[\"\u201c-\u201e\u00ab\u00bb\u300c-\u300f]")
_SINGLE_QUOTES = re.compile(r"(?<!\w)['\u2018-\u201a]|['\u2018-\u201a](?!\w)")
_BRACKETS = re.compile(r"[()\[\]\uff08\uff09]")
_ENCLOSING = re.compile("|".join(each.pattern for each in (_QUOTES, _SINGLE_QUOTES, _BRACKETS)))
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
        sentences = [each for item in _items(stretch) for each in _split(item, code)]
        for number, sentence in enumerate(sentences, 1):
            before, core, after = trim(sentence)
            if len(sentences) > 1 and core:
                opening, core, closing = _without_loose_marks(core)
                before, after = before + opening, closing + after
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


def _items(parts: list[Part]) -> list[list[Part]]:
    """A row of badges or links, with no word between them, is no sentence. Each stands alone."""
    closes, cuts, at = partners(parts), [0], 0
    while at < len(parts):
        if at in closes and parts[closes[at]].text.lower().startswith(("]", "</a>")):
            cuts += [at, closes[at] + 1]
            at = closes[at]
        elif has_prose([parts[at]]):
            return [parts]
        at += 1
    return [parts[a:b] for a, b in pairwise([*cuts, len(parts)]) if a < b]


def _starts(text: str, code: str) -> list[int]:
    """Where each sentence but the first starts."""
    import sentencex

    def find(text: str) -> list[int]:
        found = [each["start_index"] for each in sentencex.get_sentence_boundaries(code, text)[1:]]
        # The library also cuts at "1..5", where no space follows the full stop.
        return [at for at in found if text[at - 1] not in ".!?" or text[at].isspace()]

    starts = set(find(text))
    # The library never cuts inside quotation marks or brackets, however long the speech.
    bare = _ENCLOSING.sub(" ", text)
    for letter in find(bare) if bare != text else ():
        end = letter
        while end and bare[end - 1].isspace():
            end -= 1
        gap = text[end:letter]
        # After a closing mark the sentence may go on, as in: the film "Why?" Tom made.
        is_closed = bool(gap[:1].strip()) and text[end - 1] not in ".\u3002"
        if not (is_closed or text[letter].islower() or starts.intersection(range(end, letter + 1))):
            starts.add(end + len(gap.rstrip(_OPENERS)))
    return sorted(starts)


def _without_loose_marks(parts: list[Part]) -> tuple[list[Part], list[Part], list[Part]]:
    """Sets aside a quotation mark or bracket at either end whose partner is in another sentence.
    A model would drop it, or add a partner."""
    prose = " ".join(part.text for part in parts if part.kind is Kind.PROSE)
    found = (marks.findall(prose) for marks in (_QUOTES, _SINGLE_QUOTES, _BRACKETS))
    if not (loose := "".join(each[0] for each in found if len(each) == 1)):
        return [], parts, []
    parts, opening, closing = list(parts), "", ""
    if parts[0].kind is Kind.PROSE:
        text = parts[0].text.lstrip(loose + " \u00a0")
        opening, parts[0] = parts[0].text.removesuffix(text), Part(Kind.PROSE, text)
    if parts[-1].kind is Kind.PROSE:
        text = parts[-1].text.rstrip(loose + " \u00a0")
        closing, parts[-1] = parts[-1].text.removeprefix(text), Part(Kind.PROSE, text)
    before, core, after = trim(merged(parts))
    return (
        merged([Part(Kind.PROSE, opening), *before]),
        core,
        merged([*after, Part(Kind.PROSE, closing)]),
    )


def _split(parts: list[Part], code: str) -> Iterator[list[Part]]:
    """The library sees the text as a reader does, without its tags."""
    seen = [_STAND_IN.get(part.kind, part.text) for part in parts]
    starts = _starts("".join(seen), code)[::-1]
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
