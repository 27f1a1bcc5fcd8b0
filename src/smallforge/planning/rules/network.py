"""What a time budget adds to a network for running text, when it also chooses the shape.

All of it was fitted to short runs on a CPU, so a wide network and a GPU are left as they are.
"""

from smallforge.config.request import Request, under
from smallforge.config.settings import Settings
from smallforge.models.ngram.switch import cache_length
from smallforge.planning.facts import Facts

_WIDEST = 384
_READ_LENGTH = 2048
_EMBEDDING_LR_RATIO = 0.35
_TOKENS_FOR_EACH_DIMENSION = 4
"""With a smaller vocabulary, such as letters, every token is soon seen often enough."""


def may_start_from_counts(settings: Settings, facts: Facts) -> bool:
    is_new = not (facts.base or settings.lora.enabled)
    is_whole = settings.training.parallel != "fsdp" or facts.hardware.ranks == 1
    return is_new and is_whole and facts.corpus.is_text and facts.spec.starts_from_counts


def choose_for_text(draft: Request, facts: Facts, may_slide: bool) -> Request:
    spec, shape = facts.spec, facts.spec.shape(draft)
    if not (shape and facts.corpus.is_text) or draft.lora.enabled:
        return draft
    if facts.hardware.device != "cpu" or shape.width > _WIDEST:
        return draft
    draft = draft.add("budget", under("model", **dict.fromkeys(spec.budget_text_options, True)))
    if may_slide and "read_length" in spec.options and not (cache_length(draft) or spec.runs_code):
        draft = draft.add("budget", {"model.read_length": _READ_LENGTH})
    has_words = facts.corpus.vocabulary.size >= _TOKENS_FOR_EACH_DIMENSION * shape.width
    if has_words and may_start_from_counts(draft, facts):
        draft = draft.add("budget", {"training.embedding_init": "counts"})
    if draft.training.embedding_init == "counts" and draft.optimizer.name == "muon":
        draft = draft.add("budget", {"optimizer.embedding_lr_ratio": _EMBEDDING_LR_RATIO})
    return draft
