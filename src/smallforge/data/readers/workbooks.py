"""Reads the sheets of Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from smallforge.data.readers.delimited import HEADER_SEARCH_LINES, table_rows
from smallforge.data.readers.headers import TableLayout, filled_cells, find_sheet_layout
from smallforge.data.readers.options import ReadOptions
from smallforge.data.readers.sheets import Sheet
from smallforge.data.rows.row import Row, column_name
from smallforge.system.confined import Runaway, confined_map
from smallforge.system.errors import InputError, SmallforgeError
from smallforge.system.files import open_bytes

MAX_BYTES, MAX_UNPACKED_BYTES = 200_000_000, 2_000_000_000
_AS_CSV = "Save the rows as CSV."
_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "test", "testing"}


def read_workbook(path: Path, options: ReadOptions) -> Iterator[Row]:
    for sheet, layout in _chosen(path, options):
        place = f"{path}, sheet {sheet.name}"
        if not layout.known:
            yield Row(place, dict.fromkeys(layout.names))  # to be refused by its columns
        names = layout.names
        rows = sheet.rows[layout.skipped :]
        keep_gaps = options.keep_gaps and sum(map(bool, names)) == 1
        records = (
            (number, cells)
            for number, cells in enumerate(rows, start=sheet.first_row)
            if keep_gaps or filled_cells(cells)
        )
        yield from table_rows(records, place, layout, options, in_sheet=True)


def _chosen(path: Path, options: ReadOptions) -> list[tuple[Sheet, TableLayout]]:
    """The sheet that the user named, or else each visible one that has the columns."""
    sheets = [sheet for sheet in _load(path) if sheet.rows]
    if wanted := options.data.sheet:
        there = ", ".join(sheet.name for sheet in sheets)
        sheets = [sheet for sheet in sheets if column_name(sheet.name) == column_name(wanted)]
        if not sheets:
            raise InputError(f"{path} has no sheet {wanted} with rows. Its sheets are {there}.")
    laid_out = [(each, _layout(path, each, options)) for each in sheets if each.visible or wanted]
    fitting = [(sheet, layout) for sheet, layout in laid_out if layout.known]
    names = [sheet.name for sheet, _ in fitting]
    has_splits = any(_HELD_OUT.intersection(_words(name)) for name in names)
    if len(fitting) > 1 and (has_splits or options.data.no_header):
        raise InputError(f"{path} has the sheets {', '.join(names)}. Choose one with --sheet.")
    if laid_out and not fitting:
        return [max(laid_out, key=lambda each: len(each[0].rows))]
    others = [sheet.name for sheet in sheets if sheet.name not in names]
    if others or len(names) > 1:
        options.notes.append(_account(path, names, others))
    return fitting


def _account(path: Path, read: list[str], skipped: list[str]) -> str:
    said = []
    if len(read) > 1:
        said.append(f"Read the sheets {', '.join(read)} of {path}. For only one, pass --sheet.")
    elif read:
        said.append(f"Read the sheet {read[0]} of {path}.")
    if skipped:
        which = "These sheets" if read else f"The sheets of {path}"
        said.append(
            f"{which} are hidden or lack the columns, and are not read: {', '.join(skipped)}."
        )
    return " ".join(said)


def _layout(path: Path, sheet: Sheet, options: ReadOptions) -> TableLayout:
    top = sheet.rows[:HEADER_SEARCH_LINES]
    return find_sheet_layout(f"{path}, sheet {sheet.name}", top, sheet.first_row, options)


def _words(name: str) -> list[str]:
    return "".join(letter if letter.isalpha() else " " for letter in name.lower()).split()


def _load(path: Path) -> list[Sheet]:
    """A tiny file can name billions of cells, so it is parsed in a process with limits."""
    with open_bytes(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes. {_AS_CSV}")
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes. {_AS_CSV}")
    try:
        [sheets] = confined_map("smallforge.data.readers.sheets:parser", None, [content])
    except (Runaway, SmallforgeError):  # the parser aborts when it is refused memory
        raise InputError(
            f"{path} needs far more time or memory than a workbook of its size should. "
            f"A stray cell far from the table can cause that. {_AS_CSV}"
        ) from None
    if isinstance(sheets, str):
        raise InputError(f"{path} cannot be read as a workbook: {sheets}. {_AS_CSV}")
    return sheets
