"""`--response-column A,B,C`: an answer that is put together from several columns of a row."""

import json
from collections.abc import Collection
from typing import Any

from smallforge.data.rows.cells import json_text
from smallforge.data.rows.messages import Fields
from smallforge.data.rows.row import Numeral, column_name


class AnswerColumns:
    """Gives a row the column that the user named, as a JSON object of the columns in that name.

    A row that has a column of the whole name, commas and all, is left as it is.
    """

    def __init__(self, named: str | None) -> None:
        self.name = column_name(named or "")
        parts = [part.strip() for part in (named or "").split(",")]
        self.keys = {column_name(part): part for part in parts if part} if parts[1:] else {}
        """The key in the answer of each column, which is spelled as the user typed it."""

    def can_join(self, columns: Collection[str]) -> bool:
        return bool(self.keys) and self.name not in columns and self.keys.keys() <= set(columns)

    def join(self, fields: Fields) -> None:
        """An empty cell becomes null. A row with only such cells is taken to have no answer."""
        if not self.can_join(fields.names):
            return
        cells = {key: fields.take(column) for column, key in self.keys.items()}
        cells = {k: (v.strip() or None) if isinstance(v, str) else v for k, v in cells.items()}
        fields.names.append(self.name)
        if any(value is not None for value in cells.values()):
            fields.left[self.name] = json_text(cells)

    def split(self, answer: str) -> dict[str, Any]:
        """The reverse of `join`. An answer that is no JSON object has no value for any key."""
        try:
            found = json.loads(answer, parse_float=Numeral)
        except (ValueError, RecursionError):
            found = None
        values = found if isinstance(found, dict) else {}
        return {key: values.get(key) for key in self.keys.values()}
