"""A user's subclass of a built-in architecture. It is planned as that architecture is.

Telling a subclass from any other custom model means importing it. So `spec_of`, which never runs
code, does not do it. The functions here do, and are only for names that the user has consented to.
"""

from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from torch import nn

from smallforge.config.model_names import names_code
from smallforge.config.settings import ModelSettings, Settings
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.layers.embedding import InputLayer
from smallforge.layers.feedforward import Projection
from smallforge.models.architectures.registry import Architecture
from smallforge.models.custom.construction import configuration_of, named_parameters
from smallforge.models.custom.custom_model import import_class
from smallforge.models.language_model import Decoder, LanguageModel, ModelConfig
from smallforge.models.ngram.head import NgramHead
from smallforge.models.specs import Configured, CustomClass, ModelSpec, spec_of
from smallforge.system.errors import InputError

_TRIAL_VOCABULARY = 11


class Subclass(Configured, CustomClass):
    """It has its parent's sizes and defaults. As custom code, it needs consent and is checked."""

    def __init__(self, name: str, cls: type[Decoder], config_class: type[ModelConfig]) -> None:
        CustomClass.__init__(self, name)
        arguments: Collection[str] = list(named_parameters(cls))[1:]
        label = name.rpartition(":")[2]
        Configured.__init__(self, Architecture(label, cls, config_class, arguments))

    @cached_property
    def takes_ngrams(self) -> bool:  # type: ignore[override]
        """Not if it has replaced the head, or overrides `features` without calling `blended`."""
        model = self._trial(count_order=2, count_rows=8)
        if not (model and self.described_by.cls.takes_ngrams and type(model.head) is NgramHead):
            return False
        with torch.no_grad(), torch.random.fork_rng([]):
            try:
                states = model.eval().features(torch.zeros(1, 8, dtype=torch.long)).states
            except Exception:  # If it cannot run at all, the causality check will say why.
                return False
        return states.shape[-1] == _TRIAL_VOCABULARY

    @cached_property
    def has_linear_head(self) -> bool:  # type: ignore[override]
        model = self._trial()
        return model is not None and type(model.head) is Projection

    @cached_property
    def starts_from_counts(self) -> bool:  # type: ignore[override]
        """Not if it has replaced the embedding, the last norm or the head."""
        if not (self.described_by.cls.starts_from_counts and self.has_linear_head):
            return False
        model = self._trial()
        norm = getattr(model, "norm", None)
        is_scaled = isinstance(norm, nn.LayerNorm | nn.RMSNorm) and norm.elementwise_affine
        return is_scaled and type(getattr(model, "embedding", None)) is InputLayer

    def _trial(self, **options: int) -> LanguageModel | None:
        settings = Settings(model=ModelSettings(name=self.name, size="tiny", **options))
        try:
            with torch.random.fork_rng([]):
                return self.build(settings, Vocabulary(Tokenizer.of_ids(_TRIAL_VOCABULARY)))
        except InputError:
            return None

    def build(self, settings: Settings, vocabulary: Vocabulary) -> LanguageModel:
        options = settings.model.options | self.spelled_out(settings, vocabulary.size)
        return CustomClass.build(self, _with_options(settings, options), vocabulary)

    def most_positions(self, settings: Settings, vocabulary: Vocabulary) -> None:
        """Its configuration says how many, so no trial is needed."""

    def spelled_out(self, settings: Settings, vocab_size: int) -> dict[str, Any]:
        return ModelSpec.spelled_out(self, settings, vocab_size)


def trusted_spec(
    name: str, module: nn.Module | None = None, description: dict[str, Any] | None = None
) -> ModelSpec:
    """As `spec_of`, but it imports a custom model to see whether that is a subclass."""
    spec = spec_of(name, module, description)
    if module is not None or not names_code(name):
        return spec
    try:
        with torch.random.fork_rng([]):
            cls = import_class(name)
    except InputError:  # Building it will say what is wrong.
        return spec
    if not (isinstance(cls, type) and issubclass(cls, Decoder) and hasattr(cls, "Config")):
        return spec
    config_class = configuration_of(cls, cls.Config)
    has_sizes = {"tiny", cls.default_size} <= set(getattr(cls, "sizes", ()))
    return Subclass(name, cls, config_class) if config_class and has_sizes else spec


def stored_spec(
    settings: Settings, module: nn.Module | None = None, description: dict[str, Any] | None = None
) -> ModelSpec:
    """The spec of a run that has begun.

    Such a run stores every option of a subclass. Released versions stored only those that the user
    gave, and built it without sizes as they did any custom model. Their runs go on that way.
    """
    spec = trusted_spec(settings.model.name, module, description)
    is_released = isinstance(spec, Subclass) and set(spec.options) - set(settings.model.options)
    return CustomClass(settings.model.name) if is_released else spec


def with_shape_as_built(settings: Settings) -> Settings:
    """Spell out a subclass's options as a released version built it, so that no size moves them."""
    spec = trusted_spec(settings.model.name) if names_code(settings.model.name) else None
    if not isinstance(spec, Subclass) or set(spec.options) <= set(settings.model.options):
        return settings
    given = {key: value for key, value in settings.model.options.items() if key in spec.options}
    config = asdict(spec.described_by.config_class(vocab_size=1, **given))
    return _with_options(settings, settings.model.options | {k: config[k] for k in spec.options})


def _with_options(settings: Settings, options: dict[str, Any]) -> Settings:
    model = ModelSettings(name=settings.model.name, **options)
    return settings.model_copy(update={"model": model})
