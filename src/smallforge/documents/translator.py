"""Translates the pieces of a document in batches, and keeps count of what went wrong."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from smallforge.documents.attempts import SAFE, WHOLE, Attempt, Lost, questions
from smallforge.documents.markup import PLAIN
from smallforge.documents.pieces import Block, Kind, Languages, Part, Piece, has_prose, text_of
from smallforge.documents.sentences import segments
from smallforge.documents.suspects import problems
from smallforge.documents.wrapping import unwrapped, wrapped
from smallforge.system.console import log

Model = Callable[[list[str], list[int]], list[str]]
"""Translates each text. The numbers are their lines, for its warnings."""
MAX_LISTED = 1000
_SHOWN = 20
_BATCH_CHARACTERS = 100_000
_MARKUP = (Kind.WORD, Kind.OPEN, Kind.CLOSE)


@dataclass(frozen=True)
class Suspect:
    line: int
    problem: str


@dataclass
class TranslationReport:
    """What happened while a text was translated. `Run.translate_file` returns one."""

    sentences: int = 0
    """This many sentences were translated."""
    protected: int = 0
    """The placeholders, tags, addresses and code that were kept from the model."""
    fallbacks: int = 0
    """The sentences that had to be translated in parts, around their markup."""
    fallback_lines: list[int] = field(default_factory=list)
    """These lines hold the sentences that were translated in parts."""
    suspect_count: int = 0
    """This many translations look wrong."""
    suspects: list[Suspect] = field(default_factory=list)
    """Each translation that looks wrong has a `line` and a `problem`. Both lists end after 1,000
    entries."""

    def warn(self) -> None:
        """Log a warning about the sentences that were translated in parts or look wrong.

        Returns:
            Nothing.

        Example:
            translator = smallforge.load("runs/en-de").translator()
            translator.lines(["Good morning."])
            translator.report.warn()
        """
        if self.fallbacks:
            lines = sorted(set(self.fallback_lines))
            log.warning(
                "%s of %s sentences were translated in parts to keep their markup, and may read "
                "badly: line %s%s.",
                *(f"{self.fallbacks:,}", f"{self.sentences:,}"),
                *(", ".join(map(str, lines[:_SHOWN])), " and more" * (len(lines) > _SHOWN)),
            )
        for each in dict.fromkeys(self.suspects[:_SHOWN]):
            log.warning("Line %d looks wrong: %s.", each.line, each.problem)
        if self.suspect_count > _SHOWN:
            more = self.suspect_count - _SHOWN
            log.warning("%d more sentences look wrong. --json lists up to %d.", more, MAX_LISTED)


@dataclass
class _Segment:
    """A sentence, or what stands between two."""

    parts: list[Part]
    piece: Piece
    line: int
    text: str
    in_parts: bool = False
    problems: list[str] = field(default_factory=list)


class DocumentTranslator:
    def __init__(self, model: Model, languages: Languages) -> None:
        self.model, self.languages, self.report = model, languages, TranslationReport()

    def stream(self, blocks: Iterable[Block], at_once: int = 512) -> Iterator[str]:
        """The new document, a stretch at a time. Only `at_once` blocks are held in memory."""
        held: list[Block] = []
        size = 0
        for block in blocks:
            held.append(block)
            size += block.size
            if len(held) >= at_once or size >= _BATCH_CHARACTERS:
                yield self._written(held)
                held, size = [], 0
        yield self._written(held)

    def _written(self, blocks: list[Block]) -> str:
        found = iter(self.translate([piece for block in blocks for piece in block.pieces]))
        return "".join(block.write([next(found) for _ in block.pieces]) for block in blocks)

    def lines(self, lines: Iterable[str], first_number: int = 1) -> list[str]:
        """Translate each line, and add what looks wrong to `report`.

        Args:
            lines: The lines to translate.
            first_number: The number that the report gives to the first line.

        Returns:
            A translation for each line, without the spaces around it.

        Example:
            translator = smallforge.load("runs/en-de").translator()
            print(translator.lines(["Good morning."]))
        """
        texts = (" ".join(line.splitlines()).strip() for line in lines)
        numbered = enumerate(texts, first_number)
        return self.translate([Piece(PLAIN.parts(t), n, may_be_empty=True) for n, t in numbered])

    def translate(self, pieces: Sequence[Piece]) -> list[str]:
        cut = [list(self._segments(piece)) for piece in pieces]
        known: dict[str, str] = {}
        self._settle([each for some in cut for each in some], [*WHOLE, *SAFE], known)
        for sentence, following in (pair for some in cut for pair in pairwise(some)):
            if following.text.startswith(":") and not text_of(sentence.parts).endswith("."):
                sentence.text = sentence.text.removesuffix(".")  # the model never saw the colon
        broken = [some for some in cut if not _is_intact(some)]
        marked = [each for some in broken for each in some if len(each.parts) > 1]
        self._settle(marked, SAFE, known)
        for some in broken:
            if not _is_intact(some):
                for each in some:
                    each.text = text_of(each.parts)
                    each.problems = ["left as it was, since its translation broke the markup"]
        for each in (each for some in cut for each in some if has_prose(each.parts)):
            self._count(each)
        return ["".join(each.text for each in some) for some in cut]

    def _segments(self, piece: Piece) -> Iterator[_Segment]:
        line = piece.line
        self.report.protected += sum(part.kind in _MARKUP for part in piece.parts)
        for parts in segments(piece.parts, self.languages):
            text = text_of(parts)
            yield _Segment(parts, piece, line, text)
            line += len(re.findall(r"\r\n?|\n", text)) if piece.spans_lines else 0

    def _settle(self, some: list[_Segment], attempts: list[Attempt], known: dict[str, str]) -> None:
        """Each attempt is one batch, of the sentences that no earlier attempt got through."""
        waiting = [each for each in some if has_prose(each.parts)]
        for attempt in attempts:
            shown = [unwrapped(s.parts) if attempt.joins_lines else s.parts for s in waiting]
            new: dict[str, int] = {}
            for each, parts in zip(waiting, shown, strict=True):
                for text in questions(attempt, parts):
                    if text not in known:
                        new.setdefault(text, each.line)
            if new:
                known |= zip(new, self.model(list(new), list(new.values())), strict=True)
            tried = zip(waiting, shown, strict=True)
            waiting = [each for each, parts in tried if not _finish(each, parts, attempt, known)]

    def _count(self, sentence: _Segment) -> None:
        report = self.report
        report.sentences += 1
        report.fallbacks += sentence.in_parts
        report.suspect_count += bool(sentence.problems)
        if sentence.in_parts and len(report.fallback_lines) < MAX_LISTED:
            report.fallback_lines.append(sentence.line)
        if sentence.problems and len(report.suspects) < MAX_LISTED:
            report.suspects.append(Suspect(sentence.line, ", ".join(sentence.problems)))


def _finish(sentence: _Segment, shown: list[Part], attempt: Attempt, known: dict[str, str]) -> bool:
    asked: list[str] = []

    def ask(text: str) -> str:
        asked.append(text)
        is_bare = sentence.piece.may_be_empty and len(shown) == 1
        return known[text] if known[text].strip() or is_bare else text

    try:
        found = attempt.run(shown, ask)
    except Lost:
        return False
    escapes = str.maketrans(dict(sentence.piece.escapes))
    safe = [Part(p.kind, p.text.translate(escapes)) if p.kind is Kind.PROSE else p for p in found]
    if text_of(found) == text_of(shown):
        text: str | None = text_of(sentence.parts)
    else:
        text = wrapped(safe, sentence.parts) if attempt.joins_lines else text_of(safe)
    if text is None:
        return False
    sentence.text, sentence.in_parts = text, not attempt.is_whole or len(asked) > 1
    sentence.problems = problems(_prose(shown), _prose(found))
    if not all(known[each].strip() for each in asked):
        sentence.problems = ["the model wrote nothing"]
    return True


def _prose(parts: list[Part]) -> str:
    return " ".join(" ".join(part.text for part in parts if part.kind is Kind.PROSE).split())


def _is_intact(some: list[_Segment]) -> bool:
    check = some[0].piece.is_intact if some else None
    return check is None or check("".join(each.text for each in some))
