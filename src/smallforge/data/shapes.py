"""What a row means: a text or a conversation."""

from collections.abc import Collection
from typing import Any, NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data.cells import BadRow, cells_of, text_of, unpacked
from smallforge.data.pairs import Pair
from smallforge.data.tables import Row, column_name
from smallforge.system.errors import InputError

Message = dict[str, str]


class Conversation(NamedTuple):
    messages: list[Message]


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
        named = _names(data.prompt_column, data.response_column) or _names(data.text_column)
        self.known: list[tuple[str, ...]]
        if named:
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
        except BadRow as error:
            raise InputError(f"{row.place}: {error} {self.advice}") from None

    def _read(self, values: Any) -> Item | None:
        if isinstance(values, str):
            return values if values.strip() else None
        cells = cells_of(values, "The row")
        shapes = [shape for shape in self.known if all(name in cells for name in shape)]
        if not shapes and cells:
            raise BadRow(f"The columns are {', '.join(name[:40] for name in list(cells)[:30])}.")
        # In a table of mixed shapes, a row has the others' columns too, and they are empty.
        shape = next((s for s in shapes if any(cells[n] not in (None, "") for n in s)), None)
        if shape is None:
            return None
        if len(shape) == 2:
            return self._exchange(cells, *shape)
        if shape[0] in ("messages", "conversations") and not self.named:
            return _conversation([*_turn("system", cells, "system"), *_messages(cells[shape[0]])])
        text = text_of(cells, shape[0])
        return text if text.strip() else None

    def _exchange(self, cells: dict[str, Any], ask: str, answer: str) -> Conversation | None:
        if isinstance(cells[ask], list) and isinstance(cells[answer], list):
            return _conversation(_messages(cells[ask] + cells[answer]))
        parts = [ask, "input", "context"] if ask == "instruction" and not self.named else [ask]
        prompt = "\n".join(text for name in parts if (text := text_of(cells, name)).strip())
        if not prompt:
            return None
        system = [] if self.named else _turn("system", cells, "system")
        user = {"role": "user", "content": prompt}
        return _conversation([*system, user, *_turn("assistant", cells, answer)])


def _names(*names: str | None) -> list[str]:
    return [column_name(name) for name in names if name]


def _turn(role: str, cells: dict[str, Any], name: str) -> list[Message]:
    content = text_of(cells, name)
    return [{"role": role, "content": content}] if content.strip() else []


def _messages(value: Any) -> list[Message]:
    if not isinstance(turns := unpacked(value), list):
        raise BadRow("A conversation should be a list of messages.")
    messages = []
    for turn in turns:
        cells = cells_of(turn, "A message")
        who, what = ("role", "content") if "role" in cells else ("from", "value")
        if who not in cells or what not in cells:
            raise BadRow("A message needs role and content, or from and value.")
        if (role := _ROLES.get(column_name(cells[who]))) is None:
            raise BadRow(f"The role {cells[who]!r} is none of {', '.join(_ROLES)}.")
        messages.append({"role": role, "content": text_of(cells, what)})
    return messages


def _conversation(messages: list[Message]) -> Conversation | None:
    answered = any(m["role"] == "assistant" and m["content"].strip() for m in messages)
    return Conversation(messages) if answered else None
