"""Lines in, lines out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from smallforge.data.tokenizer import Tokenizer
from smallforge.data.vocabulary import Vocabulary
from smallforge.inference.beam import beam_search, length_limit
from smallforge.models.language_model import LanguageModel
from smallforge.system.console import log
from smallforge.system.errors import InputError

_BREAKS = (re.compile(r"(?<=[.!?;:。])\s+"), re.compile(r"(?<=,)\s+"), re.compile(r"\s+"))


@dataclass(frozen=True)
class Search:
    beam: int = 5
    batch_size: int = 64
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.beam <= 1000 and self.batch_size > 0 and 0 <= self.length_penalty <= 10):
            raise InputError(
                "--beam must be from 1 to 1000, --batch-size 1 or more, and --length-penalty "
                "from 0 to 10."
            )


class Translation(NamedTuple):
    text: str
    is_cut: bool
    """Whether the length limit ended it, and not the model."""


def translate(
    model: LanguageModel,
    vocabulary: Vocabulary,
    lines: Sequence[str],
    search: Search,
    longest: int,
    first_number: int = 1,
) -> list[str]:
    """A line that is longer than `longest` tokens is translated in parts, with a warning."""
    tokenizer, sources, owners = vocabulary.tokenizer, [], []
    for index, line in enumerate(lines):
        if tokenizer.kind == "char" and (unseen := tokenizer.unseen(line.strip())):
            log.warning(
                "Line %d has %r, which the tokenizer never saw.", first_number + index, unseen[0]
            )
        parts = _parts(line.strip(), tokenizer, longest) if line.strip() else []
        if len(parts) > 1:
            log.warning(
                "Line %d is longer than %d tokens, and is translated in %d parts.",
                first_number + index,
                longest,
                len(parts),
            )
        sources += parts
        owners += [index] * len(parts)
    results: list[list[str]] = [[] for _ in lines]
    found = translate_ids(model, vocabulary, sources, search, longest)
    for owner, each in zip(owners, found, strict=True):
        results[owner].append(each.text)
    cut = sorted({first_number + o for o, each in zip(owners, found, strict=True) if each.is_cut})
    if cut:
        log.warning(
            "%d of %d translations hit their length limit and may be unfinished: line %s%s. "
            "The limit is twice the source's tokens plus 10, and at most %d.",
            *(len(cut), len(lines), ", ".join(map(str, cut[:10])), " and more" * (len(cut) > 10)),
            longest,
        )
    return [" ".join(parts) for parts in results]


def translate_ids(
    model: LanguageModel,
    vocabulary: Vocabulary,
    sources: list[list[int]],
    search: Search,
    longest: int,
) -> list[Translation]:
    order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    translations = [Translation("", False)] * len(sources)
    for at in range(0, len(order), search.batch_size):
        batch = order[at : at + search.batch_size]
        found = beam_search(
            model,
            [sources[i] for i in batch],
            vocabulary,
            search.beam,
            search.length_penalty,
            longest,
        )
        for index, ids in zip(batch, found, strict=True):
            text = " ".join(vocabulary.output.decode(ids).splitlines()).strip()
            is_cut = len(ids) >= length_limit(len(sources[index]), longest)  # no room for its end
            translations[index] = Translation(text, is_cut)
    return translations


def _parts(text: str, tokenizer: Tokenizer, longest: int) -> list[list[int]]:
    """Halves the text, at the strongest break near its middle, until each part fits."""
    ids: list[Any] = [*tokenizer.encode_many([text])[0].tolist(), tokenizer.eos_id]
    if len(ids) <= longest or len(text) < 2:
        return [ids]
    middle = len(text) // 2
    found = (
        [m.span() for m in breaks.finditer(text, middle // 4, len(text) - middle // 4)]
        for breaks in _BREAKS
    )
    spans = next(filter(None, found), [(middle, middle)])
    start, end = min(spans, key=lambda span: abs(span[0] - middle))
    return _parts(text[:start], tokenizer, longest) + _parts(text[end:], tokenizer, longest)
