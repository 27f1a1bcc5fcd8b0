"""Readers of JSON Lines, JSON, CSV, TSV and Parquet. Each yields rows that know their place."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.system.files import open_text, refuse_nul

MAX_ROW_CHARACTERS = 64_000_000
_BLOCK = 1 << 20
_HEADER_SEARCH_LINES = 20
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # 1.50 stays 1.50


class Row(NamedTuple):
    place: str
    values: Any


HeaderTest = Callable[[list[str]], bool]


def column_name(name: object) -> str:
    return str(name).strip().lower()


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(f"{path}, line {number}")
        yield refuse_nul(line, path)


def _too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than {MAX_ROW_CHARACTERS:,} characters. Split it.")


def _bad_json(place: str, error: Exception) -> InputError:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is nested too deeply"
    return InputError(f"{place} is not valid JSON: {cause}. Mend or remove that row.")


def read_json_lines(path: Path, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(bounded_lines(file, path), start=1):
            if line := line.strip().lstrip("\ufeff"):
                place = f"{path}, line {number}"
                try:
                    yield Row(place, _JSON.decode(line))
                except (json.JSONDecodeError, RecursionError) as error:
                    raise _bad_json(place, error) from None


def read_json(path: Path, encoding: str) -> Iterator[Row]:
    """A list of rows, or rows one after another, read a row at a time."""
    with open_text(path, encoding) as file:
        text, at, line = refuse_nul(file.read(_BLOCK), path), 0, 1
        in_list = text.lstrip().startswith("[")
        if in_list:
            at = text.index("[") + 1
            line += text.count("\n", 0, at)
        while True:
            start = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            if in_list and text.startswith("]", at):
                in_list, at = False, at + 1
                continue
            place = f"{path}, line {line}"
            try:
                value, end = _JSON.raw_decode(text, at)
            except RecursionError as error:
                raise _bad_json(place, error) from None
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(text) - 10 or error.msg.startswith("Unterminated")
                if cut_short and len(text) - at > MAX_ROW_CHARACTERS:
                    raise _too_long(place) from None
                if cut_short and (more := file.read(max(_BLOCK, len(text) - at))):
                    text, at = text[at:] + refuse_nul(more, path), 0
                    continue
                if at == len(text) and not in_list:
                    return
                line += text.count("\n", at, error.pos)
                raise _bad_json(f"{path}, line {line}", error) from None
            yield Row(place, value)
            line, at = line + text.count("\n", at, end), end


def read_delimited(
    path: Path, encoding: str, tabs: bool, is_header: HeaderTest, unnamed: list[str] | None
) -> Iterator[Row]:
    """CSV or TSV. `unnamed` names the columns of a file that may have no header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, encoding) as file:
        lines = bounded_lines(file, path)
        top = list(islice(lines, _HEADER_SEARCH_LINES))
        separators = "\t,;|" if tabs else ",;\t|"
        found = _find_header(top, separators, is_header)
        if found is None:
            first = next((line for line in top if line.strip()), "")
            separator = max(separators, key=first.count) if not tabs else "\t"
            if unnamed is None and first:
                names = next(csv.reader([first], delimiter=separator))
                yield Row(f"{path}, line 1", dict.fromkeys(names))  # to be refused by its columns
            if unnamed:
                columns = " and ".join(unnamed)
                log.info("%s has no header that names %s, so its first row is data.", path, columns)
            found = 0, separator, unnamed or []
        skipped, separator, names = found
        if twice := {name for name in names if name and names.count(name) > 1}:
            raise InputError(f"{path} has the column {min(twice)} twice. Rename one.")
        rest = chain(top[skipped:], lines)
        # A header typed as "id, text" says that the space after a separator is no part of a cell.
        spaced = skipped > 0 and f"{separator} " in top[skipped - 1]
        records = _tab_records(rest) if separator == "\t" else _records(rest, separator, spaced)
        for number, cells in records:
            place = f"{path}, line {skipped + number}"
            if cells is None:
                raise InputError(f"{place} has a quote that is not closed, or text after one.")
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{place} has {len(cells)} cells where {len(names)} are expected "
                    f"({', '.join(names)}). Put quotes around a cell that holds {separator!r}."
                )
            yield Row(place, dict(zip(names, cells, strict=False)))


def _find_header(
    top: list[str], separators: str, is_header: HeaderTest
) -> tuple[int, str, list[str]] | None:
    for number, line in enumerate(top, start=1):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if is_header(names := [column_name(cell) for cell in cells]):
                return number, separator, names
    return None


Records = Iterator[tuple[int, list[str] | None]]
"""The cells of each record by its first line, or None where its quoting is broken."""


def _records(lines: Iterator[str], separator: str, spaced: bool) -> Records:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    first = 1
    try:
        for cells in reader:
            yield first, cells
            first = reader.line_num + 1
    except csv.Error:
        yield first, None


_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"(?=\t|\n?\Z)')
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+\Z')


def _tab_records(lines: Iterator[str]) -> Records:
    """Tab-separated files often have no quoting, so a quote only counts around a whole cell."""
    numbered = enumerate(lines, start=1)
    for number, record in numbered:
        cells, at = [], 0
        while at <= len(record):
            if _OPEN_CELL.match(record, at):
                parts = [record]
                for _, line in numbered:
                    parts.append(line)
                    if line.count('"') % 2:
                        break
                record = "".join(parts)
                if not _QUOTED_CELL.match(record, at):
                    yield number, None
            if quoted := _QUOTED_CELL.match(record, at):
                cells.append(quoted[1].replace('""', '"'))
                at = quoted.end() + 1 if record.startswith("\t", quoted.end()) else len(record) + 1
            else:
                end = tab if (tab := record.find("\t", at)) >= 0 else len(record)
                cells.append(record[at:end].removesuffix("\n"))
                at = end + 1
        yield number, cells


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(path).iter_batches(batch_size=512)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, values in enumerate(rows, start=1):
            yield Row(f"{path}, row {number}", values)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
