"""Finds the placeholders, tags, addresses and code in a text, which must come through intact."""

import re
from collections.abc import Iterable, Iterator, Sequence

from smallforge.documents.pieces import Kind, Part

Rule = tuple[Kind, str]
"""A pattern and what it finds. A match of `OPEN` or `CLOSE` is either, as its place decides."""

_PRINTF = (
    r"%(?:\d+\$|\([\w.-]+\))?(?:[-+#0']|I(?=[diu]))*(?:\d+|\*(?:\d+\$)?)?(?:\.(?:\d+|\*(?:\d+\$)?)?)?"
    r"(?:<PRI\w+>|(?:hh|ll|I64|I32|[hlLjzt])?[A-Za-z@])"
)
_BRACES = r"[$%#]?\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,200}\}){0,200}\}){0,200}\}"
_TAIL = r"(?:[^\s<>()\[\]`\"*|]|\([^\s<>()]{0,200}\))*(?<![.,;:!?'_~\u201d\u3002])"
_ATTRIBUTES = r"""(?:[\s.=](?:[^<>"']|"[^"<]*"|'[^'<]*'){0,2000})?"""
_BLOCK_TAGS = "br|hr|p|div|h[1-6]|[uod]l|li|d[dt]|table|t[rdh]|thead|tbody|details|summary|center"
_SYMBOLS = "\u2190-\u2bff\U0001f000-\U0001faff"
_NO_LETTER = r"(?<![\u00c0-\u1fff])"
"""Not after an accent or a letter of another alphabet. Chinese sets no space before code."""
RULES: list[Rule] = [
    (Kind.WORD, r"\x1b\[[\d;]*[A-Za-z]"),
    (Kind.FIXED, r"[ ]*\t[ \t]*|[ ]{3,}|[\r\v\f\x1c-\x1e\x85\u2028\u2029]"),
    (Kind.FIXED, r"\A[ \t]*(?:[-*+\u2022]|\d{1,3}[.)])[ \t]+"),
    (Kind.FIXED, rf"<!--[\s\S]{{0,5000}}?-->|(?i:</?(?:{_BLOCK_TAGS}){_ATTRIBUTES}/?>)"),
    (Kind.WORD, r"(?<!`)(?P<ticks>`+)(?!`)[\s\S]{1,2000}?(?<!`)(?P=ticks)(?!`)"),
    (Kind.WORD, rf"<(?P<code>code|kbd|samp|tt|var){_ATTRIBUTES}>[\s\S]{{0,2000}}?</(?P=code)>"),
    (Kind.WORD, r"<[^\s<>]{1,2000}?(?:://|@)[^\s<>]{1,2000}>|&(?:\w{2,30}|#\w{1,8});"),
    (Kind.OPEN, rf"</?[A-Za-z0-9][\w:-]{{0,60}}{_ATTRIBUTES}/?>"),
    (Kind.WORD, rf"(?<![A-Za-z0-9])(?:[a-z][a-z0-9+]{{1,15}}://|www\.|mailto:){_TAIL}"),
    (Kind.WORD, r"(?a:(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+)"),
    (Kind.WORD, r"(?a:(?<![\w@])@[\w-]+(?:/[\w-]+)*)(?![^\W\d])|<[-=]{1,9}>?|[-=]{1,9}>"),
    (Kind.WORD, rf"%%|{_PRINTF}|%L?\d+|{_BRACES}|\$[A-Za-z_]\w*|\$\(\w+\)"),
    (Kind.WORD, rf"{_NO_LETTER}(?a:(?<![\w-])--?[A-Za-z][\w-]*(?:\[?=[\w-]+\]?)?)(?![^\W\d])"),
    (
        Kind.WORD,
        rf"{_NO_LETTER}(?a:(?<![\w/.~<])(?:~|\.\.?)?/[\w.-]+(?:/[\w.-]*)*(?<!\.))(?![^\W\d])",
    ),
    (Kind.WORD, r"(?a:\b[A-Za-z0-9]+(?:_+[A-Za-z0-9]+)+(?:\.[a-z]\w*)*(?:\(\))?|\b\w+\(\))"),
    (Kind.WORD, r"(?a:(?<![\w/-])[\w/-]{2,}(?:\.[a-z][a-z0-9]+)+\b)"),
    (Kind.WORD, rf"[{_SYMBOLS}][{_SYMBOLS}\ufe0f\u200d]*|[\x00-\x08\x0e-\x1b]|\\\w+|[<>{{}}\\`]"),
]
"""What is kept in every format. The first rule that matches at a place wins."""
_ORDERED = re.compile(r"%(?!\d+\$|\(|%|L?\d+(?![\d.]*[A-Za-z]))|\{(?:[:!][^{}]*)?\}")
_PLAIN_WORDS = r"(?:[^\W\d_]{0,40}+,? (?![ \t]))++"
"""No rule starts inside these, so the search skips them."""
_TAG = re.compile(r"<(/?)([\w:-]+)")


class Markup:
    """Cuts a text into its parts, by a format's own rules and then those of every format.

    Each character in `reserved` is kept wherever it stands, so that the prose holds none.
    """

    def __init__(self, rules: Sequence[Rule] = (), reserved: Iterable[str] = "") -> None:
        every = [*rules, *RULES, *((Kind.WORD, re.escape(each)) for each in reserved)]
        every += [(Kind.WRAP, r"\n"), (Kind.PROSE, _PLAIN_WORDS)]
        self._kinds = {f"rule{number}": kind for number, (kind, _) in enumerate(every)}
        self._pattern = re.compile(
            "|".join(f"(?P<rule{number}>{rule})" for number, (_, rule) in enumerate(every))
        )

    def parts(self, text: str, gaps: Iterable[Part] = ()) -> list[Part]:
        """`gaps` are what each newline of `text` stands for in the file."""
        parts: list[Part] = []
        opened: list[tuple[str, int]] = []
        remaining, done = iter(gaps), 0
        for match in self._pattern.finditer(text):
            if (kind := self._kinds[match.lastgroup or ""]) is Kind.PROSE:
                continue
            if match.start() > done:
                parts.append(Part(Kind.PROSE, text[done : match.start()]))
            done = match.end()
            if kind is Kind.WRAP:
                parts.append(_next_gap(remaining))
                continue
            if kind in (Kind.OPEN, Kind.CLOSE):
                kind = _pair(match, parts, opened)
            parts.append(Part(kind, re.sub("\n", lambda _: _next_gap(remaining).text, match[0])))
        return [*parts, Part(Kind.PROSE, text[done:])] if done < len(text) else parts


def _next_gap(gaps: Iterator[Part]) -> Part:
    return next(gaps, Part(Kind.FIXED, "\n"))


def _pair(match: re.Match[str], parts: list[Part], opened: list[tuple[str, int]]) -> Kind:
    """A tag is a word, such as `<file>` in a usage message, until its partner is found."""
    text = match[0]
    if tag := _TAG.match(text):
        name, opens, closes = tag[2].lower(), not tag[1] and text[-2] != "/", bool(tag[1])
    elif text[0] in "![]":
        name, opens, closes = "link", text[0] != "]", text[0] == "]"
    else:  # emphasis opens before a word and closes after one
        before = match.string[max(match.start() - 1, 0) : match.start()]
        after = match.string[match.end() : match.end() + 1]
        name, opens, closes = text, bool(after.strip()), bool(before.strip())
    for depth in range(len(opened) - 1, max(len(opened) - 20, -1), -1) if closes else ():
        if opened[depth][0] == name:
            at = opened[depth][1]
            parts[at] = Part(Kind.OPEN, parts[at].text)
            del opened[depth:]
            return Kind.CLOSE
    if opens:
        opened.append((name, len(parts)))
    return Kind.WORD


def is_ordered(word: str) -> bool:
    """Whether a program fills it in by its position, as it does `%s` and `{}`."""
    return bool(_ORDERED.search(word))


PLAIN = Markup()
