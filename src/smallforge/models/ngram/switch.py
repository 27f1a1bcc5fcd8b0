"""Whether a run has an n-gram model, as its settings say. This module does not import torch."""

from smallforge.config.model_names import names_code
from smallforge.config.request import Flat
from smallforge.config.settings import Settings

SWITCH = "training.ngram_model"
NGRAM_MODEL_OPTIONS = ("count_order", "count_rows", "recall", "recall_order", "neural_cache")


def is_wanted(settings: Settings) -> bool | None:
    """What the user asked for, or None if they left it open.

    Naming `model.ngram_order` means no, unless the switch is given too. The first releases had no
    other way to leave the n-gram model out.
    """
    switch = settings.training.ngram_model
    return False if switch is None and "ngram_order" in settings.model.options else switch


def without_redundant_switch(given: Flat) -> Flat:
    """A request as the first releases stored it, so that their runs and studies still match."""
    redundant = given.get(SWITCH) is False and "model.ngram_order" in given
    return {key: value for key, value in given.items() if key != SWITCH or not redundant}


def cache_length(settings: Settings) -> int:
    """How many tokens back the n-gram cache reaches, or 0 if there is none."""
    return _option(settings, "recall")


def scoring_length(settings: Settings) -> int:
    """The length of the windows in which running text is scored."""
    read_length = 0 if names_code(settings.model.name) else _option(settings, "read_length")
    return max(settings.training.seq_len, cache_length(settings), read_length)


def stores_text(settings: Settings) -> bool:
    """Whether the weights hold n-grams of the training text, which anyone can read."""
    return _option(settings, "count_order") > 1


def _option(settings: Settings, name: str) -> int:
    """A custom model may mean anything by the same name, unless its plan has the switch on."""
    is_ours = settings.training.ngram_model or not names_code(settings.model.name)
    value = settings.model.options.get(name, 0) if is_ours else 0
    return int(value)
