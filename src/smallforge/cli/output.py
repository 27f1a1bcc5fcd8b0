"""Results, on standard output."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from smallforge.runs.log import finite
from smallforge.system.console import printable, table
from smallforge.training.job import Result, is_first_rank


@contextmanager
def working() -> Iterator[None]:
    """What a library or a user's model prints meanwhile is progress, and no result."""
    with redirect_stdout(sys.stderr):
        yield


def show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(finite(result)))
    else:
        print(printable(table([[k, number(v)] for k, v in result.items() if v is not None])))


def show_training(result: Result, as_json: bool) -> None:
    if is_first_rank():
        show({name: value for name, value in asdict(result).items() if name != "history"}, as_json)


def number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"
    return f"{value:,}" if type(value) is int else str(value)


def stream(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_table(rows: list[list[str]], notes: list[str]) -> None:
    print(printable("\n".join([table(rows), "", *notes])))
