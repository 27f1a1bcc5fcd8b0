"""A program's message, with its placeholders, its columns and the key that selects it in a menu."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from smallforge.documents.formats.text import edges, wraps
from smallforge.documents.markup import Markup, Rule
from smallforge.documents.pieces import Kind, Part, Piece

_RULES: list[Rule] = [
    (Kind.FIXED, r"[ ]{2,}"),
    (Kind.WORD, r"`[^`'\s]{1,80}'"),
    # Sphinx's catalogues hold reStructuredText, with its roles, links and emphasis.
    (Kind.WORD, r"(?::[\w.+-]{1,30}){1,2}:`[^`]{1,500}`|`[^`]{1,500}`__?(?!\w)"),
    (Kind.OPEN, r"\*{1,2}"),
]
_SPACED_PRINTF: Rule = (Kind.WORD, r"% [\d.]*l{0,2}[dieEfgG]")
_ACCESS_KEY = re.compile(r"(?:(?<![\w&])|\b[A-Z][a-z]*)([_&])([A-Za-z])(?=[a-z]*(?![\w;]))")
_MOST_LABEL_WORDS = 8


@cache
def _markup(reserved: str) -> Markup:
    return Markup([*_RULES, _SPACED_PRINTF] if "%" in reserved else _RULES, reserved)


class Message:
    def __init__(self, text: str, flags: Sequence[str], line: int) -> None:
        formats = [flag for flag in flags if flag.endswith("-format") and flag[:3] != "no-"]
        braces = any(re.match("python-brace|csharp|java-format|perl-brace", f) for f in formats)
        escapes = {"{": "{{", "}": "}}"} if braces else {"%": "%%"} if formats else {}
        self.key = _ACCESS_KEY.search(text) if len(text.split()) <= _MOST_LABEL_WORDS else None
        if self.key and text.count(self.key[1]) == 1 and not re.search(r"[%{<$/]", text):
            text = text.replace(self.key[1], "")
        else:
            self.key = None
        lines = text.split("\n")
        cut, joined = [edges(each) for each in lines], _wraps(lines)
        gaps = [
            Part(Kind.WRAP if goes_on else Kind.FIXED, f"{a[2]}\n{b[0]}")
            for (a, b), goes_on in zip(pairwise(cut), joined, strict=True)
        ]
        parts = _markup("".join(escapes)).parts("\n".join(each[1] for each in cut), gaps)
        parts = [Part(Kind.FIXED, cut[0][0]), *parts, Part(Kind.FIXED, cut[-1][2])]
        self.piece = Piece(parts, line, escapes, spans_lines=False)

    def finished(self, translation: str) -> str:
        """Marks the same letter as the access key, or else adds it in brackets."""
        if not self.key:
            return translation
        mark, letter = self.key.groups()
        word_start, anywhere = (
            re.search(each, translation, re.IGNORECASE) for each in (rf"\b{letter}", letter)
        )
        if found := word_start or anywhere or re.search("[A-Za-z]", translation):
            return translation[: found.start()] + mark + translation[found.start() :]
        _, text, ending = edges(translation)
        return f"{translation.removesuffix(ending) or text}({mark}{letter.upper()}){ending}"


def _wraps(lines: list[str]) -> list[bool]:
    found: list[bool] = []
    start = 0
    for end, line in enumerate([*lines, ""]):
        if not line.strip():
            found += [*wraps(lines[start:end]), False, False] if end > start else [False]
            start = end + 1
    return found[: len(lines) - 1]
