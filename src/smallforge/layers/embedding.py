"""The input layer: token vectors, and optionally vectors for the last few tokens together."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .autocast import product_dtype
from .cache import State, with_history

_MULTIPLIER, _MODULUS = 1_000_003, 2**31 - 1


class NgramEmbedding(nn.EmbeddingBag):
    """For each n from 2 to `order`, the last n tokens are hashed to one of `rows` vectors.

    DDP takes a sparse gradient only from torch's own embedding classes.
    """

    def __init__(self, order: int, rows: int, width: int, dropout: float) -> None:
        table = torch.zeros((order - 1) * rows, width)
        super().__init__(len(table), width, mode="sum", _weight=table)
        self.order, self.rows, self.dropout = order, rows, dropout

    def slots(self, ids: Tensor, state: State | None) -> Tensor:
        """The table rows (batch, time, order - 1) of each position."""
        known = with_history(state, "ids", ids + 1, self.order - 1)  # 0 is "before the start"
        code, slots = ids + 1, []
        for back in range(1, self.order):
            code = (code * _MULTIPLIER + known[:, self.order - 1 - back : -back]) % _MODULUS
            slots.append(code % self.rows + (back - 1) * self.rows)
        return torch.stack(slots, dim=-1)

    def forward(self, ids: Tensor, state: State | None) -> Tensor:  # type: ignore[override]
        slots = self.slots(ids, state).flatten(0, 1)
        kept = None
        if self.training and self.dropout:
            kept = F.dropout(self.weight.new_ones(slots.shape), self.dropout)
        return super().forward(slots, per_sample_weights=kept).unflatten(0, ids.shape)


class InputLayer(nn.Module):
    """Vectors of about unit size, from weights small enough to serve as a tied head."""

    casts = False
    """Whether training under a CPU's autocast gets them in its precision. Set from outside."""

    def __init__(
        self, vocab_size: int, width: int, ngram_order: int, ngram_rows: int, ngram_dropout: float
    ) -> None:
        super().__init__()
        self.scale = width**0.5
        self.tokens = nn.Embedding(
            vocab_size, width, _weight=torch.randn(vocab_size, width).div_(self.scale)
        )
        self.ngrams = (
            NgramEmbedding(ngram_order, ngram_rows, width, ngram_dropout)
            if ngram_order > 1
            else None
        )

    def forward(self, ids: Tensor, state: State | None = None) -> Tensor:
        x: Tensor = self.tokens(ids) * self.scale
        x = x if self.ngrams is None else x + self.ngrams(ids, state)
        return x.to(product_dtype(x)) if self.casts and self.training else x
