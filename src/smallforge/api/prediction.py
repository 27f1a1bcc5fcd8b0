"""`predict`: every row of a file, with the model's prediction and its confidence."""

import codecs
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from smallforge.api.training import PathLike, load
from smallforge.data.readers.in_memory import as_spec, store_rows
from smallforge.data.readers.input_rows import InputRow, InputRows
from smallforge.data.readers.prompts import input_settings, last_message
from smallforge.data.row_writers import is_delimited, json_line, refuse_other_format, row_writer
from smallforge.data.rows.answer_columns import AnswerColumns
from smallforge.data.rows.cells import BadRow, json_text
from smallforge.data.rows.row import column_name
from smallforge.inference.decoding import BATCH_SIZE
from smallforge.inference.predictor import Prediction, Predictor
from smallforge.inference.schemas.given import GivenSchema, schema_file
from smallforge.runs.outputs import Destination, Input
from smallforge.system.console import each_warning_once, log, progress, quietly
from smallforge.system.errors import InputError

if TYPE_CHECKING:
    from smallforge.api.loaded_run import Run

ADDED = ("prediction", "confidence")
_BATCHES_AT_ONCE, _CHARACTERS_AT_ONCE = 32, 2_000_000
"""The rows of one window are sorted by length into batches. Memory does not grow past it."""
_NOTHING = Prediction("", 0.0)
OnRow = Callable[[dict[str, Any]], object]


def predict(
    model: "Run | PathLike",
    input: Any,
    output: PathLike | None = None,
    *,
    system: str | None = None,
    schema: GivenSchema = None,
    max_new_tokens: int | None = None,
    batch_size: int = BATCH_SIZE,
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    no_header: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    device: str = "cpu",
    trust_code: bool = False,
    on_row: OnRow | None = None,
) -> list[dict[str, Any]]:
    """Add the model's prediction and its confidence to each row of a file, table or list.

    Args:
        model: A loaded `Run`, or anything that `load` opens.
        input: A file, a list of texts or rows, or a table such as a DataFrame.
        output: The file to write the rows to. Its suffix chooses CSV or JSON lines.
        system: The system message. By default it is the run's own, and an empty one sends none.
        schema: A JSON schema, or its file, that the answers are held to. By default it is the run's
            own, and False leaves the answers free.
        max_new_tokens: The most tokens in an answer. The default is 256, unless the run needs more.
        batch_size: The number of rows that the model reads at once.
        prompt_column: The column that holds the text.
        prompt_template: A text made of several columns, as in `"{premise} / {hypothesis}"`.
        no_header: True says that the table has no header. Its columns are then named 1, 2, 3 and so
            on.
        sheet: The sheet of a workbook to read.
        encoding: The encoding of the input file.
        device: The device to load the model on, if it is not loaded yet.
        trust_code: True runs the Python code that a stored run or config names.
        on_row: A function that is called with each finished row.

    Returns:
        The rows in their order, each with all its columns, a `prediction` and a `confidence`. If
        the rows go to `output` or `on_row`, the list is empty and memory stays constant.

    Example:
        rows = smallforge.predict("runs/tickets", ["My card has not arrived."])
        print(rows[0]["prediction"], rows[0]["confidence"])
        smallforge.predict("runs/tickets", "new.csv", "labelled.csv")
    """
    from smallforge.api.predictors import predictor_for

    if batch_size < 1 or (max_new_tokens is not None and max_new_tokens < 1):
        raise InputError("--batch-size and --max-new-tokens must be 1 or more.")
    if output:
        refuse_other_format(Path(output))
    if isinstance(model, str | os.PathLike):
        model = load(model, device=device, trust_code=trust_code)
    predictor = predictor_for(model, system, schema, max_new_tokens, batch_size)
    if isinstance(input, list | tuple) and not (input or output):
        return []
    reading = {"prompt_column": prompt_column, "prompt_template": prompt_template}
    with _as_file(input) as path, ExitStack() as files:
        reads: list[Input] = [path, model.path, model.settings, schema_file(schema)]
        destination = Destination.file(output, reads=reads) if output else None
        trained = model.settings.data
        data = input_settings(
            trained, path, **reading, no_header=no_header, sheet=sheet, encoding=encoding
        )
        as_columns = model.settings.training.task == "fields" and is_delimited(Path(output or ""))
        fields = AnswerColumns(trained.response_column if as_columns else None)
        table, kept = _Table(InputRows(path, data, trained), fields), list[dict[str, Any]]()
        write = None
        if destination:
            # Excel reads a CSV file as UTF-8 only if it has a byte order mark.
            marked = is_delimited(destination.path) and _may_be_from_excel(path, data.encoding)
            file = files.enter_context(destination.open("utf-8-sig" if marked else "utf-8"))
            write = row_writer(file, destination.path, [*table.names.values(), *table.added])
        for row in table.predicted(predictor, batch_size):
            if write:
                write(row)
            if on_row or not write:
                (on_row or kept.append)(json.loads(json_line(row)))
    if destination:
        log.info("Wrote %s rows to %s.", f"{table.count:,}", destination.path)
    return kept


class _Table:
    """The input. It is read through once first, so that a bad row is refused before any work."""

    def __init__(self, rows: InputRows, fields: AnswerColumns) -> None:
        self.rows, self.fields, self.count = rows, fields, 0
        self.added = [*map(_field_column, fields.keys.values()), *ADDED]
        columns, empty, first_empty = dict[str, None](), 0, ""
        for cells, question in rows:
            self.count += 1
            columns |= dict.fromkeys(cells)
            try:
                for value in cells.values():
                    json_text(value)
            except BadRow as error:
                raise InputError(f"{question.place}: {error}") from None
            if not last_message(question).strip():
                empty, first_empty = empty + 1, first_empty or question.place
        if not self.count:
            raise InputError(f"{rows.path} holds no rows. Give a text on each line, or a table.")
        for note in rows.notes:
            log.warning("%s", note)
        if empty:
            log.warning(
                "%s rows have no text (first: %s). Their prediction is empty, with confidence 0.",
                *(f"{empty:,}", first_empty),
            )
        self.names = _output_names(list(columns), self.added)

    def predicted(self, predictor: Predictor, batch_size: int) -> Iterator[dict[str, Any]]:
        done, windows = 0, _windows(self.rows, _BATCHES_AT_ONCE * batch_size)
        with progress("Predicting") as update, each_warning_once():
            while window := _next_quietly(windows):
                has_text = [bool(last_message(row.question).strip()) for row in window]
                asked = [row.question for row, has in zip(window, has_text, strict=True) if has]
                with quietly():
                    found = iter(predictor(asked) if asked else [])
                for row, has in zip(window, has_text, strict=True):
                    text, confidence = next(found) if has else _NOTHING
                    cells = {self.names.get(name, name): v for name, v in row.cells.items()}
                    cells |= {_field_column(k): v for k, v in self.fields.split(text).items()}
                    yield cells | {"prediction": text, "confidence": float(f"{confidence:.4g}")}
                done += len(window)
                update(done / self.count, f"{done:,} of {self.count:,} rows")


def _field_column(key: str) -> str:
    return f"field_{key}" if column_name(key) in ADDED else key


def _output_names(columns: Sequence[str], added: Sequence[str]) -> dict[str, str]:
    """A column that is named like one of ours is kept under a name that is free."""
    ours = set(map(column_name, added))
    taken, names = ours | set(map(column_name, columns)), {}
    for column in columns:
        name = column
        if column_name(column) in ours:
            while column_name(name) in taken:
                name = f"previous_{name.strip()}"
            taken.add(column_name(name))
            log.warning("The input's column %s is kept as %s.", column, name)
        names[column] = name
    return names


def _windows(rows: Iterable[InputRow], most: int) -> Iterator[list[InputRow]]:
    window, characters = [], 0
    for row in rows:
        window.append(row)
        characters += sum(len(str(value)) for value in row.cells.values())
        if len(window) >= most or characters >= _CHARACTERS_AT_ONCE:
            yield window
            window, characters = [], 0
    if window:
        yield window


def _next_quietly(windows: Iterator[list[InputRow]]) -> list[InputRow] | None:
    """The first reading has already told the user how the file is laid out."""
    with quietly():
        return next(windows, None)


@contextmanager
def _as_file(given: Any) -> Iterator[Path]:
    """The input is read twice, so what comes through a pipe is first copied to a file."""
    if not isinstance(given, str | os.PathLike):
        # A list of texts is never taken for a list of files.
        yield Path(store_rows(given) if isinstance(given, list | tuple) else str(as_spec(given)))
        return
    path = Path(given).expanduser()
    if str(given) != "-" and not (path.is_fifo() or path.is_char_device()):
        yield path
        return
    with TemporaryDirectory() as folder, ExitStack() as files:
        source = sys.stdin.buffer if str(given) == "-" else files.enter_context(path.open("rb"))
        with (copy := Path(folder, f"input{path.suffix}")).open("wb") as file:
            shutil.copyfileobj(source, file)
        yield copy


def _may_be_from_excel(path: Path, encoding: str | None) -> bool:
    """Whether the file is not in UTF-8, begins with a byte order mark, or is a workbook."""
    if encoding and codecs.lookup(encoding).name != "utf-8":
        return True
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b"PK\x03"))
