"""The usual objective: cross-entropy on the next token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smallforge.data.batching.batches import Batch
from smallforge.evaluation.scoring import Scored, prediction_sums, read_batch
from smallforge.layers.autocast import product_dtype
from smallforge.layers.cache import Cache
from smallforge.layers.cross_entropy import compiled_prediction_sums, linear_cross_entropy
from smallforge.layers.sampled_softmax import sampled_cross_entropy
from smallforge.models.adapters.token_rows import added_rows
from smallforge.models.language_model import LanguageModel

_LARGE_VOCABULARY = 1000
_SAMPLED_STRIDE = 8


class NextTokenLoss(nn.Module):
    """It is a module, so that data parallelism wraps the model and its loss together."""

    def __init__(self, model: LanguageModel, vocab_size: int, smoothing: float) -> None:
        super().__init__()
        self.model, self.vocab_size, self.smoothing = model, vocab_size, smoothing
        self.compiles_loss, self.is_plain = False, not smoothing
        self._frozen_head: Tensor | None = None

    def forward(
        self, batch: Batch, cache: Cache | None, detailed: bool
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """Return the loss to minimise, the metrics to log, and the model's statistics.

        The first two are sums over the targets. The metrics must hold `loss`, and `detailed` asks
        for the costlier ones too.
        """
        scored = read_batch(self.model, batch, cache)
        features, count = scored.features, len(scored.targets)
        if batch.chances is None:
            total, plain = self._cross_entropy(scored.states, scored.targets)
        else:
            weight: Any = self.model.head.weight
            total, plain = sampled_cross_entropy(
                scored.states, weight, scored.targets, batch.chances
            )
            # All logits of all targets, for the log's metrics, would cost more than the step.
            some = slice(None, None, _SAMPLED_STRIDE)
            scored = Scored(scored.states[some], scored.targets[some], features)
        sums = {"loss": plain}
        if features.aux_loss is not None:
            total = total + features.aux_loss * count
        if not self.is_plain or features.aux_loss is not None:
            sums["total_loss"] = total.detach()
        if detailed:
            predictions = self._predictions(scored)
            scale = count / len(scored.targets) if count else 1
            sums |= {name: predictions[name] * scale for name in ("accuracy", "entropy")}
            sums |= {name: value * count for name, value in features.logged().items()} | sums
        return total, sums, features.statistics

    def _large_head(self) -> nn.Linear | None:
        head = self.model.head
        if isinstance(head, nn.Linear) and head.bias is None:
            return head if len(head.weight) >= _LARGE_VOCABULARY else None
        return None

    def _weight_of(self, head: nn.Linear) -> Tensor:
        """A frozen head is cast once, where autocast would cast it on every step."""
        weight = head.weight
        if weight.requires_grad or not weight.is_cpu or product_dtype(weight) == weight.dtype:
            return weight
        if self._frozen_head is None:
            self._frozen_head = weight.to(product_dtype(weight))
        return self._frozen_head

    def _predictions(self, scored: Scored) -> dict[str, Tensor]:
        if self.compiles_loss and (head := self._large_head()) and not added_rows(head):
            return compiled_prediction_sums(scored.states, head.weight, scored.targets)
        return prediction_sums(self.model, scored, self.vocab_size)

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if head := self._large_head():
            return linear_cross_entropy(
                states,
                self._weight_of(head),
                targets,
                self.smoothing,
                added_rows(head),
                compiled=self.compiles_loss,
            )
        logits = self.model.head(states).float()
        total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
        with torch.no_grad():
            plain = F.cross_entropy(logits, targets, reduction="sum") if self.smoothing else total
        return total, plain.detach()
