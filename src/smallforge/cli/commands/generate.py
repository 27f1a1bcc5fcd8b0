"""generate."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from smallforge import api
from smallforge.cli import many, options, output
from smallforge.cli.options import Device, Json, RunPath, TrustCode, with_flags


@with_flags(options.SAMPLING | options.CHECKPOINT)
@many.with_reading_flags
def generate(
    run: RunPath,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    schema: options.Schema = None,
    file: many.Input = None,
    *,
    reading: many.Reading,
    batch_size: many.BatchSize = 64,
    device: Device = "auto",
    json: Json = False,
    trust_code: TrustCode = False,
    **sampling: Any,
) -> None:
    """Continue a text, or each of a file of them."""
    sampling["schema"] = schema
    described = options.checkpoint_flags(sampling)
    if file:
        many.check(file, prompt or None)
        with output.working():
            loaded = api.load(run, device=device, trust_code=trust_code, **described)
        prompts = many.read(file, loaded.settings.data, **reading)
        many.answer(
            prompts,
            lambda some, draw: loaded.complete(some, batch_size=batch_size, **draw),
            sampling,
            batch_size,
        )
        return
    with output.working():
        loaded = api.load(run, device=device, trust_code=trust_code, **described)
        no_tokens: dict[str, Any] = sampling | {"max_new_tokens": 0}
        loaded.generate(prompt, **no_tokens)  # refuses before any output
        whole = loaded.complete(prompt, **sampling) if json else None
    if whole:
        output.show(asdict(whole), json)
        return
    if not loaded.model.translates:  # an encoder-decoder answers, and does not go on
        output.stream(prompt + " " * (loaded.tokenizer.kind == "ids"))
    loaded.complete(prompt, on_text=output.stream, **sampling)
    output.stream("\n")
