"""Where a model comes from: built in, a user's class or module, or the `transformers` library.

A spec knows how to build its model and what may be chosen for it. Other code asks the spec, and
never which kind it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch import nn

from smallforge.config.layering import LIMITS
from smallforge.config.request import Flat, under
from smallforge.config.settings import ModelSettings, Settings
from smallforge.data.vocabulary import Vocabulary
from smallforge.models import registry
from smallforge.models.encoder_decoder import T5_TYPES, EncoderDecoder
from smallforge.models.language_model import LanguageModel, ModelConfig
from smallforge.models.library_model import LibraryModel
from smallforge.models.own_class import OwnModel, construct
from smallforge.models.pretrained import from_description
from smallforge.system.errors import InputError

TRANSFORMERS = "transformers"
"""The name under which a run records a model of that library."""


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
    """Whether the default rates and precision were fitted to it."""
    pretrained = False
    """Whether it was trained elsewhere, at length, and so takes gentler rates."""
    takes_ngrams = False
    """Whether it can have an n-gram table or counts."""
    shardable = False
    """Whether FSDP can shard its blocks as they are built."""
    runs_code = False
    """Whether it is the user's code, which needs their word to run and may see the future."""
    keeps_tokenizer = False
    """Whether it works with no tokenizer but its own."""
    source_file: Path | None = None
    """What a run keeps a copy of."""

    @abstractmethod
    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        """With fresh weights, unless it was handed over with its own."""

    def shape(self, settings: Settings, vocab_size: int = 1) -> ModelConfig | None:
        """What is known of it without building it."""
        return None

    def context(self, settings: Settings) -> int | None:
        """The length of input that its size or its options name."""
        return None

    def fixes_context(self, settings: Settings) -> bool:
        """Whether it may fail on more positions than it was built for."""
        return self.runs_code

    def defaults(self, settings: Settings, fp16: bool) -> Flat:
        """What suits this model, before the task has its say. `fp16` is the machine's choice."""
        return {}

    def spelled_out(self, settings: Settings, vocab_size: int) -> dict[str, Any]:
        """Every option, so that a run does not depend on later sizes and defaults."""
        shape = self.shape(settings, vocab_size)
        return {k: v for k, v in asdict(shape).items() if k in self.options} if shape else {}

    def resized(self, settings: Settings, **shape: int) -> dict[str, Any]:
        """The options for `shape`, with whatever else follows the width."""
        raise NotImplementedError


class BuiltIn(ModelSpec):
    tuned = shardable = True

    def __init__(self, name: str) -> None:
        self.architecture = cls = registry.architecture(name)
        self.options = {field.name for field in fields(cls.Config)} - set(registry.FROM_DATA)
        self.sizes, self.translates, self.recurrent = cls.sizes, cls.translates, cls.recurrent
        self.slides, self.takes_ngrams = cls.slides, cls.takes_ngrams

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        pad_id = vocabulary.pad_id if self.translates else 0
        return registry.build(settings.model, vocabulary.size, settings.training.seq_len, pad_id)

    def shape(self, settings: Settings, vocab_size: int = 1) -> ModelConfig:
        return registry.configure(settings.model, vocab_size, settings.training.seq_len)

    def context(self, settings: Settings) -> int | None:
        return (registry.size_options(settings.model) | settings.model.options).get("context")

    def fixes_context(self, settings: Settings) -> bool:
        return bool(settings.model.options.get("learned_positions"))

    def resized(self, settings: Settings, **shape: int) -> dict[str, Any]:
        # Of all sizes, only the smallest leaves the heads and the feed-forward to follow the width.
        model, cls = settings.model, self.architecture
        smallest = ModelSettings(name=model.name, size="tiny", **shape | model.options)
        config = registry.configure(smallest, 1, 1)
        named = {*shape, *cls.sizes["tiny"], *cls.sizes[cls.default_size]} - {"context"}
        return {key: getattr(config, key) for key in sorted(named)}


class OwnClass(ModelSpec):
    translates, runs_code = None, True

    def __init__(self, name: str) -> None:
        place = name.rpartition(":")[0]
        self.name, self.source_file = name, Path(place) if place.endswith(".py") else None

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        translates = settings.data.source_lang is not None
        given = {"vocab_size": vocabulary.size} | (
            {"pad_id": vocabulary.pad_id} if translates else {}
        )
        module = self.module_for(settings.model.options | given)
        if isinstance(module, LanguageModel):
            return module
        return OwnModel(module, vocabulary.size, settings.training.seq_len, translates=translates)

    def module_for(self, arguments: dict[str, Any]) -> nn.Module:
        return construct(self.name, arguments)


class ReadyModule(OwnClass):
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def module_for(self, arguments: dict[str, Any]) -> nn.Module:
        return self.module


class Transformers(ModelSpec):
    options: Collection[str] = ("dropout",)
    pretrained = True

    def __init__(self, description: dict[str, Any], loaded: LibraryModel | None = None) -> None:
        self.description, self.loaded = description, loaded
        self.longest = loaded.longest if loaded else None

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        dropout = settings.model.options.get("dropout", 0.0)
        return self.loaded or from_description(self.description, dropout)


class PretrainedTranslator(Transformers):
    """An encoder-decoder of that library. It learns sentence pairs, or prompts and answers."""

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
            values |= {} if settings.lora.enabled else {"optimizer.lr": 1e-3}
            values["training.label_smoothing"] = 0.0  # as it was trained, unlike the others
            values |= {"training.precision": "fp32"} if fp16 else {}
        return values


def library_spec(description: dict[str, Any], loaded: LibraryModel | None = None) -> Transformers:
    kind = PretrainedTranslator if description.get("is_encoder_decoder") else Transformers
    return kind(description, loaded)


def spec_of(
    name: str, module: nn.Module | None = None, description: dict[str, Any] | None = None
) -> ModelSpec:
    """`description` is what a run recorded of a `transformers` model."""
    if module is not None:
        return ReadyModule(module)
    if name == TRANSFORMERS and description:
        return library_spec(description)
    return OwnClass(name) if ":" in name else BuiltIn(name)
