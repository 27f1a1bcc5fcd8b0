"""Flags that several commands share. Those that are settings take their help from them."""

import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from smallforge.config.layering import FLAGS
from smallforge.config.settings import FIELDS
from smallforge.data.readers.in_memory import Specs

Command = Callable[..., None]
RunPath = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or its name on the Hub.")
]
Subject = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An architecture, FILE.py:Class, config.json, run or Hub model."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the Python code that the run names.")
]
System = Annotated[
    str | None,
    typer.Option(help="A system message. By default it is the one of training; '' sends none."),
]
Schema = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="Hold answers to this JSON schema; none lifts the run's own."
    ),
]

READING = (
    "dataset subset split encoding text_column prompt_column response_column "
    "prompt_template no_header sheet chosen_column rejected_column "
    "source_lang target_lang source_prefix token_dtype ignore_fields markers"
)
DATA = {
    "Data": "dataset val_dataset mix subset split encoding sheet no_header token_dtype",
    "Columns": "text_column prompt_column response_column prompt_template chosen_column "
    "rejected_column ignore_fields",
    "Translation": "source_lang target_lang both_directions source_prefix",
    "Tokenizer": "tokenizer target_tokenizer chat_template markers",
}
LAYERS = {"Settings": "recipe config set"}
LENGTH = {"Length": "max_steps max_tokens epochs max_minutes patience"}
STEP = {
    "Each step": "batch_size batch_tokens seq_len grad_accum lr optimizer loss seed carry_state",
    "Machine": "device bf16 fp16 compile parallel",
}
OUTPUT = {
    "Output": "output_dir log_every eval_every save_every keep_last push hf_repo wandb "
    "wandb_project tensorboard"
}
TRAINING = (
    {"Model": "model size task ngram_model allow_leak"} | DATA | LENGTH | STEP | OUTPUT | LAYERS
)
BASE = {"Base": "lora qlora partial reset_embeddings beta"}
CHECKPOINT = {"Another script's checkpoint": "model size tokenizer set"}
SAMPLING = {"Sampling": "max_new_tokens temperature top_k top_p sampling_seed"}

_SPELLINGS = {
    "max_steps": ["--max-steps", "--iters"],
    "seq_len": ["--seq-len", "--chunk-size"],
    "sampling_seed": ["--seed"],
    "compile": ["--compile/--no-compile"],
    "ngram_model": ["--ngram-model/--no-ngram-model"],
}
_NO_SETTING: dict[str, tuple[Any, str]] = {
    "recipe": (str, "The settings of an original script: cozet, ripple, tmt, lumia or translator."),
    "config": (str, "A YAML file of settings, or the name of a size."),
    "set": (list[str], "Any setting, as section.key=value. May be repeated."),
    "bf16": (bool, "Mixed precision in bfloat16."),
    "fp16": (bool, "Mixed precision in float16, with loss scaling."),
    "max_new_tokens": (int, "The most tokens to write; 256 unless the run needs more."),
    "temperature": (float, "0 is greedy. By default 0.8, or 0 if the run has one right answer."),
    "top_k": (int, "Draw from this many of the likeliest tokens."),
    "top_p": (float, "Draw from the likeliest tokens that hold this much probability."),
    "sampling_seed": (int, "Makes the draw repeatable."),
}


def checkpoint_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the flags that describe another script's checkpoint out of `flags`."""
    names = next(iter(CHECKPOINT.values())).split()
    return {name: flags.pop(name) for name in names if name in flags}


def with_flags(panels: dict[str, str]) -> Callable[[Command], Command]:
    """Add flags to a command. Its `**flags` gets those that the user typed."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [_flag(name, panel) for panel, names in panels.items() for name in names.split()]

        def call(**values: Any) -> None:
            typed = {
                name.removeprefix("sampling_"): value
                for name, value in values.items()
                if value is not None or name in signature.parameters
            }
            for name in typed.keys() & {"dataset", "val_dataset"}:
                typed[name] = Specs(typed[name])
            command(**typed)

        return in_place_of(command, call, own + added)

    return decorate


def in_place_of(command: Command, call: Command, parameters: list[inspect.Parameter]) -> Command:
    """Make the parser take `call` for the command, with these flags."""
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call


def _flag(name: str, panel: str) -> inspect.Parameter:
    if name in _NO_SETTING:
        kind, text = _NO_SETTING[name]
    else:
        field = FIELDS[FLAGS[name]]
        kind, text = _plain(field.annotation), (field.description or "").replace("`", "")
        kind = list[str] if name in ("dataset", "val_dataset") else kind
    spellings = _SPELLINGS.get(name, [f"--{name.replace('_', '-')}"])
    option = typer.Option(*spellings, help=text, rich_help_panel=panel, show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _plain(kind: Any) -> Any:
    """The type for the parser. Ranges and choices are checked with the settings."""
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind if kind in (bool, int, float) else str
