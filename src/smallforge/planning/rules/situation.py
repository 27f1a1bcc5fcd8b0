"""What a planned run is like, as far as that decides which settings have an effect on it."""

from dataclasses import asdict
from typing import Any

from smallforge.config import effects
from smallforge.config.request import Request, under
from smallforge.config.settings import Settings
from smallforge.data.source_kinds import data_situation
from smallforge.models.specs import ModelSpec
from smallforge.planning.facts import Facts


def warn_of_unused(settings: Request, facts: Facts) -> None:
    """`settings` have every open value decided, since a time budget may give one its effect."""
    if settings.typed:
        effects.warn(effects.unused_settings(settings, run_situation(settings, facts)))


def run_situation(settings: Settings, facts: Facts) -> dict[str, Any]:
    corpus, base, data, training = facts.corpus, facts.base, settings.data, settings.training
    parts = [corpus, *(part for side in corpus.parts.values() for part in side.values())]
    has_text = any(part.is_text for part in parts)
    of_data = data_situation(data)
    inherits = base is not None and base.vocabulary is not None and not data.tokenizer
    learns_bpe = not inherits and (data.tokenizer or "bpe").lower() == "bpe"
    draws_windows = has_text and not training.carry_state
    return {
        **effects.situation_of(settings),
        **of_data,
        **model_situation(settings, facts.spec),
        "huggingface_base": bool(base and base.spec),
        "answers": any(part.has_answers for part in parts),
        "task_uses_dropout": facts.task.uses_dropout,
        "task_reads_beta": "training.beta" in facts.task.own_settings,
        "sizes_bpe": learns_bpe and has_text and of_data.get("reads_text", True),
        "uses_muon": "muon" in (settings.optimizer.name, settings.optimizer.adapters),
        "order_applies": training.order != "random" or draws_windows,
    }


def model_situation(settings: Settings, spec: ModelSpec) -> dict[str, Any]:
    shape = spec.shape(settings)
    known = {"sizes": bool(spec.sizes), "built_in": shape is not None and not spec.runs_code}
    if spec.runs_code and shape is None:  # it may hold the layers of a built-in one
        return known
    return known | (under("model", **asdict(shape)) if shape else {"model.ngram_order": 0})
