"""The flags for reading `--input`, and the JSON lines with which generate and chat answer it."""

import inspect
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from smallforge.cli import output
from smallforge.cli.options import Command, in_place_of
from smallforge.config.settings import DataSettings
from smallforge.system.errors import InputError

_PANEL = "Many prompts"
_BATCHES_AT_ONCE = 16
Input = Annotated[
    Path | None,
    typer.Option(
        "--input",
        help="Prompts, as lines or a table; - is standard input. Writes a JSON line for each.",
        rich_help_panel=_PANEL,
    ),
]
Column = Annotated[
    str | None, typer.Option(help="The column that holds the prompts.", rich_help_panel=_PANEL)
]
Template = Annotated[
    str | None,
    typer.Option(
        help='A prompt made of columns, as "{premise} / {hypothesis}". By default the run\'s.',
        rich_help_panel=_PANEL,
    ),
]
NoHeader = Annotated[
    bool,
    typer.Option(
        "--no-header", help="Name the columns of --input 1, 2, 3.", rich_help_panel=_PANEL
    ),
]
Sheet = Annotated[
    str | None, typer.Option(help="The sheet of a workbook to read.", rich_help_panel=_PANEL)
]
Encoding = Annotated[str, typer.Option(help="The encoding of --input.", rich_help_panel=_PANEL)]
BatchSize = Annotated[int, typer.Option(min=1, help="Prompts at a time.", rich_help_panel=_PANEL)]
Reading = dict[str, Any]
_READING = {
    "prompt_column": (Column, None),
    "prompt_template": (Template, None),
    "no_header": (NoHeader, False),
    "sheet": (Sheet, None),
    "encoding": (Encoding, "utf-8"),
}


def with_reading_flags(command: Command) -> Command:
    """Add the flags for reading `--input`. The command's `reading` gets those that are set."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())
    at = parameters.index(reading := signature.parameters["reading"])
    parameters[at : at + 1] = [
        reading.replace(name=name, annotation=kind, default=default)
        for name, (kind, default) in _READING.items()
    ]

    def call(**values: Any) -> None:
        given = {name: value for name in _READING if (value := values.pop(name, None))}
        command(reading=given, **values)

    return in_place_of(command, call, parameters)


def check(file: Path, prompt: str | None) -> None:
    """Refuse what can be refused before a model is loaded."""
    from smallforge.data.readers.prompts import require_input

    if prompt is not None:
        raise InputError("Give --prompt or --input, and not both.")
    require_input(file.expanduser())


def read(file: Path, trained: DataSettings, **reading: Any) -> list[Any]:
    """Read all the prompts first, so that a bad row is refused before any is answered."""
    from smallforge.data.readers.prompts import input_settings, read_prompts

    path = file.expanduser()
    return read_prompts(path, input_settings(trained, path, **reading))


def answer(
    prompts: list[Any],
    complete: Callable[[list[Any], dict[str, Any]], list[Any]],
    sampling: dict[str, Any],
    batch_size: int,
) -> None:
    """Answer a chunk at a time, so that an interrupted command has written what it finished."""
    from smallforge.data.readers.prompts import last_message

    chunk = _BATCHES_AT_ONCE * batch_size
    for first in range(0, len(prompts), chunk):
        seeded = {"seed": sampling["seed"] + first} if "seed" in sampling else {}
        some = prompts[first : first + chunk]
        with output.working():
            found = complete(some, sampling | seeded)
        lines = (
            {"row": row, "prompt": last_message(prompt), **asdict(each)}
            for row, (prompt, each) in enumerate(zip(some, found, strict=True), start=first + 1)
        )
        output.stream("".join(json.dumps(line) + "\n" for line in lines))
