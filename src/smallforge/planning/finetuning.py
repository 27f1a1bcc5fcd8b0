"""The rules for a run that goes on from a base."""

from collections.abc import Callable

from smallforge.config.request import Request
from smallforge.planning.defaults import peak_rate, rounded
from smallforge.planning.facts import Facts

_SAFE_PASSES = 3
_FAR = 0.4
"""Data is new to a base whose loss on it is this share above that on its own."""
_NEAREST, _UNKNOWN = 0.1, 0.3


def choose_rate(
    draft: Request, facts: Facts, width: int, passes: float, base_loss: Callable[[], float]
) -> Request:
    """For all the weights of a small model. What is left open here takes the usual rules.

    The rate that suits new data undoes the base's last, finest steps on data that it knows, and
    over many passes makes it memorise. `base_loss` is taken on a sample of the training data.
    """
    base, fresh_weights = facts.base, draft.base.partial or draft.base.reset_embeddings
    if not base or facts.spec.pretrained or draft.lora.enabled or fresh_weights:
        return draft
    if not draft.optimizer.is_open("lr"):
        return draft
    novelty = (base_loss() / base.val_loss - 1) / _FAR if base.val_loss else _UNKNOWN
    share = max(_NEAREST, min(1, novelty)) / max(passes / _SAFE_PASSES, 1)
    return draft.add("base", {"optimizer.lr": rounded(peak_rate(width) / 3 * share)})
