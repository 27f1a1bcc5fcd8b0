"""Decides from a row's columns whether it is a text or a conversation, and reads it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from smallforge.config.settings import DataSettings
from smallforge.data.rows.answer_columns import AnswerColumns
from smallforge.data.rows.cells import BadRow, json_text, unpacked
from smallforge.data.rows.groups import Group, Inferred, LeftOut
from smallforge.data.rows.messages import (
    REASONING,
    Conversation,
    Fields,
    Message,
    MessageReader,
    add_reasoning,
    bad_field,
    has_substance,
    holds_messages,
    is_learnt,
    names_a_class,
    objects_of,
)
from smallforge.data.rows.pairs import Pair
from smallforge.data.rows.prompt_template import FILLED, PASSAGE, PromptTemplate
from smallforge.data.rows.registry import group_shapes
from smallforge.data.rows.row import Row, column_name
from smallforge.system.errors import InputError

Item = str | Conversation | Pair | Group

_EXCHANGES = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
PLAIN_PROMPTS = ("prompt", "question", "query", "input")
_PLAIN_EXCHANGES = tuple(product(PLAIN_PROMPTS, ("response", "answer", "output", "completion")))
"""These are tried last, so that they change nothing about a row that has another shape too."""
_PROMPT_PARTS = (*PLAIN_PROMPTS, "instruction", "context", "passage", "choices", "options")
_ACCEPTED = (
    "Name the column of the prompts or texts with --prompt-column, and that of the answers or "
    "labels with --response-column. For plain text without answers, pass --text-column. "
    "Accepted without flags: text; content; messages; conversations; "
    "instruction with output or response; "
    "prompt, question, query or input with completion, response, answer or output; "
    "context with question and answer{}.\n"
    "For preferences, pass --prompt-column, --chosen-column and --rejected-column. "
    "--prompt-template joins several columns, and --no-header numbers them."
)
_ANSWERS = ("output", "response", "completion", "answer", "label")
"""Where the answer to a --prompt-template is looked for, unless --response-column names it."""
_MOST_NAMES = 30


class Shapes:
    """Reads rows by the columns that the settings name, or else by the well-known ones."""

    def __init__(self, data: DataSettings) -> None:
        self._own = group_shapes(data)
        self._templates = _templates(data)
        if data.chosen_column:
            named = list(self._own[0].columns)
        elif data.prompt_template:
            named = list(next(iter(self._templates)))
        elif bool(data.prompt_column) != bool(data.response_column):
            raise InputError(
                "Give both --prompt-column and --response-column, or for preferences "
                "--prompt-column with --chosen-column and --rejected-column."
            )
        else:
            named = _names(data.prompt_column, data.response_column) or _names(data.text_column)
        self._answers = AnswerColumns(data.response_column)
        if self._answers.keys.keys() & set(named[:-1]):
            raise InputError("--response-column names a column of the prompt. Take it out.")
        self.known: list[tuple[str, ...]]
        if named:
            self.known = [] if self._own else [tuple(named)]
            asked = [*named[:-1], *(self._answers.keys or named[-1:])]
            self.advice = f"Asked for: {', '.join(asked)}."
            if data.prompt_template and not data.chosen_column:
                self.known = list(self._templates)
                if not data.response_column:
                    self.advice = (
                        f"Asked for: {', '.join(named[:-1])}, and the answer in one of "
                        f"{', '.join(_ANSWERS)}. Name another with --response-column."
                    )
            if any(map(str.isdigit, named)) and not data.no_header:
                self.advice += " To number the columns of a table, pass --no-header."
        else:
            self.known = [("messages",), ("conversations",), *_EXCHANGES, ("text",), ("content",)]
            self.known += self._templates
            self.known += _PLAIN_EXCHANGES if data.reader_version > 2 else ()
            more = "".join(f"; {' with '.join(shape.columns)}" for shape in self._own)
            self.advice = _ACCEPTED.format(more)
        self.named, self._version = (
            bool(data.prompt_column or data.text_column or data.prompt_template),
            data.reader_version,
        )
        self._inferred: Counter[Inferred] = Counter()
        self._left_out: Counter[str] = Counter()
        ignored = data.ignore_fields
        self._ignored = frozenset(
            _names(*ignored.split(",") if isinstance(ignored, str) else ignored)
        )
        if self._ignored.intersection(REASONING):  # they are one field, and messages name one
            self._ignored |= set(REASONING)
        self._reader = MessageReader(self._ignored, self._note_unused)
        self._unused: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self.first_empty = ""
        """The place of the first row that had nothing to learn from."""

    def fits(self, columns: Collection[str]) -> bool:
        shapes = (*self.known, *(shape.columns for shape in self._own))
        if self._answers.can_join(columns):
            columns = [*columns, self._answers.name]
        return any(all(name in columns for name in shape) for shape in shapes)

    def read_all(self, rows: Iterable[Row]) -> Iterator[Item | None]:
        """Like `read`, without the rows that are marked as not to be learnt."""
        first_rows: dict[Inferred | None, str] = {}
        for row in rows:
            marked = self._counts["marked rows"] + self._left_out.total()
            item = self.read(row)
            if isinstance(item, Group) and self._version > 2:
                first_rows.setdefault(item.inferred, row.place)
                _refuse_gap(first_rows)
            if marked == self._counts["marked rows"] + self._left_out.total():
                if item is None and not self.first_empty:
                    self.first_empty = row.place
                yield item

    def read(self, row: Row) -> Item | None:
        """The row's content, or None if there is nothing to learn from it."""
        try:
            return self._read(row)
        except LeftOut as reason:
            self._left_out[str(reason)] += 1
            return None
        except BadRow as error:
            raise InputError(f"{row.place}: {error}") from None

    def notes(self, name: str) -> list[str]:
        """What was passed over in the rows read so far."""
        sentences = {
            "marked rows": "Left out {:,} rows of {} whose label or weight says not to learn them. "
            "If a label means something else, pass --ignore-fields label.",
            "marked": "{:,} answers of {} have weight 0 or lie in a prompt, and are only context.",
            "empty": "{:,} answers of {} are empty, and are only context.",
        }
        notes = [
            text.format(n, name) for key, text in sentences.items() if (n := self._counts[key])
        ]
        notes += [f"Left out {n:,} rows of {name} {why}." for why, n in self._left_out.items()]
        notes += [
            f"{n:,} rows of {name} have no {each.part}. {each.how}"
            for each, n in self._inferred.items()
        ]
        if self._unused:
            notes.append(f"These columns of {name} are not used: {', '.join(self._unused)}.")
        return notes

    def _note_unused(self, fields: Fields) -> None:
        for name in fields.left:
            if name and len(self._unused) < _MOST_NAMES:
                self._unused[name[:40]] = None

    def _read(self, row: Row) -> Item | None:
        if isinstance(row.values, str):
            return row.values if row.values.strip() else None
        fields = Fields(row.values, "The row", self._ignored)
        written = fields.names[:_MOST_NAMES]
        self._answers.join(fields)
        shapes = [shape for shape in self.known if all(name in fields.names for name in shape)]
        for own in self._own:
            telling = (name for name in own.columns if (name,) not in self.known)
            is_filled = not shapes or any(name in fields.left for name in telling)
            if is_filled and all(name in fields.names for name in own.columns):
                group = own.read(fields, self, row.place)
                self._inferred.update(filter(None, [group.inferred]))
                self._note_unused(fields)
                return group
        if not shapes and fields.names:
            columns = ", ".join(name[:40] for name in written)
            raise BadRow(f"The columns are {columns}. {self.advice}")
        if self._version == 1:
            from smallforge.data.rows.legacy import read_row

            return read_row(row, shapes, self.named)
        # In a table of mixed shapes, a row has the others' columns too, and they are empty.
        filled = [shape for shape in shapes if any(name in fields.left for name in shape)]
        if not filled:
            return None
        shape = next(
            (s for s in filled if s[0] == filled[0][0] and s[-1] in fields.left), filled[0]
        )
        if shape in _PLAIN_EXCHANGES and not (self.named or filled[0] in _EXCHANGES):
            refuse_unclear_prompt(shape[0], fields)
        item: Item | None
        if template := self._templates.get(shape):
            shape = template.apply(fields), shape[-1]
        if len(shape) == 2:
            self._set_class_aside(fields, shape)
            item = self._conversation(self._exchange(fields, *shape), fields, row.place)
        elif shape[0] in ("messages", "conversations") and not self.named:
            item = self._conversation(self._reader.read(fields.take(shape[0])), fields, row.place)
        else:
            item = text if (text := fields.text(shape[0])).strip() else None
        self._note_unused(fields)
        return item

    def _set_class_aside(self, fields: Fields, shape: tuple[str, ...]) -> None:
        """So that class 0 is not taken for the verdict that a row is not to be learnt."""
        is_spare = self.named and "label" in fields.left and "label" not in shape
        if is_spare and self._version > 2 and names_a_class(fields.left["label"], shape[1]):
            fields.take("label")
            self._unused["label"] = None

    def turns(self, value: Any) -> list[Message] | None:
        """The messages that `value` holds, unless it is plain text."""
        return self._reader.read(listed) if (listed := _as_messages(value)) else None

    def asked(self, fields: Fields, column: str) -> list[Message]:
        """The prompt in `column`, after any earlier turns."""
        return self._exchange(fields, column, "")[:-1]

    def _exchange(self, fields: Fields, ask: str, answer: str) -> list[Message]:
        if listed := ask != FILLED and _as_messages(fields.left.get(ask)):
            fields.take(ask)
            asked = _not_learnt(self._reader.read(listed))
        else:
            parts = [ask, "input", "context"] if ask == "instruction" and not self.named else [ask]
            prompt = "\n".join(text for name in parts if (text := fields.text(name)).strip())
            asked = [{"role": "user", "content": prompt}] if prompt else []
        given = fields.left.get(answer)
        # After a prompt of plain text, JSON in the answer is what the model is to write.
        turns = _as_messages(given) if listed or not isinstance(given, str) else None
        if turns and (self._version < 3 or holds_messages(turns)):
            fields.take(answer)
            answers = self._reader.read(turns)
        else:
            answers = [{"role": "assistant", "content": self._answer(fields, answer, bool(listed))}]
            add_reasoning(answers[0], fields.reasoning())
        earlier = self._history(fields.take("history"))
        return [*earlier, *asked, *answers] if asked else []

    def _answer(self, fields: Fields, column: str, after_messages: bool) -> str:
        """After a list of messages, an empty list is a lack of them and no answer in JSON."""
        if self._version < 3:
            return fields.text(column)
        if column in fields.hollow and not after_messages:
            return json_text(fields.hollow[column])
        return json_text(fields.take(column))

    def _history(self, value: Any) -> list[Message]:
        """Alpaca's earlier turns: pairs of a question and its answer, or else messages."""
        try:
            turns = unpacked(value or [])
            if isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns):
                roles = ("user", "assistant")
                turns = [{"role": r, "content": t[i]} for t in turns for i, r in enumerate(roles)]
            return self._reader.read(turns)
        except BadRow:
            raise bad_field("history", "should list [question, answer] pairs or messages") from None

    def framed(
        self, messages: list[Message], fields: Fields
    ) -> tuple[list[Message], list[Any] | None]:
        """With the row's system message, and its tools."""
        for name in ("system", "system_prompt"):
            system = {"role": "system", "content": fields.text(name)}
            if system["content"].strip() and messages[:1] != [system]:
                messages = [system, *messages]
        tools = [t for name in ("tools", "functions") for t in objects_of(fields.take(name), name)]
        return messages, tools or None

    def _conversation(
        self, messages: list[Message], fields: Fields, place: str
    ) -> Conversation | None:
        messages, tools = self.framed(messages, fields)
        roles = [message["role"] for message in messages]
        if "tool" in roles and "assistant" not in roles[: roles.index("tool")]:
            raise BadRow("A message with the role 'tool' comes before any call that it answers.")
        answers = [message for message in messages if message["role"] == "assistant"]
        marked = sum(has_substance(answer) and not is_learnt(answer) for answer in answers)
        learnt = sum(map(is_learnt, answers))
        if not fields.is_wanted() or (marked and not learnt and has_substance(answers[-1])):
            self._counts["marked rows"] += 1
            return None
        if not learnt:
            return None
        self._counts.update(marked=marked, empty=len(answers) - marked - learnt)
        return Conversation(messages, tools, place)


def refuse_unclear_prompt(column: str, fields: Fields) -> None:
    """A guess at the prompt's column must not leave out another that may be part of the prompt."""
    if other := next((n for n in _PROMPT_PARTS if n in fields.left and n != column), None):
        raise BadRow(
            f"Both {column} and {other} may belong to the prompt. Join them with "
            f'--prompt-template "{{{column}}} {{{other}}}", or choose one with --prompt-column.'
        )


def _refuse_gap(first_rows: dict[Inferred | None, str]) -> None:
    """Among rows that state a part, one that lacks it has lost it. Inferring would invent it."""
    if None in first_rows and (inferred := next(filter(None, first_rows), None)):
        raise InputError(
            f"{first_rows[inferred]}: The row has no {inferred.part}, while {first_rows[None]} "
            f"has one. Add its {inferred.part}, or remove the row."
        )


def _templates(data: DataSettings) -> dict[tuple[str, ...], PromptTemplate]:
    """The shapes whose prompt has several parts. Each ends with the column of its answer."""
    if not data.prompt_template:
        is_named = data.prompt_column or data.text_column or data.chosen_column
        return (
            {} if is_named or data.reader_version < 3 else {(*PASSAGE.columns, "answer"): PASSAGE}
        )
    if data.prompt_column:
        raise InputError("Give --prompt-column or --prompt-template, and not both.")
    template = PromptTemplate(data.prompt_template)
    named = _names(data.response_column, data.chosen_column, data.rejected_column)
    answers = named or [name for name in _ANSWERS if name not in template.columns]
    if not answers or set(answers) & set(template.columns):
        raise InputError("--prompt-template names the column of the answer. Take it out.")
    return {(*template.columns, answer): template for answer in answers}


def _names(*names: str | None) -> list[str]:
    return [column_name(name) for name in names if name]


def _as_messages(value: Any) -> list[Any] | None:
    """`value` as a list, if it is a message, a list of them, or such a list spelled as JSON."""
    if isinstance(value, str) and value.lstrip("[ \n").startswith('{"') and value.endswith("]"):
        try:
            turns = unpacked(value)
        except BadRow:
            return None
        keys = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
        spelled = all(isinstance(t, dict) and any(k <= t.keys() for k in keys) for t in turns)
        return turns if spelled else None
    return value if isinstance(value, list) else [value] if isinstance(value, Mapping) else None


def _not_learnt(messages: list[Message]) -> list[Message]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
