"""What a row means: a text, a conversation or a sentence pair."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data.tables import Row, column_name
from smallforge.system.errors import InputError

Message = dict[str, str]


class Conversation(NamedTuple):
    messages: list[Message]


class Pair(NamedTuple):
    source: str
    target: str


Item = str | Conversation | Pair

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_EXCHANGES = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
_ACCEPTED = (
    "Accepted: text; content; messages; conversations; instruction with output or response; "
    "prompt with completion. Name other columns with --text-column, or with --prompt-column "
    "and --response-column."
)


class Shapes:
    """Reads rows by the columns that the settings name, or else by the well-known ones."""

    def __init__(self, data: DataSettings) -> None:
        if bool(data.prompt_column) != bool(data.response_column):
            raise InputError("Give both --prompt-column and --response-column.")
        if bool(data.source_lang) != bool(data.target_lang):
            raise InputError("Give both --source-lang and --target-lang.")
        self.languages = _names(data.source_lang, data.target_lang)
        named = _names(data.prompt_column, data.response_column) or _names(data.text_column)
        self.known: list[tuple[str, ...]]
        if self.languages:
            self.known = [tuple(self.languages), ("translation",)]
            self.advice = f"Pairs need the columns {' and '.join(self.languages)}, or translation."
        elif named:
            self.known, self.advice = [tuple(named)], f"Asked for: {', '.join(named)}."
        else:
            self.known = [("messages",), ("conversations",), *_EXCHANGES, ("text",), ("content",)]
            self.advice = _ACCEPTED
        self.named = bool(named)

    def fits(self, columns: Collection[str]) -> bool:
        return any(all(name in columns for name in shape) for shape in self.known)

    def read(self, row: Row) -> Item | None:
        """The row's content, or None if it is empty."""
        try:
            return self._read(row.values)
        except _BadRow as error:
            raise InputError(f"{row.place}: {error} {self.advice}") from None

    def _read(self, values: Any) -> Item | None:
        if isinstance(values, str) and not self.languages:
            return values if values.strip() else None
        cells = _cells(values, "The row")
        shapes = [shape for shape in self.known if all(name in cells for name in shape)]
        if not shapes and cells:
            raise _BadRow(f"The columns are {', '.join(name[:40] for name in list(cells)[:30])}.")
        # In a table of mixed shapes, a row has the others' columns too, and they are empty.
        shape = next((s for s in shapes if any(cells[n] not in (None, "") for n in s)), None)
        if shape is None:
            return None
        if self.languages:
            return self._pair(cells if len(shape) == 2 else cells["translation"])
        if len(shape) == 2:
            return self._exchange(cells, *shape)
        if shape[0] in ("messages", "conversations") and not self.named:
            return _conversation([*_turn("system", cells, "system"), *_messages(cells[shape[0]])])
        text = _text(cells, shape[0])
        return text if text.strip() else None

    def _pair(self, values: Any) -> Pair | None:
        cells = _cells(_unpacked(values), "translation")
        if not all(language in cells for language in self.languages):
            raise _BadRow(f"The languages are {', '.join(cells)}.")
        source, target = (_text(cells, language).strip() for language in self.languages)
        return Pair(source, target) if source and target else None

    def _exchange(self, cells: dict[str, Any], ask: str, answer: str) -> Conversation | None:
        if isinstance(cells[ask], list) and isinstance(cells[answer], list):
            return _conversation(_messages(cells[ask] + cells[answer]))
        parts = [ask, "input", "context"] if ask == "instruction" and not self.named else [ask]
        prompt = "\n".join(text for name in parts if (text := _text(cells, name)).strip())
        if not prompt:
            return None
        system = [] if self.named else _turn("system", cells, "system")
        user = {"role": "user", "content": prompt}
        return _conversation([*system, user, *_turn("assistant", cells, answer)])


class _BadRow(Exception):
    pass


def _names(*names: str | None) -> list[str]:
    return [column_name(name) for name in names if name]


def _cells(values: Any, what: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise _BadRow(f"{what} should be an object with named fields.")
    cells = {column_name(name): value for name, value in values.items()}
    if len(cells) < len(values):
        raise _BadRow(f"{what} has two fields whose names differ only by case or spaces.")
    return cells


def _text(cells: dict[str, Any], name: str) -> str:
    value = cells.get(name)
    if not isinstance(value, str | int | float | None) or isinstance(value, bool):
        raise _BadRow(f"{name} should be text, and is a {type(value).__name__}.")
    return "" if value is None else str(value)


def _turn(role: str, cells: dict[str, Any], name: str) -> list[Message]:
    content = _text(cells, name)
    return [{"role": role, "content": content}] if content.strip() else []


def _unpacked(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise _BadRow("A cell that should hold JSON does not.") from None


def _messages(value: Any) -> list[Message]:
    if not isinstance(turns := _unpacked(value), list):
        raise _BadRow("A conversation should be a list of messages.")
    messages = []
    for turn in turns:
        cells = _cells(turn, "A message")
        who, what = ("role", "content") if "role" in cells else ("from", "value")
        if who not in cells or what not in cells:
            raise _BadRow("A message needs role and content, or from and value.")
        if (role := _ROLES.get(column_name(cells[who]))) is None:
            raise _BadRow(f"The role {cells[who]!r} is none of {', '.join(_ROLES)}.")
        messages.append({"role": role, "content": _text(cells, what)})
    return messages


def _conversation(messages: list[Message]) -> Conversation | None:
    answered = any(m["role"] == "assistant" and m["content"].strip() for m in messages)
    return Conversation(messages) if answered else None
