"""eval."""

from typing import Annotated, Any

import typer

from smallforge import api
from smallforge.cli import options, output
from smallforge.cli.options import Device, Json, RunPath, TrustCode, with_flags


@with_flags({"Data": options.READING, "Batches": "seq_len batch_size"})
def evaluate(
    run: RunPath,
    beam: Annotated[int, typer.Option(help="The beam for a translator's BLEU and chrF.")] = 5,
    device: Device = "auto",
    json: Json = False,
    trust_code: TrustCode = False,
    **flags: Any,
) -> None:
    """Score a run on all of --dataset, or else on its own validation data."""
    with output.working():
        scores = api.load(run, device=device, trust_code=trust_code).evaluate(beam=beam, **flags)
    output.show(scores, json)
