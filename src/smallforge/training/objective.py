"""The training loss of a micro-batch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smallforge.data.batches import Batch
from smallforge.evaluation.scoring import prediction_sums, read_batch
from smallforge.layers.cache import Cache
from smallforge.layers.cross_entropy import linear_cross_entropy
from smallforge.models.language_model import LanguageModel
from smallforge.models.lora import added_rows

_LARGE_VOCABULARY = 1000


class Objective(nn.Module):
    """A module, so that data parallelism wraps the model and its loss together."""

    def __init__(self, model: LanguageModel, vocab_size: int, smoothing: float) -> None:
        super().__init__()
        self.model, self.vocab_size, self.smoothing = model, vocab_size, smoothing

    def forward(
        self, batch: Batch, cache: Cache | None, detailed: bool
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The loss to descend and the figures, both summed over targets; the model's statistics."""
        scored = read_batch(self.model, batch, cache)
        features, count = scored.features, len(scored.targets)
        total, plain = self._cross_entropy(scored.states, scored.targets)
        sums = {"loss": plain}
        if features.aux_loss is not None:
            total = total + features.aux_loss * count
        if self.smoothing or features.aux_loss is not None:
            sums["total_loss"] = total.detach()
        if detailed:
            predictions = prediction_sums(self.model, scored, self.vocab_size)
            sums |= {name: predictions[name] for name in ("accuracy", "entropy")}
            sums |= {name: value * count for name, value in features.figures.items()} | sums
        return total, sums, features.statistics

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        head = self.model.head
        if (
            isinstance(head, nn.Linear)
            and head.bias is None
            and len(head.weight) >= _LARGE_VOCABULARY
        ):
            return linear_cross_entropy(
                states, head.weight, targets, self.smoothing, added_rows(head)
            )
        logits = head(states).float()
        total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
        with torch.no_grad():
            plain = F.cross_entropy(logits, targets, reduction="sum") if self.smoothing else total
        return total, plain.detach()
