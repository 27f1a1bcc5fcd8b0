"""The released helpers that build, size and describe models."""

from dataclasses import asdict
from functools import partial
from typing import Any

from torch import nn

from smallforge.config.model_names import names_code
from smallforge.config.settings import ModelSettings, Settings
from smallforge.models import footprint
from smallforge.models.architectures import registry
from smallforge.models.custom.custom_model import import_class
from smallforge.models.language_model import LanguageModel, ModelConfig
from smallforge.models.specs import TRANSFORMERS
from smallforge.system.errors import InputError, first_line


def parameter_count(settings: ModelSettings, config: ModelConfig) -> int:
    return footprint.parameter_count(partial(registry.architecture(settings.name), config))


def table_rows(model: LanguageModel) -> int:
    return model.count_entries()


def is_built_in(settings: Settings) -> bool:
    return settings.model.name != TRANSFORMERS and not names_code(settings.model.name)


def pin(settings: ModelSettings, config: ModelConfig) -> None:
    """Write each value of `config` into the settings, although these are frozen today."""
    values = {key: value for key, value in asdict(config).items() if key not in registry.FROM_DATA}
    assert settings.model_extra is not None
    settings.model_extra.update(values)
    settings.model_fields_set.update(values)


def construct(name: str, arguments: dict[str, Any]) -> nn.Module:
    cls = import_class(name)
    try:
        module: nn.Module = cls(**arguments)
    except Exception as error:  # A custom model's code can raise anything.
        raise InputError(f"{name}({', '.join(arguments)}) failed: {first_line(error)}") from error
    return module
