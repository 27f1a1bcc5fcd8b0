"""Where a model comes from: it is built in, a custom model or a Hugging Face model.

A spec knows how to build its model and what may be chosen for it. Other code asks the spec, and
never which kind it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from smallforge.config.layering import LIMITS
from smallforge.config.model_names import LIBRARY, names_code
from smallforge.config.request import Flat, under
from smallforge.config.settings import ModelSettings, Settings
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.models.architectures import registry
from smallforge.models.custom.construction import Construction
from smallforge.models.custom.custom_model import CustomModel, imported
from smallforge.models.custom.glue import advice_for, longest_that_runs
from smallforge.models.footprint import BYTES_PER_PARAMETER
from smallforge.models.huggingface import configs as hf_configs
from smallforge.models.huggingface.encoder import CALIBRATION, Encoder, Head
from smallforge.models.huggingface.encoder_decoder import MODEL_TYPES, T5_TYPES, EncoderDecoder
from smallforge.models.huggingface.model import HuggingFaceModel, config_of
from smallforge.models.huggingface.pretrained import from_description
from smallforge.models.language_model import Decoder, LanguageModel, ModelConfig
from smallforge.system.errors import InputError

TRANSFORMERS = "transformers"
"""The name under which a run records a Hugging Face model."""
_ENCODER_LR = 2e-4


class ModelSpec(ABC):
    options: Collection[str] = ()
    """The keys under `model` that smallforge knows, and may choose."""
    sizes: Collection[str] = ()
    translates: bool | None = False
    """None if it goes by the data."""
    recurrent = False
    slides = False
    """Whether its attention slides along a text that is longer than its context."""
    longest: int | None = None
    """The most positions that it can read, where that is known."""
    tuned = False
    """Whether the default learning rates and precision were fitted to it."""
    pretrained = False
    """Whether it was trained elsewhere, at length, and so takes lower learning rates."""
    takes_ngrams = False
    """Whether it can have n-gram embeddings and an n-gram model."""
    has_linear_head = False
    """Whether its logits are one product with `head.weight`, as the sampled softmax needs."""
    family: type | None = None
    """The built-in architecture that it is, or is a subclass of."""
    budget_feed_forward: int | None = None
    """The `feed_forward` that a time budget gives it, in widths."""
    budget_text_options: tuple[str, ...] = ()
    """The switches that a time budget turns on when it chooses a shape for running text."""
    starts_from_counts = False
    """Whether its embeddings can start from the counts of neighbouring tokens."""
    shardable = False
    """Whether FSDP can shard its blocks as they are built."""
    runs_code = False
    """Whether it is the user's code, which needs their word to run and may see the future."""
    keeps_tokenizer = False
    """Whether it works with no tokenizer but its own."""
    source_file: Path | None = None
    """What a run keeps a copy of, with the files that it imports."""
    vetted = True
    """Whether it can be trained without a look at its causality."""
    is_encoder = False
    """Whether it reads a whole text at once, and so learns labels or fields."""

    @abstractmethod
    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        """With fresh weights, unless it was handed over with its own."""

    def shape(self, settings: Settings, vocab_size: int = 1) -> ModelConfig | None:
        """What is known of it without building it."""
        return None

    def takes_option(self, key: str) -> bool:
        """Whether `model.KEY` is known to mean something to it."""
        return key in self.options

    def context(self, settings: Settings) -> int | None:
        """The length of input that its size or its options name."""
        return None

    def fixes_context(self, settings: Settings) -> bool:
        """Whether it may fail on more positions than it was built for."""
        return self.runs_code

    def defaults(self, settings: Settings, fp16: bool) -> Flat:
        """What suits this model, before the task has its say. `fp16` is the machine's choice."""
        return {}

    def most_positions(self, settings: Settings, vocabulary: Vocabulary) -> int | None:
        """If its code or its options allow fewer than `training.seq_len`."""
        return None

    def described(self, model: LanguageModel) -> dict[str, Any] | None:
        """What a run has to record of a model that it built, besides its settings."""
        return None

    def spelled_out(self, settings: Settings, vocab_size: int) -> dict[str, Any]:
        """Every option, so that a run does not depend on later sizes and defaults."""
        shape = self.shape(settings, vocab_size)
        return {k: v for k, v in asdict(shape).items() if k in self.options} if shape else {}

    def resized(self, settings: Settings, **shape: int) -> dict[str, Any]:
        """The options for `shape`, with whatever else follows the width."""
        raise NotImplementedError

    def with_head(self, head: Head) -> "ModelSpec":
        """For an encoder: the spec of the same model with a task's head."""
        raise NotImplementedError


class Configured(ModelSpec):
    """An architecture with sizes and a configuration: a built-in one, or a subclass of one."""

    tuned = True

    def __init__(self, architecture: registry.Architecture) -> None:
        self.described_by, cls = architecture, architecture.cls
        known = {field.name for field in fields(architecture.config_class)}
        self.options = known - set(registry.FROM_DATA)
        self.sizes, self.translates, self.recurrent = cls.sizes, cls.translates, cls.recurrent
        self.slides, self.budget_feed_forward = cls.slides, cls.budget_feed_forward
        self.budget_text_options = cls.budget_text_options
        self.family = next(each for each in cls.__mro__ if Decoder in each.__bases__)

    def takes_option(self, key: str) -> bool:
        return key in self.options or key in self.described_by.arguments

    def shape(self, settings: Settings, vocab_size: int = 1) -> ModelConfig:
        seq_len = settings.training.seq_len
        return registry.configure(settings.model, vocab_size, seq_len, of=self.described_by)

    def context(self, settings: Settings) -> int | None:
        of_size = registry.size_options(settings.model, self.described_by)
        return (of_size | settings.model.options).get("context")

    def fixes_context(self, settings: Settings) -> bool:
        return bool(settings.model.options.get("learned_positions"))

    def resized(self, settings: Settings, **shape: int) -> dict[str, Any]:
        # Of all sizes, only the smallest leaves the heads and the feed-forward to follow the width.
        model, cls = settings.model, self.described_by.cls
        smallest = ModelSettings(name=model.name, size="tiny", **shape | model.options)
        config = registry.configure(smallest, 1, 1, of=self.described_by)
        named = {*shape, *cls.sizes["tiny"], *cls.sizes[cls.default_size]} - {"context"}
        return {key: getattr(config, key) for key in sorted(named)}


class BuiltIn(Configured):
    shardable = has_linear_head = True

    def __init__(self, name: str) -> None:
        super().__init__(registry.built_in(name))
        self.architecture = self.described_by.cls
        self.takes_ngrams = self.architecture.takes_ngrams
        self.starts_from_counts = self.architecture.starts_from_counts

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        pad_id = vocabulary.pad_id if self.translates else 0
        return registry.build(settings.model, vocabulary.size, settings.training.seq_len, pad_id)


class CustomClass(ModelSpec):
    translates, runs_code, vetted = None, True, False

    def __init__(self, name: str) -> None:
        place = name.rpartition(":")[0]
        self.name, self.source_file = name, Path(place) if place.endswith(".py") else None
        self._lengths: dict[str, int] = {}

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        ours = {"vocab_size": vocabulary.size}
        if translates := settings.data.source_lang is not None:
            ours["pad_id"] = vocabulary.pad_id
        seq_len = settings.training.seq_len
        with ExitStack() as stack:
            # A file that seeds torch on import would give a subclass one set of first weights.
            with torch.random.fork_rng([], enabled=self.tuned):
                target = stack.enter_context(imported(self.name))
            construction = Construction(target, settings.model.options, ours, seq_len)
            model = _as_language_model(construction.build(), settings, vocabulary)
        self._lengths = construction.lengths
        if isinstance(model, CustomModel):
            known = construction.call, vocabulary.size, seq_len
            model.advice = cache(partial(advice_for, *known, translates=translates))
        return model

    def most_positions(self, settings: Settings, vocabulary: Vocabulary) -> int | None:
        """By trial, since a name such as `block_size` may mean something else."""
        seq_len = settings.training.seq_len
        with torch.random.fork_rng([]):
            if not isinstance(model := self.build(settings, vocabulary), CustomModel):
                return None
            model.advice = str
            longest = longest_that_runs(model, seq_len)
        return longest if 1 < longest < seq_len else None

    def spelled_out(self, settings: Settings, vocab_size: int) -> dict[str, Any]:
        """The lengths that it was last built for, which a later `--seq-len` must not change."""
        return self._lengths


class ReadyModule(CustomClass):
    def __init__(self, module: nn.Module) -> None:
        self.module, self._lengths = module, {}
        self.tuned = isinstance(module, Decoder)

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        return _as_language_model(self.module, settings, vocabulary)

    def most_positions(self, settings: Settings, vocabulary: Vocabulary) -> None:
        """A trial might leave its mark on the caller's own module."""


def _as_language_model(
    module: nn.Module, settings: Settings, vocabulary: Vocabulary
) -> LanguageModel:
    if isinstance(module, LanguageModel):
        return module
    translates = settings.data.source_lang is not None
    return CustomModel(module, vocabulary.size, settings.training.seq_len, translates=translates)


class Transformers(ModelSpec):
    options: Collection[str] = ("dropout",)
    pretrained = True

    def __init__(self, description: dict[str, Any], loaded: HuggingFaceModel | None = None) -> None:
        self.description, self.loaded = description, loaded
        self.longest = loaded.longest if loaded else None

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        dropout = settings.model.options.get("dropout", 0.0)
        return self.loaded or from_description(self.description, dropout)


class PretrainedTranslator(Transformers):
    """A Hugging Face encoder-decoder. It learns sentence pairs, or prompts and answers."""

    options = ("dropout", "train_embeddings")
    translates, keeps_tokenizer = None, True

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        model, options = super().build(settings, vocabulary), settings.model.options
        assert isinstance(model, EncoderDecoder)
        if (embeddings := options.get("train_embeddings", False)) not in (False, True):
            raise InputError("model.train_embeddings must be true or false.")
        if embeddings and settings.lora.enabled:
            raise InputError("LoRA leaves the embeddings frozen. Leave model.train_embeddings out.")
        model.set_dropout(options.get("dropout", 0.0))
        model.train_embeddings(bool(embeddings))
        return model

    def context(self, settings: Settings) -> int | None:
        return min(256, self.longest or 256)

    def defaults(self, settings: Settings, fp16: bool) -> Flat:
        values = under("model", dropout=0.1, train_embeddings=False)
        if not any(map(settings.flat().get, LIMITS)):
            values["training.epochs"] = 4.0
        if settings.data.source_lang and settings.training.is_open("batch_size"):
            values["training.batch_tokens"] = 768
        if self.description.get("model_type") in T5_TYPES:
            # Its weights are about ten times the size of other models', and overflow float16.
            values |= {} if settings.lora.enabled else {"optimizer.lr": 5e-4}
            values["training.label_smoothing"] = 0.0  # as it was trained, unlike the others
            values |= {"training.precision": "fp32"} if fp16 else {}
        return values


class PretrainedEncoder(Transformers):
    """An encoder such as BERT. The task gives it a head."""

    options = ("dropout", "train_embeddings")
    is_encoder = keeps_tokenizer = True

    def with_head(self, head: Head) -> "PretrainedEncoder":
        assert isinstance(self.loaded, Encoder)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # so that a run which starts again gets the same head
            model = self.loaded.with_head(head)
        return PretrainedEncoder(model.description, model)

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        model, options = self.loaded or Encoder.described(self.description), settings.model.options
        assert isinstance(model, Encoder)
        if (embeddings := options.get("train_embeddings", False)) not in (False, True):
            raise InputError("model.train_embeddings must be true or false.")
        if embeddings and settings.lora.enabled:
            raise InputError("LoRA leaves the embeddings frozen. Leave model.train_embeddings out.")
        model.set_dropout(options.get("dropout", 0.0))
        model.module.get_input_embeddings().requires_grad_(bool(embeddings))
        return model

    def defaults(self, settings: Settings, fp16: bool) -> Flat:
        """The learning rate falls with the width and the depth, from that of MiniLM-L6."""
        config = config_of(self.description)
        size = config.hidden_size / 384 * (config.num_hidden_layers / 6) ** 0.5
        lr = 1e-3 if settings.lora.enabled else float(f"{_ENCODER_LR / max(size, 1) ** 1.25:.2g}")
        optimizer = under("optimizer", lr=lr, weight_decay=0.01, betas=(0.9, 0.99))
        if settings.optimizer.is_open("warmup_steps"):
            optimizer["optimizer.warmup_ratio"] = 0.06
        return under("model", dropout=0.0, train_embeddings=False) | optimizer


def huggingface_spec(
    description: dict[str, Any], loaded: HuggingFaceModel | None = None
) -> Transformers:
    if isinstance(loaded, Encoder) or (loaded is None and CALIBRATION in description):
        return PretrainedEncoder(description, loaded)
    kind = PretrainedTranslator if description.get("is_encoder_decoder") else Transformers
    return kind(description, loaded)


class FromConfig(ModelSpec):
    """An architecture of `transformers` with fresh weights. A run records its whole configuration,
    and is opened as any other Hugging Face model."""

    options, vetted = ("dropout",), False

    def __init__(self, name: str) -> None:
        self._stored = hf_configs.read_description(name.removeprefix(LIBRARY))
        self.translates = self._stored["model_type"] in MODEL_TYPES

    def _config(self, settings: Settings, vocabulary: Vocabulary | None = None) -> Any:
        options = {k: v for k, v in settings.model.options.items() if k != "train_embeddings"}
        return hf_configs.configure(self._stored, options, vocabulary)

    def shape(self, settings: Settings, vocab_size: int = 1) -> None:
        self._config(settings)  # refuses options that it lacks

    def most_positions(self, settings: Settings, vocabulary: Vocabulary) -> int | None:
        longest = getattr(self._config(settings), "max_position_embeddings", None) or 0
        return longest if 0 < longest < settings.training.seq_len else None

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        config, training = self._config(settings, vocabulary), settings.training
        if not training.is_open("seq_len") and (most := self.most_positions(settings, vocabulary)):
            raise InputError(
                f"--seq-len {training.seq_len} is past the model's limit of {most}. "
                "Lower it, or raise model.max_position_embeddings."
            )
        only_weights = settings.lora.enabled or torch.cuda.is_available()
        hf_configs.refuse_too_large(config, 4 if only_weights else BYTES_PER_PARAMETER)
        try:
            with torch.device("cpu"):  # it is run once as it is built
                model = from_description(config.to_dict(), settings.model.options.get("dropout", 0))
        except Exception as error:  # each architecture refuses in its own way
            raise hf_configs.unfit(config.model_type, error) from None
        if isinstance(model, EncoderDecoder):
            model.train_embeddings(settings.model.options.get("train_embeddings", True))
        return model

    def defaults(self, settings: Settings, fp16: bool) -> Flat:
        """A run that is opened would otherwise freeze them, as it does a pretrained model's."""
        trained = self.translates and not settings.lora.enabled
        return {"model.train_embeddings": True} if trained else {}

    def described(self, model: Any) -> dict[str, Any]:
        return model.description


def spec_of(
    name: str, module: nn.Module | None = None, description: dict[str, Any] | None = None
) -> ModelSpec:
    """`description` is what a run recorded of a `transformers` model.

    This runs no code. To plan or build a custom model, use `trusted_spec` in `subclasses.py`.
    """
    if module is not None:
        return ReadyModule(module)
    if names_code(name):
        return CustomClass(name)
    if description and name not in registry.ARCHITECTURES:
        return huggingface_spec(description)
    return FromConfig(name) if names_config(name) else BuiltIn(name)


def names_config(name: str) -> bool:
    """Whether it is to be looked up in `transformers`, once it is known to be no code."""
    if name.lower() in registry.ARCHITECTURES:
        return False
    is_explicit = name.startswith(LIBRARY) or hf_configs.is_place(name)
    return is_explicit or hf_configs.type_named(name) is not None
