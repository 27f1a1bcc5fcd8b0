"""predict."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from smallforge.cli import many, options, output
from smallforge.cli.options import Device, Json, TrustCode
from smallforge.system.console import printable


@many.with_reading_flags
def predict(
    run: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run, an export, a GGUF file or a Hub model.")
    ],
    file: Annotated[
        Path, typer.Option("--input", help="A table, or a text on each line; - is standard input.")
    ],
    kept: Annotated[
        Path | None,
        typer.Option("--output", help="JSON lines, or CSV by the suffix. By default, printed."),
    ] = None,
    system: options.System = None,
    schema: options.Schema = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The longest answer; 256 unless the run needs more.")
    ] = None,
    *,
    reading: many.Reading,
    batch_size: many.BatchSize = 64,
    device: Device = "auto",
    json: Json = False,
    trust_code: TrustCode = False,
) -> None:
    """Add the model's prediction and its confidence to each row of a file."""
    from smallforge.api import prediction
    from smallforge.data.row_writers import json_line

    results, count, rows = sys.stdout, 0, []

    def take(row: dict[str, Any]) -> None:
        nonlocal count
        count += 1
        if json and not kept:
            rows.append(row)
        elif not kept:
            line = json_line(row)
            results.write(printable(line) if results.isatty() else line)

    with output.working():
        prediction.predict(
            run,
            file,
            kept,
            system=system,
            schema=schema,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            device=device,
            trust_code=trust_code,
            on_row=take,
            **reading,
        )
    if json:
        where = {"output": str(kept)} if kept else {"predictions": rows}
        output.show({"rows": count, **where}, json)
