"""The keywords of the Python functions, as types that let an editor complete and check them.

The settings validate every value, so at run time only `signatures.py` reads this file. None leaves
a value to smallforge. A keyword that is a setting takes its description from `config/settings.py`.
`tests/test_keywords.py` fails if a command has a flag that is missing here.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from smallforge.jobs.hooks import EpochCallback

if TYPE_CHECKING:
    from torch import nn

    from smallforge.inference.schemas.given import GivenSchema

PathLike = str | os.PathLike[str]


class SetOption(TypedDict, total=False):
    set: Mapping[str, Any] | Iterable[str] | None
    """This changes any setting by its full name, as in `{"optimizer.schedule": "cosine"}`."""


class ConfigOptions(SetOption, total=False):
    config: PathLike | None
    """Settings are read from this YAML file. The name of a size works too."""


class TextOptions(TypedDict, total=False):
    subset: str | None
    split: str | None
    encoding: str | None
    text_column: str | None


class LanguageOptions(TypedDict, total=False):
    source_lang: str | None
    target_lang: str | None


class ReadingOptions(TextOptions, LanguageOptions, total=False):
    prompt_column: str | None
    response_column: str | None
    prompt_template: str | None
    chosen_column: str | None
    rejected_column: str | None
    no_header: bool | None
    sheet: str | None
    source_prefix: str | None
    token_dtype: Literal["uint16", "uint32"] | None
    ignore_fields: str | list[str] | None
    markers: Literal["tokens", "text"] | None


class EvaluateOptions(ReadingOptions, total=False):
    chunk_size: int | None
    """This is another name for `seq_len`."""


class CorpusOptions(TypedDict, total=False):
    val_dataset: Any
    tokenizer: PathLike | None


class ShapeOptions(TypedDict, total=False):
    size: str | None
    seq_len: int | None
    chunk_size: int | None
    """This is another name for `seq_len`."""


class LengthOptions(TypedDict, total=False):
    max_steps: int | None
    iters: int | None
    """This is another name for `max_steps`."""
    max_tokens: int | None
    epochs: float | None


class DeviceOptions(TypedDict, total=False):
    device: str | None
    bf16: bool | None
    """Training uses mixed precision in bfloat16."""
    fp16: bool | None
    """Training uses mixed precision in float16, with loss scaling."""
    compile: bool | None


class IntervalOptions(TypedDict, total=False):
    log_every: int | None
    eval_every: int | None
    save_every: int | None


class PublishingOptions(TypedDict, total=False):
    keep_last: int | None
    push: bool | None
    hf_repo: str | None
    wandb: bool | None
    wandb_project: str | None
    tensorboard: bool | None


class CompareOptions(
    LengthOptions,
    ShapeOptions,
    CorpusOptions,
    ReadingOptions,
    DeviceOptions,
    IntervalOptions,
    ConfigOptions,
    total=False,
):
    output_dir: PathLike | None
    max_minutes: float | None
    mix: Sequence[float] | str | None
    both_directions: bool | None
    target_tokenizer: PathLike | None
    chat_template: Literal["base", "own"] | None
    patience: int | None
    batch_size: int | None
    batch_tokens: int | None
    grad_accum: int | None
    lr: float | None
    optimizer: str | None
    loss: str | None
    seed: int | None
    carry_state: bool | None
    parallel: Literal["ddp", "fsdp"] | None
    recipe: str | None
    """The run starts from a script's settings: `cozet`, `ripple`, `tmt`, `lumia`, `translator`."""


class TrainOptions(CompareOptions, PublishingOptions, total=False):
    task: str | None
    ngram_model: bool | None
    allow_leak: bool | None


class BaseOptions(TypedDict, total=False):
    lora: bool | None
    qlora: bool | None
    partial: bool | None
    reset_embeddings: bool | None
    beta: float | None


class TrainArguments(TrainOptions, total=False):
    """These add the arguments that `train` names itself, for its overloads and for `finetune`."""

    model: "str | nn.Module | None"
    trial: Any
    epoch_callback: EpochCallback | None
    trust_code: bool
    started: float | None
    overview: bool


class FinetuneOptions(TrainArguments, BaseOptions, total=False):
    pass


class TuneOptions(TrainOptions, BaseOptions, total=False):
    model: str | None
    base: PathLike | None


class ResumeOptions(LengthOptions, IntervalOptions, PublishingOptions, SetOption, total=False):
    max_minutes: float | None
    """The run trains for this many minutes more."""
    dataset: Any
    val_dataset: Any
    device: str | None
    compile: bool | None
    parallel: Literal["ddp", "fsdp"] | None


class PrepareOptions(TextOptions, CorpusOptions, ConfigOptions, total=False):
    pass


class CheckOptions(ShapeOptions, LanguageOptions, SetOption, total=False):
    pass


class ProbeOptions(ShapeOptions, CorpusOptions, SetOption, total=False):
    dataset: PathLike | list[str] | None
    text_column: str | None
    encoding: str | None
    max_steps: int | None
    iters: int | None
    """This is another name for `max_steps`."""
    batch_size: int | None
    lr: float | None
    seed: int | None
    device: str | None


class SamplingOptions(TypedDict, total=False):
    max_new_tokens: int
    """The model writes at most this many tokens. The default is 256, unless the run needs more."""
    temperature: float
    """0 is greedy. The default is 0.8, or 0 for a run whose prompts have one right answer."""
    top_k: int | None
    """Each token is drawn from this many of the likeliest."""
    top_p: float | None
    """Each token is drawn from the likeliest ones that together hold this much probability."""
    seed: int | None
    """The same seed draws the same text."""


class AnswerOptions(SamplingOptions, total=False):
    schema: "GivenSchema"
    """The text is held to this JSON schema, given as a dict or a file. False leaves it free."""
    batch_size: int
    """This many prompts of a list are decoded at once. The default is 64."""


class GenerateOptions(AnswerOptions, total=False):
    on_text: Callable[[str], object] | None
    """This is called with each new piece of text as it is written. It needs a single prompt."""


class SearchOptions(TypedDict, total=False):
    beam: int
    """Beam search keeps this many hypotheses. 1 is greedy. The default is the run's own, or 5."""
    batch_size: int
    """This many sentences are translated at once. The default is 64."""
    length_penalty: float
    """A higher value favours longer translations. The default is 1."""
