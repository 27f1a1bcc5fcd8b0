"""The rules for a run that goes on from a base."""

import math
from collections.abc import Callable

from smallforge.config.request import Request
from smallforge.planning.facts import Facts
from smallforge.planning.rules.defaults import peak_learning_rate, rounded

_SAFE_EPOCHS = 3
_FAR = 0.4
"""Data is new to a base whose loss on it is this share above that on its own."""
_NEAREST, _UNKNOWN = 0.1, 0.3
_BUDGET_RANK = 16
_HIGHEST_LR, _LOWEST_LR = 2e-3, 5e-4
_ADAPTER_MOMENTUM = 0.8
_SHORT_RUN, _NARROW = 300, 768
"""Up to this many steps and this width, adapters get the highest learning rate."""


def prepare_budget(draft: Request, facts: Facts) -> Request:
    """What a time budget chooses for a `transformers` model, before that is built and timed."""
    if not (draft.training.max_minutes and facts.spec.pretrained):
        return draft
    if facts.hardware.device == "cpu" and facts.hardware.native_bf16:
        draft = draft.add("budget", {"training.precision": "bf16"})
    return draft.add("budget", {"lora.rank": _BUDGET_RANK}) if draft.lora.enabled else draft


def choose_batch(draft: Request, facts: Facts, steps: float) -> Request:
    """`steps` are what a time budget buys at the task's own batch. The best batch grows with about
    the root of the rows that a run sees."""
    if not facts.spec.pretrained or draft.source("training.batch_size") != "data":
        return draft
    doublings = min(max(round(math.log2(steps / _SHORT_RUN) / 2), -1), 2)
    rows = max(int(draft.training.batch_size * 2**doublings), 1)
    return draft.replace({"training.batch_size": rows}, "budget") if doublings else draft


def choose_adapter_learning_rate(draft: Request, facts: Facts, width: int, steps: int) -> Request:
    """The fewer steps a time budget buys, the further each has to go."""
    if not (draft.training.max_minutes and facts.spec.pretrained and draft.lora.enabled):
        return draft
    excess = max(steps / _SHORT_RUN, 1) * max(width / _NARROW, 1)
    scale = max(draft.lora.alpha / draft.lora.rank, 1)  # which multiplies each step's effect
    lr = max(_HIGHEST_LR / excess**0.5 / scale, _LOWEST_LR) * facts.task.adapter_lr_share
    return _choose_adapter_rule(draft, facts).add("budget", {"optimizer.lr": rounded(lr)})


def _choose_adapter_rule(draft: Request, facts: Facts) -> Request:
    """Muon takes adapters further in few steps. That was measured for causal models on a CPU."""
    is_causal = facts.spec.translates is False and not facts.spec.is_encoder
    is_open = all(map(draft.optimizer.is_open, ("name", "lr")))
    if is_causal and is_open and facts.hardware.device == "cpu":
        draft = draft.add("budget", {"optimizer.adapters": "muon"})
    if draft.optimizer.adapters == "muon":
        draft = draft.add("budget", {"optimizer.momentum": _ADAPTER_MOMENTUM})
    return draft


def choose_learning_rate(
    draft: Request, facts: Facts, width: int, epochs: float, base_loss: Callable[[], float]
) -> Request:
    """Choose the learning rate for fine-tuning all the weights of a small model.

    A learning rate that suits new data harms a base on data that it knows, and over many epochs
    makes it memorise. `base_loss` gives the base's loss on a sample of the training data.
    """
    base, fresh_weights = facts.base, draft.base.partial or draft.base.reset_embeddings
    if not base or facts.spec.pretrained or draft.lora.enabled or fresh_weights:
        return draft
    if not draft.optimizer.is_open("lr"):
        return draft
    novelty = (base_loss() / base.val_loss - 1) / _FAR if base.val_loss else _UNKNOWN
    share = max(_NEAREST, min(1, novelty)) / max(epochs / _SAFE_EPOCHS, 1)
    return draft.add("base", {"optimizer.lr": rounded(peak_learning_rate(width) / 3 * share)})
