"""The architectures by name, and how settings become one of them."""

import importlib
from collections.abc import Collection
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from smallforge.config.settings import ModelSettings
from smallforge.models.language_model import Decoder, ModelConfig
from smallforge.system.errors import InputError, UnfitModel, suggestion

ARCHITECTURES = {
    "gpt": "GPT",
    "llama": "Llama",
    "cozet": "Cozet",
    "ripple": "Ripple",
    "tmt": "TMT",
    "lumia": "Lumia",
    "translator": "Translator",
    "ensemble": "Ensemble",
}
"""The class in the module of each name."""
_LARGEST_OPTION = 2**31 - 1
FROM_DATA = ("vocab_size", "pad_id")


def architecture(name: str) -> type[Decoder]:
    if name not in ARCHITECTURES:
        raise InputError(
            f"There is no model {name}. {suggestion(name, ARCHITECTURES)} "
            "A custom model is named as FILE.py:Class, and an architecture of transformers by its "
            "model type or its config.json."
        )
    module = importlib.import_module(f"smallforge.models.architectures.{name}")
    cls: type[Decoder] = getattr(module, ARCHITECTURES[name])
    return cls


class Architecture(NamedTuple):
    """A class with sizes and a configuration: a built-in one, or a user's subclass of one."""

    name: str
    cls: type[Decoder]
    config_class: type[ModelConfig]
    arguments: Collection[str] = ()
    """What its constructor takes besides the configuration."""


def built_in(name: str) -> Architecture:
    cls = architecture(name)
    return Architecture(name, cls, cls.Config)


def size_options(settings: ModelSettings, of: Architecture | None = None) -> dict[str, Any]:
    name, cls, *_ = of or built_in(settings.name)
    size = (settings.size or cls.default_size).lower()
    if size not in cls.sizes:
        raise InputError(f"{name} has no size {size}. Choose from: {', '.join(cls.sizes)}.")
    return cls.sizes[size]


@lru_cache
def _validator(config_class: type[ModelConfig]) -> TypeAdapter[ModelConfig]:
    return TypeAdapter(config_class)


def configure(
    settings: ModelSettings,
    vocab_size: int,
    seq_len: int,
    pad_id: int = 0,
    of: Architecture | None = None,
) -> ModelConfig:
    """The full configuration of an architecture, by default the built-in one that is named."""
    name, _, config_class, arguments = of = of or built_in(settings.name)
    known = {field.name for field in fields(config_class)} - set(FROM_DATA)
    for key in settings.options:
        if key not in known and key not in arguments:
            hint = suggestion(key, {*known, *arguments})
            raise InputError(f"{name} has no setting model.{key}. {hint}")
    values = size_options(settings, of) | {"context": seq_len} | settings.options
    try:
        config = _validator(config_class).validate_python(  # type: ignore[arg-type]
            values | {"vocab_size": vocab_size, "pad_id": pad_id}
        )
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise UnfitModel(f"{'.'.join(['model', *map(str, first['loc'])])}: {problem}.") from None
    for key, value in asdict(config).items():
        if isinstance(value, int | float) and not 0 <= value <= _LARGEST_OPTION:
            raise InputError(f"model.{key} must be from 0 to {_LARGEST_OPTION:,}.")
    return config


def build(settings: ModelSettings, vocab_size: int, seq_len: int, pad_id: int | None) -> Decoder:
    """With fresh weights. `pad_id` is for translators."""
    return architecture(settings.name)(configure(settings, vocab_size, seq_len, pad_id or 0))
