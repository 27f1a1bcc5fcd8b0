"""SubRip and WebVTT subtitles. A sentence is translated whole, and shared out among its cues.

Subtitle libraries renumber cues and drop WebVTT's settings, names and notes when they write a
file, so the lines are sorted here into speech and the rest, which is copied.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

from smallforge.documents.formats.text import edges
from smallforge.documents.markup import Markup, Rule
from smallforge.documents.pieces import Block, Kind, Part, Piece, Source, verbatim
from smallforge.documents.sentences import ends_sentence
from smallforge.system.errors import InputError

_TIME = r"(?:(\d+):)?(\d+):(\d+)(?:[.,:](\d{1,3}))?"
_TIMING = re.compile(rf"\s*{_TIME}\s*--?>\s*{_TIME}")
_TURN = r"[-\u2010-\u2014]\s*|(?:>>|&gt;&gt;)\s*|<v[ .][^<>]*>|[A-Z][A-Z ]{1,20}:\s"
"""What starts another speaker's words."""
_RULES: list[Rule] = [
    (
        Kind.FIXED,
        rf"(?m:^(?:{_TURN}))|(?<=[>}}])- |\{{\\[^{{}}]*\}}|</v>|<[\d:.]+>|[\u266a\u266b\[\]]",
    ),
]
_SUBRIP_ESCAPES = {"<": "\u2039", ">": "\u203a", "{": "(", "}": ")"}
_WEBVTT_ESCAPES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_MARKUP = Markup(_RULES, "&")
_OPENING, _CLOSING = re.compile(r"(?:<[A-Za-z][^<>]*>)*"), re.compile(r"(?:</\w+>){0,9}$")
_DOTS_AFTER = re.compile(r"(?<=\w)(?:\.{3}|\u2026)$")
_DOTS_BEFORE = re.compile(r"(?:\.{3}|\u2026) ?(?=\w)")
_LONGEST_PAUSE, _MOST_LINES = 2.0, 8
"""A sentence does not go on after so many seconds of silence, or past so many lines."""


@dataclass
class _Line:
    number: int
    before: str
    """All that stands between the previous line of speech and this one."""
    text: str
    pause: float | None
    """The seconds since the previous cue, if this line starts a cue."""


def read_subrip(source: Source) -> Iterator[Block]:
    return _blocks(_speech(source, False), _SUBRIP_ESCAPES)


def read_webvtt(source: Source) -> Iterator[Block]:
    return _blocks(_speech(source, True), _WEBVTT_ESCAPES)


def check_subrip(source: Source) -> int:
    return max(line.number for line in _speech(source, False))


def check_webvtt(source: Source) -> int:
    return max(line.number for line in _speech(source, True))


def _speech(source: Source, is_webvtt: bool) -> Iterator[_Line]:
    """The last line has no text, and holds the rest of the file."""
    before: list[str] = []
    pause, ended, in_cue, number = None, None, False, 0
    for number, (line, following) in enumerate(pairwise(chain(source.lines, [""])), 1):
        indent, text, ending = edges(line)
        if timing := _TIMING.match(line):
            pause = _seconds(timing.groups()[:4]) - (ended or 0)
            ended, in_cue = _seconds(timing.groups()[4:]), True
        elif re.match(r"\d[\d:.,\s]*-->", text):
            example = "00:01:02,500 --> 00:01:04,000".replace(",", "." if is_webvtt else ",")
            raise InputError(
                f"{source.name}, line {number}: the times cannot be read. Write them as {example}."
            )
        elif is_webvtt and not line.strip("\r\n"):
            in_cue = False  # what follows is a note, a style or the name of a cue
        elif in_cue and text and not (text.isdigit() and _TIMING.match(following)):
            yield _Line(number, "".join(before) + indent, text, pause)
            before, pause = [ending], None
            continue
        before.append(line)
    rest = "".join(before)
    if ended is None and rest.strip() and not (is_webvtt and rest.startswith("WEBVTT")):
        raise InputError(f"{source.name} has no subtitles. If it is plain text, name it .txt.")
    yield _Line(number, rest, "", None)


def _seconds(time: tuple[str | None, ...]) -> float:
    hours, minutes, seconds, fraction = (each or "0" for each in time)
    return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")


def _blocks(lines: Iterator[_Line], escapes: dict[str, str]) -> Iterator[Block]:
    held: list[_Line] = []
    for line in lines:
        if held and not (line.text and _goes_on(held, line)):
            yield verbatim(held[0].before)
            yield Block([Piece(_parts(held), held[0].number, escapes)])
            held = []
        held.append(line)
    yield verbatim(held[0].before)


def _goes_on(held: list[_Line], line: _Line) -> bool:
    if line.pause is None:
        return True
    said, next_said = (re.sub(r"<[^<>]*>", "", each.text) for each in (held[-1], line))
    runs_on = not next_said[:1].isupper() or said.endswith(",") or said[-1:].islower()
    return (
        runs_on
        and (not ends_sentence(said) or bool(_trailing_dots(said, next_said)))
        and line.pause <= _LONGEST_PAUSE
        and len(held) < _MOST_LINES
        and len(_tags(held[-1].text, line.text)) != 1
    )


def _trailing_dots(text: str, following: str) -> list[str]:
    """Dots at the end of one line and at the start of the next say that the sentence goes on."""
    end, start = _DOTS_AFTER.search(text), _DOTS_BEFORE.match(following)
    return [end[0], start[0]] if end and start else []


def _tags(text: str, following: str) -> list[str]:
    """The tags that end one line and start the next. Two items mean that the style goes on."""
    closing, opening = _CLOSING.search(text), _OPENING.match(following)
    assert closing and opening
    names = [sorted(re.findall(r"</?(\w+)", each[0])) for each in (closing, opening)]
    if names[0] == names[1] and opening[0] != following and closing[0] != text:
        return [closing[0], opening[0]]
    return [closing[0] + opening[0]]


def _parts(lines: list[_Line]) -> list[Part]:
    texts, gaps = [lines[0].text], []
    for line in lines[1:]:
        tags = _tags(texts[-1], line.text)
        closing, opening = tags if len(tags) == 2 else ("", "")
        turns = re.match(rf"(?:<\w+>)*(?:{_TURN})", line.text)
        if turns:
            closing = opening = ""
        elif dots := _trailing_dots(
            texts[-1].removesuffix(closing), line.text.removeprefix(opening)
        ):
            closing, opening = dots[0] + closing, opening + dots[1]
        texts[-1] = texts[-1].removesuffix(closing)
        texts.append(line.text.removeprefix(opening))
        gaps.append(Part(Kind.FIXED if turns else Kind.WRAP, closing + line.before + opening))
    return _MARKUP.parts("\n".join(texts), gaps)
