"""generate."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from smallforge import api
from smallforge.cli import options, output
from smallforge.cli.options import Device, Json, RunPath, TrustCode, with_flags


@with_flags(options.SAMPLING)
def generate(
    run: RunPath,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    device: Device = "auto",
    json: Json = False,
    trust_code: TrustCode = False,
    **sampling: Any,
) -> None:
    """Continue a text."""
    with output.working():
        loaded = api.load(run, device=device, trust_code=trust_code)
        loaded.generate(prompt, **sampling | {"max_new_tokens": 0})  # refuses before any output
        whole = loaded.complete(prompt, **sampling) if json else None
    if whole:
        output.show(asdict(whole), json)
        return
    output.stream(prompt + " " * (loaded.tokenizer.kind == "ids"))
    loaded.complete(prompt, on_text=output.stream, **sampling)
    output.stream("\n")
