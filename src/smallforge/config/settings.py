"""Every setting, with its default. The reference in the manual is generated from this file."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)
from pydantic.fields import FieldInfo

from smallforge.config.model_names import names_code

LARGEST_SIZE = 2**24
Count = Annotated[int, Field(gt=0, lt=2**63)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
"""Of something that takes memory."""
Positive = Annotated[float, Field(gt=0, le=1e30)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Share = Annotated[float, Field(ge=0, lt=1)]
MOST_DATASETS = 2000


def _specs(value: Any) -> Any:
    """One data set is stored as its name, however it was given."""
    if not isinstance(value, list | tuple):
        return value
    if len(value) > MOST_DATASETS:
        raise ValueError(f"name at most {MOST_DATASETS} data sets, or else their folder")
    return list(value) if len(value) > 1 else next(iter(value), None)


def _weights(value: Any) -> Any:
    if isinstance(value, str):
        return re.split(r"\s*[,:\s]\s*", value.strip())
    return [value] if isinstance(value, int | float) else value


def _optimizer(name: str) -> str:
    if not names_code(name) and (name := name.lower()) not in ("muon", "adamw"):
        raise ValueError("it should be 'muon', 'adamw', FILE.py:Class or package.module:Class")
    return name


def _function(name: str) -> str:
    if not names_code(name):
        raise ValueError("it should be FILE.py:function or package.module:function")
    return name


Specs = Annotated[str | list[str] | None, BeforeValidator(_specs)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def is_open(self, key: str) -> bool:
        """Whether the user left `key` for smallforge to choose."""
        return key not in self.model_fields_set


class ModelSettings(Section):
    """Any other key goes to the architecture, a custom model or a `transformers` config."""

    model_config = ConfigDict(extra="allow")

    name: str = "gpt"
    """The model to build: an architecture, `FILE.py:Class`, `package.module:Class`, or a
    `transformers` type or config."""
    size: str | None = None
    """The size of the model, out of those that `smallforge models` lists."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def label(self) -> str:
        """The name without the place that a class comes from."""
        return self.name.rpartition(":")[2]


class DataSettings(Section):
    dataset: Specs = None
    """The data: a file, folder, glob, built-in name or Hub data set. It may be given several
    times."""
    mix: Annotated[list[Positive] | None, BeforeValidator(_weights)] = None
    """How often each of several data sets is drawn from, as weights such as 3,1. Without it, every
    row is read once in each epoch."""
    val_dataset: Specs = None
    """The validation data, which may be given several times. Without it, a part of each data set is
    held out."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the data to hold out for validation. By default it is 5%, and at most about 2
    MB. A small file of rows with answers gives up to 20%."""
    val_rows: Count = 500
    """If a Hub data set has no validation split, this many of its first rows are held out."""
    split_seed: Whole = 0
    """The seed that decides which rows are held out."""
    stratify: bool = False
    """Hold out the same share of the rows of each distinct answer. The `labels` task turns this
    on."""
    subset: str | None = None
    """The subset of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set to train on."""
    max_bytes: Count | None = None
    """Train on at most this many bytes of each data set."""
    encoding: str = "utf-8"
    """The encoding of text files."""
    no_header: bool = False
    """Read tables as having no header row. Their columns are then named 1, 2, 3 and so on."""
    sheet: str | None = None
    """The sheet of a workbook to read. By default, every sheet that has the needed columns is
    read."""
    text_column: str | None = None
    """The column that holds the text. By default it is `text` or `content`."""
    prompt_column: str | None = None
    """The column that holds the prompt, or the text to label."""
    prompt_template: str | None = None
    """Build each prompt from several columns, as in "{premise} / {hypothesis}"."""
    response_column: str | None = None
    """The column that holds the answer or label. Several, as A,B,C, make a JSON object."""
    chosen_column: str | None = None
    """The column that holds the better of two answers."""
    rejected_column: str | None = None
    """The column that holds the worse of two answers."""
    train_on: Literal["answers", "all"] = "answers"
    """Whether the model learns only the assistant's answers in a conversation, or all of its
    tokens."""
    source_lang: str | None = None
    """The language to translate from."""
    target_lang: str | None = None
    """The language to translate into."""
    both_directions: bool = False
    """Train one model to translate in both directions between the two languages."""
    source_prefix: str | None = None
    """The text to put before each source, such as "summarize: ". It replaces T5's "translate A to
    B: "."""
    tokenizer: str | None = None
    """The tokenizer: `char`, `byte`, `bpe`, `bpe:N` for N tokens, a Hub name or a path. By default
    it is `bpe`."""
    vocabulary_factor: Annotated[int, Field(ge=1, le=16)] = 1
    """Multiply the vocabulary size that `bpe` chooses for running text by this factor."""
    target_tokenizer: str | None = None
    """A separate tokenizer for the target language."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The integer type of the token ids in a `.bin` file that does not record it."""
    vocab_size: Size | None = None
    """The vocabulary size of `synthetic` data, or of token files that come without a tokenizer."""
    ignore_fields: str | list[str] = ""
    """The fields of rows and messages to ignore, separated by commas, as in `label,images`."""
    chat_template: Literal["base", "own"] = "base"
    """`base` uses the tokenizer's chat template if it has one. `own` always uses smallforge's."""
    markers: Literal["tokens", "text"] = "tokens"
    """Whether a special token that is spelled out in plain text is read as that token (`tokens`) or
    as ordinary characters (`text`)."""
    reader_version: Annotated[int, Field(ge=1, le=3)] = 3
    """The version of the rules for reading data. A run keeps its version, so that it resumes on the
    same tokens."""

    @property
    def datasets(self) -> list[str]:
        return _listed(self.dataset)

    @property
    def val_datasets(self) -> list[str]:
        return _listed(self.val_dataset)


def _listed(specs: str | list[str] | None) -> list[str]:
    return specs if isinstance(specs, list) else [specs] if specs else []


class TaskSettings(Section):
    """Every key goes to the task, whose `Options` class declares and validates it."""

    model_config = ConfigDict(extra="allow")


class TrainingSettings(Section):
    task: Annotated[str, AfterValidator(str.lower)] | None = None
    """What to learn: `text`, `chat`, `preferences`, `translation`, `labels` or `fields`."""
    max_steps: Count | None = None
    """Stop after this many optimiser updates."""
    max_tokens: Count | None = None
    """Stop after this many target tokens."""
    epochs: Positive | None = None
    """Stop after this many passes over the data."""
    max_minutes: Positive | None = None
    """A time budget for the whole command, in minutes. Settings that you leave open are chosen to
    suit it."""
    batch_size: Size = 16
    """The number of sequences in one forward pass (a micro-batch) on each device."""
    batch_tokens: Size | None = None
    """Fill each batch of conversations or sentence pairs up to this many tokens, padding
    included."""
    seq_len: Size = 128
    """The length in tokens of a training sequence of text, or the most tokens in a conversation or
    sentence."""
    grad_accum: Annotated[int, Field(gt=0, le=2**16)] = 1
    """Accumulate the gradients of this many micro-batches before each optimiser step."""
    order: Literal["shuffled", "cyclic", "random"] = "shuffled"
    """`shuffled` reads the data in a new order each epoch, and `cyclic` repeats one shuffled order.
    `random` draws each window of text independently."""
    seed: Whole = 0
    """The seed for the initial weights, the order of the data and dropout."""
    device: str = "auto"
    """The device to use. `auto` takes a CUDA GPU if there is one, then Apple's MPS, and otherwise
    the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "cuda-fp16"] = "auto"
    """The precision of the arithmetic. `auto` is bf16 on CUDA and float32 elsewhere. `cuda-fp16`
    uses fp16 only on CUDA."""
    compile: bool = False
    """Compile the model with `torch.compile`. By default, only a long pretraining run on a GPU is
    compiled."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """How the processes of `torchrun` share the model. `ddp` gives each a copy, and `fsdp` gives
    each a part."""
    carry_state: bool = False
    """Let each row of a batch continue its text in the next batch, and keep the model's recurrent
    state between the two."""
    loss: Annotated[str, AfterValidator(_function)] | None = None
    """A custom loss, as `FILE.py:function`. `function(logits, targets)` returns a loss for each
    target."""
    label_smoothing: Share = 0.0
    """The amount of label smoothing in the training loss. The validation loss is never smoothed."""
    beta: Positive = 0.1
    """The beta of training on chosen and rejected answers. A higher one keeps the model nearer to
    its base."""
    ngram_model: bool | None = None
    """Blend the network's predictions with an n-gram model of the training text. By default, the
    time budget decides."""
    embedding_init: Literal["random", "counts"] = "random"
    """How the token embeddings of a new built-in model start. `counts` gives similar vectors to
    tokens that have similar neighbours in the training text."""
    sampled_tokens: Whole | None = None
    """On running text, train with a softmax over a sample of this many tokens of the vocabulary. 0
    uses all of them."""
    patience: Count | None = None
    """Stop after this many evaluations in a row without a new best score."""
    max_bad_steps: Count = 10
    """Stop after this many steps in a row whose loss or gradient is not finite."""
    allow_leak: bool = False
    """Train a custom model even though the causality check finds that it can see later tokens."""


class OptimizerSettings(Section):
    name: Annotated[str, AfterValidator(_optimizer)] = "muon"
    """The optimiser: `muon`, `adamw` or `FILE.py:Class`. `muon` uses Muon for the hidden matrices
    and AdamW for the rest."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for a custom optimiser's constructor, as `{momentum: 0.9}`."""
    lr: Positive = 3e-3
    """The peak learning rate. By default it is chosen from the model's width."""
    embedding_lr_ratio: Positive = 1.0
    """The learning rate of the embeddings and the head, as a share of `lr`."""
    adapters: Literal["adamw", "muon"] = "adamw"
    """The rule that updates LoRA's adapters. `muon` moves them at four times `lr`."""
    ngram_lr: Positive = 0.1
    """The peak learning rate of the n-gram embeddings."""
    ngram_restart: bool = True
    """Reset the n-gram embeddings at each epoch, so that they have not memorised the text that is
    being read."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """AdamW's betas."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: Share = 0.9
    """Muon's momentum."""
    weight_decay: NonNegative = 0.1
    """The weight decay. It is not applied to norms, gains, biases, adapters or n-gram
    embeddings."""
    clip: NonNegative = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: Whole | None = None
    """The number of steps over which the learning rate rises. If `warmup_ratio` is given too, the
    shorter warm-up is used."""
    warmup_ratio: Share | None = None
    """The warm-up as a share of the run. If neither this nor `warmup_steps` is given, it is 2%."""
    hold_ratio: Share = 0.0
    """The share of the time after the warm-up for which the learning rate stays at its peak."""
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The learning rate at the end, as a share of the peak."""

    @property
    def is_custom(self) -> bool:
        return names_code(self.name)


class EvaluationSettings(Section):
    every: Whole = 250
    """The number of steps between evaluations. With 0, only the last step is evaluated."""
    each_epoch: bool = False
    """Also evaluate at the end of each epoch."""
    max_tokens: Count | None = None
    """Score only about this many tokens of the validation data. They are evenly spread, and the
    same each time."""
    batch_size: Size | None = None
    """The number of sequences in an evaluation batch."""
    part: Literal["all", "first_half", "second_half"] = "all"
    """The part of the validation data to score. One half can then choose a model, and the other
    give a fair score for it."""
    metric: Annotated[str, AfterValidator(str.lower)] = "loss"
    """The validation score that decides which weights are best, such as `bleu` or `exact_match`."""
    train_loss: bool = False
    """Also score a sample of the training data without dropout."""


class OutputSettings(Section):
    dir: str | None = None
    """The run folder. By default it is a new one under `runs/`."""
    log_every: Count = 10
    """The number of steps between rows of the log."""
    show: list[str] = Field(default_factory=list)
    """Metrics of the log to print while training, such as `C,H,R` or `exit_rate_*`."""
    save_every: Whole = 250
    """The number of steps between checkpoints. With 0, one is saved only at the end or on an
    interruption."""
    keep_last: Whole = 2
    """The number of checkpoints to keep, or 0 for all. Unless you give it, a finished run keeps
    only one."""
    save_epochs: bool = False
    """Keep the weights of each epoch."""
    auto_resume: bool = False
    """Resume the run in `dir` if there is one, and otherwise start a new one."""
    push: bool = False
    """Upload each new best model, and the final one, to the Hub repository."""
    hf_repo: str | None = None
    """The Hub repository, as `OWNER/NAME`."""
    wandb: bool = False
    """Log to Weights & Biases."""
    wandb_project: str | None = None
    """The Weights & Biases project. By default, wandb's own settings decide."""
    tensorboard: bool = False
    """Log to TensorBoard."""


class BaseSettings(Section):
    path: str | None = None
    """The model to fine-tune: a run, a file of weights or a `transformers` model."""
    partial: bool = False
    """Load only those weights of the base that fit the model, and list the others."""
    reset_embeddings: bool = False
    """Initialise the embeddings and the output layer afresh, as a new vocabulary needs."""


class LoraSettings(Section):
    enabled: bool = False
    """Train low-rank adapters (LoRA), and freeze the rest of the model."""
    quantize: bool = False
    """Hold the frozen linear layers in 4-bit NF4 (QLoRA)."""
    rank: Annotated[int, Field(gt=0, le=2**14)] = 8
    """The rank of each adapter."""
    alpha: Positive = 16
    """An adapter's output is scaled by alpha / rank."""
    dropout: Share = 0.0
    """The dropout rate on an adapter's input."""
    targets: list[str] = Field(default_factory=list)
    """The layers to adapt, each by the last part of its name. By default every hidden linear layer
    is adapted."""
    trained_tokens: list[str] = Field(default_factory=list)
    """The tokens whose embeddings are trained too. By default they are the chat template's special
    tokens, if the base cannot end an answer."""

    @model_validator(mode="after")
    def _quantize_needs_adapters(self) -> "LoraSettings":
        if self.quantize:
            vars(self)["enabled"] = True
            self.model_fields_set.add("enabled")
        return self


class Settings(Section):
    model: ModelSettings = Field(default_factory=ModelSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    task: TaskSettings = Field(default_factory=TaskSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    base: BaseSettings = Field(default_factory=BaseSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)

    @property
    def training_code(self) -> dict[str, str]:
        """The custom optimiser and loss, if there are any, by their setting."""
        names = {"optimizer.name": self.optimizer.name, "training.loss": self.training.loss}
        return {key: name for key, name in names.items() if name and names_code(name)}

    def flat(self, *, given_only: bool = False) -> dict[str, Any]:
        """The values by `section.key`."""
        return {
            f"{name}.{key}": value
            for name in Settings.model_fields
            for key, value in getattr(self, name)
            .model_dump(mode="json", exclude_unset=given_only)
            .items()
        }


FIELDS: dict[str, FieldInfo] = {
    f"{section}.{key}": field
    for section, info in Settings.model_fields.items()
    for key, field in info.annotation.model_fields.items()  # type: ignore[union-attr]
}
