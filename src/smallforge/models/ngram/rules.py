"""Decides whether a run gets an n-gram model, and how large that is.

The planner calls `apply_switch` once it knows the data, a time budget calls `choose_options` for
each shape that it tries, and `record_outcome` writes the result into the plan.
"""

from typing import Protocol

from smallforge.config.request import Request, ValueSource, under
from smallforge.config.settings import Settings
from smallforge.data.stored import Corpus
from smallforge.models.ngram.options import LARGEST_VOCABULARY, NgramOptions
from smallforge.models.ngram.switch import NGRAM_MODEL_OPTIONS, SWITCH, is_wanted
from smallforge.system.errors import InputError

_WIDEST_NETWORK = 384
"""A time budget gives no n-gram model to a wider network."""
_FEWEST_TOKENS = 2000
_MOST_ROWS = 1_700_000
_CACHE_LENGTH = 4096
"""A budget of under a minute gets half of it, since a longer cache makes each evaluation dearer."""
_PARTS = ("model.count_order", "model.recall")
"""The options that ask for the counts of the training text and for the n-gram cache."""


class Spec(Protocol):
    """The part of a `ModelSpec` that these rules read."""

    takes_ngrams: bool
    slides: bool

    def shape(self, settings: Settings, vocab_size: int = 1) -> NgramOptions | None: ...


def apply_switch(draft: Request, spec: Spec, corpus: Corpus) -> Request:
    """Make the model's options agree with `training.ngram_model`.

    A switch that a recipe or a stored run turned off gives way to options that the user names.
    """
    wanted, possible = draft.training.ngram_model, _is_possible(draft, spec, corpus)
    if wanted and not possible:
        raise InputError(
            "--ngram-model is for running text, without LoRA, and for a built-in model other than "
            "the translator. Leave it out."
        )
    if (shape := spec.shape(draft)) is None:
        return draft
    if wanted is False and SWITCH in draft.typed:
        if named := [key for key in _PARTS if key in draft.typed]:
            raise InputError(
                f"{named[0]} is an option of the n-gram model, and {SWITCH} is false. "
                "Leave one of them out."
            )
        return draft.replace(dict.fromkeys(_PARTS, 0), "given")
    inherited = [key for key in _PARTS if draft.source(key) == "base"]
    if not possible or (wanted is False and draft.source(SWITCH) == "given"):
        draft = draft.replace(dict.fromkeys(inherited, 0), "data")  # the network goes on alone
    elif wanted and inherited and not shape.counts:  # the base had none, so its zeros give way
        for key in (f"model.{name}" for name in NGRAM_MODEL_OPTIONS):
            draft = draft.without(key) if draft.source(key) == "base" else draft
    if wanted and (draft.base.path or not draft.training.max_minutes):
        may_slide = draft.training.is_open("seq_len") and not draft.base.path
        draft = _sized(draft, spec, corpus, may_slide, "data")
    return draft


def choose_options(
    draft: Request, spec: Spec, corpus: Corpus, width: int, device: str, may_slide: bool
) -> Request:
    """Add an n-gram model to a run under a time budget, if it is asked for or would help."""
    wanted = is_wanted(draft)
    if wanted is None:
        wanted = width <= _WIDEST_NETWORK and device != "mps"
        wanted &= corpus.vocabulary.size <= LARGEST_VOCABULARY
        wanted &= (corpus.train_tokens or _FEWEST_TOKENS) >= _FEWEST_TOKENS
    if not (wanted and _is_possible(draft, spec, corpus)):
        return draft
    return _sized(draft, spec, corpus, may_slide, "budget")


def record_outcome(draft: Request, spec: Spec) -> Request:
    """Set the switch to what the planned model has."""
    present = bool((shape := spec.shape(draft)) and shape.counts)
    if draft.training.ngram_model == present:
        return draft
    if SWITCH in draft.typed:
        raise InputError(
            "--ngram-model needs a model.count_order of 2 or more, or a model.recall above 0. "
            "Raise one of them, or leave them out."
        )
    key = _PARTS[0] if shape and shape.count_order > 1 else _PARTS[1]
    return draft.replace({SWITCH: present}, draft.source(key))


def _is_possible(settings: Settings, spec: Spec, corpus: Corpus) -> bool:
    return spec.takes_ngrams and corpus.is_text and not settings.lora.enabled


def _sized(
    draft: Request, spec: Spec, corpus: Corpus, may_slide: bool, source: ValueSource
) -> Request:
    # The longest n-gram spans a word or two where tokens are letters, and more elsewhere.
    sizes = corpus.vocabulary.tokenizer.token_bytes
    token_size = 4 if sizes is None else sizes[corpus.train.ids[:100_000]].mean()
    letters = token_size < 1.5 or corpus.vocabulary.tokenizer.kind == "char"
    reach = _CACHE_LENGTH // (2 if (draft.training.max_minutes or 1) < 1 else 1)
    options = under(
        "model",
        count_order=8 if letters else 5,
        count_rows=min(corpus.train_tokens or _MOST_ROWS, _MOST_ROWS),
        recall=reach if may_slide and spec.slides else draft.training.seq_len,
        recall_order=6 if letters else 3,
    )
    if draft.source("model.recall") != "base":  # the gate of a base has no place for a new expert
        options["model.neural_cache"] = True
    return draft.add(source, options)


def refuse_unfit(settings: Settings, spec: Spec, corpus: Corpus) -> None:
    """Refuse options that this model cannot have on this data."""
    shape = spec.shape(settings)
    if shape and shape.counts and not _is_possible(settings, spec, corpus):
        raise InputError(
            "model.count_order and model.recall are for running text, without LoRA, and not for "
            "the translator. Set both to 0."
        )
    if shape and shape.recall > settings.training.seq_len and not spec.slides:
        raise InputError(f"For {settings.model.name}, model.recall must be at most --seq-len.")
