"""Prompts to answer: the lines of a text, or the rows of a table."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from smallforge.config.settings import DataSettings
from smallforge.data.readers import registry as formats
from smallforge.data.readers.lines import read_lines
from smallforge.data.readers.options import ReadOptions
from smallforge.data.rows.cells import BadRow
from smallforge.data.rows.messages import Conversation, Fields
from smallforge.data.rows.prompt_template import PASSAGE, PromptTemplate
from smallforge.data.rows.row import Row, column_name
from smallforge.data.rows.shapes import PLAIN_PROMPTS, Shapes, refuse_unclear_prompt
from smallforge.system.console import log
from smallforge.system.errors import InputError

_COLUMNS = ("messages", "conversations", "instruction", "prompt", "text", "content")


def input_settings(trained: DataSettings, path: Path, **given: Any) -> DataSettings:
    """How to read an `--input` file: by the `given` settings, and else by the run's template."""
    data = DataSettings(**{key: value for key, value in given.items() if value is not None})
    idle = {
        "--no-header": data.no_header and not formats.has_header(path, data),
        "--sheet": data.sheet and formats.suffix_of(path) not in formats.WORKBOOKS,
    }
    for flag in filter(idle.get, idle):
        log.warning("%s has no effect on a file such as %s.", flag, path)
    if data.prompt_column or data.prompt_template or not trained.prompt_template:
        return data
    columns = PromptTemplate(trained.prompt_template).columns
    if len(columns) > 1 and not formats.is_table(path):
        log.warning(
            "The run's prompts were made as %r. Each line of %s is taken as a whole prompt.",
            *(trained.prompt_template, path),
        )
        return data
    log.info("Prompts are made as in training: %r.", trained.prompt_template)
    remembered = {"prompt_template": trained.prompt_template}
    return data.model_copy(update=remembered | {"no_header": data.no_header or trained.no_header})


def require_input(path: Path) -> None:
    if str(path) != "-" and not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to --input.")


def read_prompts(path: Path, data: DataSettings) -> list[Conversation]:
    """Returns a prompt for each line or row. The path `-` is standard input."""
    require_input(path)
    shapes = PromptShapes(data)
    if formats.is_table(path):
        options = ReadOptions(data, shapes, notes=[], keep_gaps=True)
        prompts = list(shapes.prompts(formats.rows_of(path, options)))
        for note in options.notes:
            log.warning("%s", note)
    else:
        lines = list(read_lines(None if str(path) == "-" else path, data.encoding))
        while lines and not lines[-1].strip():
            lines.pop()
        prompts = [shapes.prompt(Row(f"{path}, line {n}", text)) for n, text in enumerate(lines, 1)]
    if not prompts:
        raise InputError(f"{path} holds no prompts. Give one on each line, or a table of them.")
    if empty := [each.place for each in prompts if not last_message(each).strip()]:
        log.warning(
            "%d prompts are empty and are sent as they are, from %s on.", len(empty), empty[0]
        )
    return prompts


def last_message(prompt: Conversation) -> str:
    return str(prompt.messages[-1].get("content", ""))


def as_prompts(items: Any, template: str | None = None) -> list[Conversation]:
    """From Python: texts, lists of messages, or rows. A row that can fill `template` does."""
    plain, templated = (PromptShapes(DataSettings(prompt_template=t)) for t in (None, template))

    def prompt(item: Any, place: str) -> Conversation:
        fills = isinstance(item, Mapping) and templated.fits([*map(column_name, item)])
        values = {"messages": item} if isinstance(item, list) else item
        return (templated if fills else plain).prompt(Row(place, values))

    return [
        item if isinstance(item, Conversation) else prompt(item, f"Prompt {n}")
        for n, item in enumerate(items, start=1)
    ]


def _asking(text: str, place: str) -> Conversation:
    return Conversation([{"role": "user", "content": text}], None, place)


class PromptShapes(Shapes):
    """The rows that `Shapes` reads, of which the answers are optional and left out."""

    def __init__(self, data: DataSettings) -> None:
        if data.prompt_column and data.prompt_template:
            raise InputError("Give --prompt-column or --prompt-template, and not both.")
        unnamed = dict.fromkeys(("prompt_column", "prompt_template", "response_column"))
        super().__init__(data.model_copy(update=unnamed))
        self.named = bool(data.prompt_column)
        columns = [column_name(data.prompt_column)] if self.named else _COLUMNS
        self.known, self._own = [(name,) for name in columns], []
        self._template = PromptTemplate(data.prompt_template) if data.prompt_template else None
        if self._template:
            self.known = [self._template.columns]
        elif not self.named:
            self.known.append(PASSAGE.columns)
            self.known += [(name,) for name in PLAIN_PROMPTS if name not in _COLUMNS]

    def prompts(self, rows: Iterator[Row]) -> Iterator[Conversation]:
        return (self.prompt(row if row.values else Row(row.place, "")) for row in rows)

    def prompt(self, row: Row) -> Conversation:
        if isinstance(row.values, str):
            if not (self._template and row.values.strip()):
                return _asking(row.values, row.place)
            row = Row(row.place, {self._only_column(self._template, row.place): row.values})
        try:
            return self._prompt(Fields(row.values, "The row", self._ignored), row.place)
        except BadRow as error:
            raise InputError(f"{row.place}: {error}") from None

    def _only_column(self, template: PromptTemplate, place: str) -> str:
        if len(template.columns) > 1:
            raise InputError(
                f"{place} is plain text, and the prompt template needs the columns "
                f"{', '.join(template.columns)}. Give a table that has them."
            )
        return template.columns[0]

    def _prompt(self, fields: Fields, place: str) -> Conversation:
        if not self.fits(fields.names):
            raise BadRow(
                f"The columns are {', '.join(name[:40] for name in fields.names[:30])}. Expected: "
                f"{', '.join(map(' with '.join, self.known))}. Name another with --prompt-column, "
                "or several with --prompt-template."
            )
        column = next((s[0] for s in self.known if len(s) == 1 and s[0] in fields.left), None)
        if self._template:
            column = self._template.apply(fields)
        elif not (self.named or column in _COLUMNS) and set(PASSAGE.columns) <= set(fields.names):
            column = PASSAGE.apply(fields)
        elif column and not (self.named or column in _COLUMNS):
            refuse_unclear_prompt(column, fields)
        if column in ("messages", "conversations"):
            messages = self._reader.read(fields.take(column))
        else:
            messages = self.asked(fields, column) if column else []
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        messages, tools = self.framed(messages or _asking("", place).messages, fields)
        return Conversation(messages, tools, place)
