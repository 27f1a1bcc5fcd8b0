"""The table of document formats. A new one is a file with its reader, and a line in `FORMATS`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from smallforge.data.readers.registry import suffix_of
from smallforge.documents.formats.markdown import read_markdown
from smallforge.documents.formats.po import check_po, read_po
from smallforge.documents.formats.subtitles import (
    check_subrip,
    check_webvtt,
    read_subrip,
    read_webvtt,
)
from smallforge.documents.formats.text import read_lines_apart, read_text
from smallforge.documents.pieces import Block, Source
from smallforge.system.errors import InputError


def _count_lines(source: Source) -> int:
    return sum(1 for _ in source.lines)


class DocumentFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Source], Iterator[Block]]
    check: Callable[[Source], int] = _count_lines
    """Quickly refuses a broken file, and gives the number of lines of any other."""


LINES = DocumentFormat("lines", (), read_lines_apart)
"""For a suffix that says nothing, such as that of `news.en`."""
TEXT = DocumentFormat("text", (".txt", ".text"), read_text)
FORMATS = [
    TEXT,
    DocumentFormat("Markdown", (".md", ".markdown", ".mdown", ".mkd"), read_markdown),
    DocumentFormat("SubRip", (".srt",), read_subrip, check_subrip),
    DocumentFormat("WebVTT", (".vtt",), read_webvtt, check_webvtt),
    DocumentFormat("PO", (".po", ".pot"), read_po, check_po),
]
_REFUSED = {
    "HTML": "html htm xhtml",
    "XML": "xml svg resx plist dita docbook",
    "XLIFF": "xliff xlf sdlxliff",
    "TMX": "tmx",
    "JSON": "json jsonl ndjson arb ipynb xcstrings",
    "YAML": "yaml yml",
    "a file of settings": "toml ini cfg properties strings ftl",
    "a table": "csv tsv xlsx xlsm xls ods parquet",
    "a word processor's document": "doc docx odt rtf pages",
    "a presentation": "ppt pptx odp",
    "PDF": "pdf",
    "an e-book": "epub mobi",
    "LaTeX": "tex latex",
    "reStructuredText": "rst",
    "AsciiDoc": "adoc asciidoc",
    "another kind of markup": "org textile wiki mediawiki",
    "Markdown mixed with code": "mdx rmd qmd",
    "another kind of subtitles": "ass ssa sub sbv ttml dfxp lrc",
    "a compiled catalogue": "mo gmo",
    "source code": "py js jsx tsx php java css cpp vue sql",
    "an archive": "zip tar",
}
_SIGNATURES = {
    "XML": r"<\?xml",
    "HTML": r"(?i:<!doctype html|<html)",
    "PDF": r"%PDF-",
    "RTF": r"\{\\rtf",
    "JSON": r'(?:\[\s*)?\{\s*(?:"[^"]*"\s*:|$)|\[\s*$',
    "WebVTT": r"WEBVTT\b",
    "SubRip": r"\d+:\d\d:\d\d[,.]\d+ *-->",
    "PO": r'msg(?:id|ctxt) +"',
}
_PREAMBLE = re.compile(r"\s*(?:#|\d*\s*$)")
"""An empty line, a comment or the number of a cue."""


def format_of(path: Path | None) -> DocumentFormat:
    suffix = suffix_of(path) if path else ""
    for name, suffixes in _REFUSED.items():
        if suffix[1:] in suffixes.split():
            raise _refusal(f"{path} is {name} ({suffix})")
    return next((each for each in FORMATS if suffix in each.suffixes), LINES)


def plain_lines(lines: Iterator[str], name: str) -> Iterator[str]:
    """Passes the lines on, unless they start as a structured format does."""
    for line in lines:
        if not _PREAMBLE.match(line):
            _refuse_structured(line.lstrip(), name)
            yield line
            break
        yield line
    yield from lines


def _refuse_structured(line: str, name: str) -> None:
    kind = next((kind for kind, start in _SIGNATURES.items() if re.match(start, line)), None)
    if known := next((each for each in FORMATS if each.name == kind), None):
        raise InputError(
            f"{name} starts as {kind} does, and translating it as plain text would break it. End "
            f"its name in {known.suffixes[0]}, or for a pipe that of --output."
        )
    if kind:
        raise _refusal(f"{name} starts as {kind} does")


def _refusal(what: str) -> InputError:
    known = ", ".join(each.suffixes[0] for each in FORMATS)
    return InputError(
        f"{what}, and translating it as plain text would break it. translate reads files named "
        f"{known}. Convert it to one of those first."
    )
