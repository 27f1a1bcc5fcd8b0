"""What a document format gives to the translator, and how it takes the translations back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    PROSE = auto()
    """The only kind that is translated."""
    WORD = auto()
    """A placeholder, an address or code. It moves within its sentence as a word does."""
    OPEN = auto()
    CLOSE = auto()
    """The two ends of emphasis, a link or a pair of tags."""
    WRAP = auto()
    """Layout that stands for a space, such as a line break. A sentence goes on after it."""
    FIXED = auto()
    """Structure that stays where it is. No sentence crosses it."""


class Part(NamedTuple):
    kind: Kind
    text: str


@dataclass(frozen=True)
class Piece:
    """A stretch of a document, such as a paragraph or a message. Its parts add up to its text."""

    parts: Sequence[Part]
    line: int
    """The line of the file on which it starts."""
    escapes: Mapping[str, str] = field(default_factory=dict)
    """How to spell each character that would be markup if the model wrote it."""
    is_intact: Callable[[str], bool] | None = None
    """The format's own check of a translation."""
    spans_lines: bool = True
    """Whether a line break in the text is one in the file too."""
    may_be_empty: bool = False
    """Whether an empty translation is taken. An empty heading or cue would break a document."""


class Block(NamedTuple):
    """A format is a function that yields the blocks of a file, in order."""

    pieces: Sequence[Piece]
    write: Callable[[list[str]], str] = "".join
    """Gives this stretch of the new file, from the translation of each piece."""

    @property
    def size(self) -> int:
        return sum(len(part.text) for piece in self.pieces for part in piece.parts)


class Languages(NamedTuple):
    source: str | None = None
    target: str | None = None


class Source(NamedTuple):
    lines: Iterable[str]
    """Each with its line ending."""
    name: str
    languages: Languages


def verbatim(text: str) -> Block:
    return Block((), lambda _: text)


def text_of(parts: Iterable[Part]) -> str:
    return "".join([part.text for part in parts])


def has_prose(parts: Iterable[Part]) -> bool:
    return any(part.kind is Kind.PROSE and any(map(str.isalpha, part.text)) for part in parts)


def partners(parts: Sequence[Part]) -> dict[int, int]:
    """The position of the closing tag, by that of each opening tag that has one."""
    found, opened = {}, []
    for at, part in enumerate(parts):
        if part.kind is Kind.OPEN:
            opened.append(at)
        elif part.kind is Kind.CLOSE and opened:
            found[opened.pop()] = at
    return found
