"""Reads a document as it was saved, and gives its translation a stretch at a time."""

import codecs
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import TextIO

from smallforge.data.readers.lines import bounded_lines, read_lines
from smallforge.documents.formats.registry import (
    LINES,
    TEXT,
    DocumentFormat,
    format_of,
    plain_lines,
)
from smallforge.documents.pieces import Block, Source
from smallforge.documents.translator import DocumentTranslator
from smallforge.system.console import progress
from smallforge.system.errors import InputError
from smallforge.system.files import STDIN, open_text


def common_format(path: Path | None, output: Path | None) -> DocumentFormat:
    """The format of the input, which the output has too. A pipe has that of the output."""
    kind, written = format_of(path or output), format_of(output)
    if output and output.suffix.lower() == ".gz":
        raise InputError(f"{output} would not be compressed. Leave out the .gz.")
    if written not in (kind, LINES) and {kind, written} != {LINES, TEXT}:
        suffix = (kind.suffixes or TEXT.suffixes)[0]
        raise InputError(
            f"A translation has the format of its input, and {output} is named as "
            f"{written.name}. End its name in {suffix}."
        )
    return kind


def output_encoding(path: Path | None, encoding: str) -> str:
    """UTF-8, which can hold any translation, with a byte order mark if the input has one."""
    if path and path.is_file():
        with open_text(path, encoding), path.open("rb") as file:
            if file.read(3) == codecs.BOM_UTF8:
                return "utf-8-sig"
    return "utf-8"


def translated(
    path: Path | None, encoding: str, kind: DocumentFormat, translator: DocumentTranslator
) -> Iterator[str]:
    def source(file: TextIO) -> Source:
        lines = _checked(bounded_lines(file, path or STDIN), kind, str(path or STDIN))
        return Source(lines, str(path or STDIN), translator.languages)

    total = done = 0
    if path and path.is_file():  # a fault near the end is found before the model has worked
        with open_text(path, encoding, newline="") as file:
            total = kind.check(source(file))

    def counted(file: TextIO) -> Iterator[Block]:
        nonlocal done
        for block in kind.read(source(file)):
            done = block.pieces[-1].line if block.pieces else done
            yield block
        done = total

    with open_text(path, encoding, newline="") as file, progress("translating") as update:
        for text in translator.stream(counted(file)):
            update(done / total if total else 0, f"{translator.report.sentences:,} sentences")
            yield text


def translated_lines(
    path: Path | None, encoding: str, translator: DocumentTranslator, at_once: int
) -> Iterator[str]:
    """A line for each line, `at_once` at a time. Each ends in a newline, however its source did."""
    lines = _checked(read_lines(path, encoding), LINES, str(path or STDIN))
    total = sum(1 for _ in read_lines(path, encoding)) if path and path.is_file() else 0
    done = 0
    with progress("translating") if total > at_once else nullcontext() as update:
        while some := list(islice(lines, at_once)):
            yield "".join(f"{line}\n" for line in translator.lines(some, done + 1))
            done += len(some)
            if update:
                update(done / total, f"{done:,} lines")


def _checked(lines: Iterator[str], kind: DocumentFormat, name: str) -> Iterator[str]:
    return plain_lines(lines, name) if kind in (LINES, TEXT) else lines
