"""Rows that hold a sentence and its translation."""

from collections.abc import Collection
from typing import Any, NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data.cells import BadRow, cells_of, text_of, unpacked
from smallforge.data.tables import Row, column_name
from smallforge.system.errors import InputError


class Pair(NamedTuple):
    source: str
    target: str


class PairShapes:
    """Reads rows by the columns of two languages, or by a `translation` that holds them."""

    def __init__(self, data: DataSettings) -> None:
        if not data.source_lang or not data.target_lang:
            raise InputError("Give both --source-lang and --target-lang.")
        self.languages = [column_name(data.source_lang), column_name(data.target_lang)]
        self.advice = f"Pairs need the columns {' and '.join(self.languages)}, or translation."

    def fits(self, columns: Collection[str]) -> bool:
        return "translation" in columns or all(name in columns for name in self.languages)

    def read(self, row: Row) -> Pair | None:
        """The row's pair, or None if a side is empty."""
        try:
            return self._read(row.values)
        except BadRow as error:
            raise InputError(f"{row.place}: {error} {self.advice}") from None

    def _read(self, values: Any) -> Pair | None:
        cells = cells_of(values, "The row")
        if cells and not self.fits(cells):
            raise BadRow(f"The columns are {', '.join(name[:40] for name in list(cells)[:30])}.")
        beside = all(name in cells for name in self.languages)
        if not (beside and any(cells[name] not in (None, "") for name in self.languages)):
            if cells.get("translation") in (None, ""):
                return None
            cells = cells_of(unpacked(cells["translation"]), "translation")
            if not all(language in cells for language in self.languages):
                raise BadRow(f"The languages are {', '.join(cells)}.")
        source, target = (text_of(cells, language).strip() for language in self.languages)
        return Pair(source, target) if source and target else None
