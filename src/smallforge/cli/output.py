"""Results, on standard output."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from smallforge.cli.summary import summary
from smallforge.config.plan import Estimates, RunPlan
from smallforge.jobs.job import is_first_rank
from smallforge.jobs.result import Result
from smallforge.runs.log import finite
from smallforge.system.console import megabytes, printable, table


@contextmanager
def working() -> Iterator[None]:
    """What a library or a user's model prints meanwhile is progress, and goes to standard error."""
    with redirect_stdout(sys.stderr):
        yield


def show(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(finite(result)))
    else:
        print(printable(table([_line(k, v) for k, v in _flat(result) if v is not None])))


def _flat(result: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in result.items():
        if name.endswith("_by_source") and value:
            yield from ((f"{name.removesuffix('_by_source')}/{k}", v) for k, v in value.items())
        else:
            yield name, value


def _line(name: str, value: Any) -> list[str]:
    if name.endswith("_bytes"):
        return [name.removesuffix("_bytes"), megabytes(value)]
    return [name, number(value)]


def show_training(result: Result, as_json: bool) -> None:
    if not is_first_rank():
        return
    if as_json:
        show({k: v for k, v in asdict(result).items() if k not in ("history", "overview")}, True)
    elif result.overview:
        print(printable(summary(result, result.overview)))


def show_plan(plan: RunPlan, as_json: bool) -> None:
    entries, estimates = plan.entries(), asdict(plan.estimates)
    if not is_first_rank():
        return
    if as_json:
        show({"plan": entries, **estimates}, True)
        return
    rows = [
        [key, entry["source"], json.dumps(entry["value"], ensure_ascii=False).strip('"')]
        for key, entry in entries.items()
        if entry["value"] is not None
    ]
    print(printable(table([["setting", "source", "value"], *rows])), end="\n\n")
    print(f"Estimates for the whole run:\n{table(_estimates(plan.estimates))}")


def _estimates(found: Estimates) -> list[list[str]]:
    parameters = f"{found.parameters:,}, of which {found.trainable_parameters:,} are trained"
    if found.table_parameters:
        parameters += f" ({found.table_parameters:,} of the total are for n-grams)"
    return [
        ["parameters", parameters],
        ["steps", f"{found.steps:,}"],
        ["epochs", f"{found.passes:,.3g}" if found.passes < 100 else f"{found.passes:,.0f}"],
        ["targets", f"{found.tokens:,} tokens, labels or answers to learn from, over all epochs"],
        ["memory", f"{megabytes(found.memory_bytes)}, besides what Python and torch take"],
        ["disk", megabytes(found.disk_bytes)],
    ]


def number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"
    if isinstance(value, list) and all(isinstance(each, float) for each in value):
        return " to ".join(map(number, value))  # an interval
    return f"{value:,}" if type(value) is int else str(value)


def stream(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_table(rows: list[list[str]], notes: list[str]) -> None:
    print(printable("\n".join([table(rows), "", *notes])))
