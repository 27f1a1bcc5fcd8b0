"""train, finetune and resume."""

from typing import Annotated, Any

import typer

from smallforge import api
from smallforge.cli import options, output, process
from smallforge.cli.options import Json, RunPath, TrustCode, with_flags

Preview = Annotated[
    bool,
    typer.Option("--preview", help="Show a few examples as they would be trained on, and stop."),
]


@with_flags(options.TRAINING)
def train(
    json: Json = False, preview: Preview = False, trust_code: TrustCode = False, **flags: Any
) -> None:
    """Train a language model from scratch, or a translator with --model translator."""
    _train(json, preview, trust_code, flags)


@with_flags(options.BASE | options.TRAINING)
def finetune(
    base: Annotated[str, typer.Argument(help="A run, a file of weights, or a transformers model.")],
    json: Json = False,
    preview: Preview = False,
    trust_code: TrustCode = False,
    **flags: Any,
) -> None:
    """Go on training a run or a Hub model on new data."""
    _train(json, preview, trust_code, flags | {"base": base})


def _train(json: bool, preview: bool, trust_code: bool, flags: dict[str, Any]) -> None:
    if preview:
        from smallforge.training.preview import preview_of

        with output.working():
            settings = api.settings_of(flags.get("dataset"), flags.get("model"), flags)
            text = preview_of(settings, trust_code)
        output.show({"preview": text}, True) if json else output.stream(text + "\n")
        return
    with output.working():
        result = api.train(trust_code=trust_code, started=process.STARTED, **flags)
    output.show_training(result, json)


@with_flags(
    {"Changes": "dataset val_dataset max_steps max_tokens epochs device compile parallel set"}
    | options.OUTPUT
)
def resume(run: RunPath, json: Json = False, trust_code: TrustCode = False, **flags: Any) -> None:
    """Continue an interrupted run exactly."""
    with output.working():
        result = api.resume(run, trust_code=trust_code, **flags)
    output.show_training(result, json)
