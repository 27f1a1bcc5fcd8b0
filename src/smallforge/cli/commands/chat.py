"""chat."""

import io
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from smallforge import api
from smallforge.cli import many, options, output
from smallforge.cli.options import Device, Json, RunPath, TrustCode, with_flags
from smallforge.system.console import log
from smallforge.system.errors import InputError


@with_flags(options.SAMPLING)
@many.with_reading_flags
def chat(
    run: RunPath,
    prompt: Annotated[str | None, typer.Option(help="Answer this one message, and stop.")] = None,
    system: options.System = None,
    schema: options.Schema = None,
    file: many.Input = None,
    *,
    reading: many.Reading,
    batch_size: many.BatchSize = 64,
    device: Device = "auto",
    json: Json = False,
    trust_code: TrustCode = False,
    **flags: Any,
) -> None:
    """Talk to a model. Each line is a message; /reset forgets, and /exit or Ctrl-D ends."""
    from smallforge.inference.sampling import Sampling

    if file:
        many.check(file, prompt)
        with output.working():
            loaded = api.load(run, device=device, trust_code=trust_code)
            each = loaded.conversation(system, schema=schema)
        prompts = many.read(file, loaded.settings.data, **reading)
        many.answer(
            prompts,
            lambda some, draw: each.answer_each(some, loaded.sampling(**draw), batch_size),
            flags,
            batch_size,
        )
        return
    if json and prompt is None:
        raise InputError("--json prints one answer, so it needs --prompt.")
    Sampling(**flags)  # refuses a bad value before the model is loaded
    with output.working():
        loaded = api.load(run, device=device, trust_code=trust_code)
        conversation, sampling = (
            loaded.conversation(system, schema=schema),
            loaded.sampling(**flags),
        )
        whole = conversation.ask(prompt or "", sampling) if json else None
    if whole:
        output.show(asdict(whole), json)
        return
    for message in _typed() if prompt is None else [prompt]:
        if prompt is None and message == "/reset":
            conversation.turns.clear()
            continue
        try:
            conversation.ask(message, sampling, output.stream)
        except InputError as error:
            if prompt is not None:
                raise
            log.warning("%s", error)
        output.stream("\n")


def _typed() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        # A line that is not UTF-8 then gets as far as `ask`, which refuses that line alone.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line.strip()
