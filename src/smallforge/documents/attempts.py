"""The ways to get a sentence through a model with its markup intact, from best to safest.

A model cannot be trusted to copy `{name}` or `<i>`, and its tokenizer may not even spell them. It
is shown a short stand-in for each, and brackets for a pair of tags. Its translation is accepted
only if each of those comes back exactly once. The last ways show it nothing but prose, and so work
with any model.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, groupby
from typing import NamedTuple

from smallforge.documents.markup import is_ordered
from smallforge.documents.pieces import Kind, Part, has_prose, partners, text_of
from smallforge.documents.sentences import merged, trim

Ask = Callable[[str], str]
"""Gives the model's translation of a text."""
_QUOTES = '"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d'
_BRACKETS = {"[]": "[]\u3010\u3011", '""': _QUOTES, "()": "()\uff08\uff09"}
"""The brackets that the model is shown, and the characters that it may write for them."""
_MOST_PARTS = 100
"""No model would carry more stand-ins through one sentence."""
_FRAGMENT = re.compile(r"(\W*)(.*\w[^\s!-/:-@\[-`{-~]*)(.*)", re.DOTALL)


class Lost(Exception):
    """The model dropped, repeated or reordered something that has to be kept."""


class Attempt(NamedTuple):
    run: Callable[[Sequence[Part], Ask], list[Part]]
    is_whole: bool
    """Whether the model reads the sentence in one piece."""
    joins_lines: bool = True


def _with_stand_ins(
    parts: Sequence[Part], ask: Ask, name: Callable[[int], str], brackets: Sequence[str]
) -> list[Part]:
    """A pair of tags that gets no brackets is translated apart, and stands in as one word."""
    if len(parts) == 1 and parts[0].kind is Kind.PROSE:
        return [Part(Kind.PROSE, ask(parts[0].text))]
    if len(parts) > _MOST_PARTS:
        raise Lost
    parts = _joined_words(parts)
    prose = text_of(part for part in parts if part.kind is Kind.PROSE)
    names = (each for each in map(name, count(1)) if each not in prose)
    free = [pair for pair in brackets if not set(_BRACKETS[pair]) & set(prose)]
    closes, shown, at = partners(parts), "", 0
    words: dict[str, list[Part]] = {}
    tags: dict[str, tuple[Part, Part]] = {}
    closing: dict[int, str] = {}
    while at < len(parts):
        part, end = parts[at], closes.get(at, at)
        if part.kind is Kind.PROSE or at in closing:
            shown += closing.get(at, part.text)
        elif part.kind is not Kind.WORD and at not in closes:
            raise Lost  # its partner is in another sentence, so it has to stay in its place
        elif at in closes and free:
            pair = free.pop(0)
            tags[_BRACKETS[pair]], closing[end] = (part, parts[end]), pair[1]
            shown += pair[0]
        else:
            shown += (stand_in := next(names))
            words[stand_in] = around(parts[at : end + 1], ask)
            at = end
        at += 1
    if len(words) == 1 and shown in words:
        return words[shown]
    answer = ask(shown)
    if any(len(re.findall(rf"{w}\d", answer)) > len(re.findall(rf"{w}\d", shown)) for w in words):
        raise Lost  # X1 came back as X11
    found = _restored(answer, words, tags)
    if _ordered(found) != _ordered(parts):
        raise Lost
    return found


def _restored(
    text: str, words: dict[str, list[Part]], tags: dict[str, tuple[Part, Part]]
) -> list[Part]:
    if not (words or tags):
        return [Part(Kind.PROSE, text)]
    patterns = [*sorted(words, key=len, reverse=True), *(f"[{re.escape(t)}]" for t in tags)]
    split = re.split(f"({'|'.join(patterns)})", text)
    words, tags, opened, found = dict(words), dict(tags), list[str](), list[Part]()
    for at in range(2, len(split), 2):
        before, mark = split[at - 2], split[at - 1]
        pair = next((each for each in tags if mark in each), None)
        if mark in words:
            found += [Part(Kind.PROSE, before), *words.pop(mark)]
        elif pair and pair not in opened:
            found += [Part(Kind.PROSE, before), tags[pair][0]]
            split[at] = split[at].lstrip()
            opened.append(pair)
        elif pair and pair == opened.pop() and (before.strip() or found[-1].kind is not Kind.OPEN):
            found += [Part(Kind.PROSE, before.rstrip()), tags.pop(pair)[1]]
        else:
            raise Lost
    if words or tags:
        raise Lost
    return merged([*found, Part(Kind.PROSE, split[-1])])


def _ordered(parts: Sequence[Part]) -> list[str]:
    return [part.text for part in parts if part.kind is not Kind.PROSE and is_ordered(part.text)]


def _joined_words(parts: Sequence[Part]) -> list[Part]:
    """Fewer stand-ins are lost less often. `%s/%s` becomes one word, and so does a link whose
    text is code. A tag takes in the spaces on its inner side, which brackets would lose."""
    found: list[Part] = []
    opened: list[int] = []
    for part in parts:
        if part.kind is Kind.CLOSE and opened:
            start = opened.pop()
            if not has_prose(found[start:]):
                part = Part(Kind.WORD, text_of([*found[start:], part]))
                del found[start:]
            else:
                head, tail = found[start + 1].text, found[-1].text
                if found[start + 1].kind is Kind.PROSE and (space := head[: -len(head.lstrip())]):
                    found[start] = Part(Kind.OPEN, found[start].text + space)
                    found[start + 1] = Part(Kind.PROSE, head.lstrip())
                if found[-1].kind is Kind.PROSE:
                    part = Part(Kind.CLOSE, tail[len(tail.rstrip()) :] + part.text)
                    found[-1] = Part(Kind.PROSE, found[-1].text.rstrip())
        elif part.kind is Kind.OPEN:
            opened.append(len(found))
        if part.kind is Kind.WORD:
            kinds = [each.kind for each in found[-2:]]
            glued = kinds == [Kind.WORD, Kind.PROSE] and re.fullmatch(r"[^\w\s]+", found[-1].text)
            if back := 1 if kinds[-1:] == [Kind.WORD] else 2 if glued else 0:
                part = Part(Kind.WORD, text_of([*found[-back:], part]))
                del found[-back:]
        found.append(part)
    return found


def around(parts: Sequence[Part], ask: Ask) -> list[Part]:
    """Translates the prose between the markup, which stays exactly where it was."""
    return [
        Part(Kind.PROSE, _fragment(part.text, ask)) if has_prose([part]) else part for part in parts
    ]


def _fragment(text: str, ask: Ask) -> str:
    """A model takes a fragment for a sentence, and may give it a full stop."""
    match = _FRAGMENT.match(text)
    assert match
    return match[1] + (ask(match[2]).rstrip(".\u3002") or match[2]) + match[3]


def _between_loose_tags(parts: Sequence[Part], ask: Ask) -> list[Part]:
    """Cuts only at the tags whose partners are in other sentences."""
    closes = partners(parts)
    paired = {*closes, *closes.values()}

    def is_loose(at: int) -> bool:
        return parts[at].kind in (Kind.OPEN, Kind.CLOSE) and at not in paired

    found: list[Part] = []
    for _, group in groupby(range(len(parts)), is_loose):
        before, core, after = trim([parts[at] for at in group])
        found += [*before, *(core and _with_stand_ins(core, ask, _lettered, ())), *after]
    return found


def _lettered(number: int) -> str:
    return f"X{number}"


def _numbered(number: int) -> str:
    return str(700 + 11 * number)


WHOLE = [
    Attempt(partial(_with_stand_ins, name=_lettered, brackets=("[]", '""', "()")), True),
    Attempt(partial(_with_stand_ins, name=_numbered, brackets=('""', "[]", "()")), True),
    Attempt(_between_loose_tags, False),
]
SAFE = [Attempt(around, False), Attempt(around, False, joins_lines=False)]
"""The very last cannot fail."""


def questions(attempt: Attempt, parts: Sequence[Part]) -> list[str]:
    """The texts that an attempt will ask for, so that they can be translated in a batch."""
    asked: list[str] = []

    def note(text: str) -> str:
        asked.append(text)
        return text

    with suppress(Lost):
        attempt.run(parts, note)
    return asked
