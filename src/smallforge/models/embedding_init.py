"""Starts a new model's token embeddings from which tokens stand near which in the training text.

A short run meets most tokens only a few dozen times, which is too few to learn that "walked" is
used as "ran" is. Counting finds that out in seconds: tokens with similar neighbours get similar
vectors, by a truncated SVD of their pointwise mutual information (Levy and Goldberg, 2014).
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from smallforge.config.settings import Settings
from smallforge.data.batching.batches import Examples
from smallforge.data.batching.texts import first_tokens, texts_of

_MOST_COUNTED_TOKENS = 8_000_000
_LARGEST_FIRST_LOGIT = 3.4
_FREQUENCY_WEIGHT = 0.2
_WEIGHT_BY_DISTANCE = {1: 1.0, 2: 0.5}
_PRIOR_COUNT = 30
"""Added to each token's count, so that a rare token's chance neighbours weigh little."""
_ITERATIONS, _SPARE_VECTORS = 4, 16


class _SparseMatrix(NamedTuple):
    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, values: Tensor, height: int) -> "_SparseMatrix":
        rows, order = rows.sort(stable=True)
        return cls(columns[order], torch.searchsorted(rows, torch.arange(height)), values[order])

    def __matmul__(self, dense: Tensor) -> Tensor:
        dense = dense.contiguous()  # or torch takes a route that is many times slower
        return F.embedding_bag(
            self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values
        )


@torch.no_grad()
def initialise_embeddings(model: Any, train: Examples, settings: Settings) -> None:
    """Carry out `training.embedding_init`. The head starts as a copy of the embeddings."""
    if settings.training.embedding_init != "counts":
        return
    embedding = model.embedding.tokens.weight
    size, width = embedding.shape
    ids = first_tokens(texts_of(train), _MOST_COUNTED_TOKENS)
    vectors = counted_embeddings(ids, size, width, settings.training.seed)
    embedding.copy_(vectors)
    model.head.weight.copy_(vectors)
    model.norm.weight.fill_(_LARGEST_FIRST_LOGIT / width**0.5)


def counted_embeddings(ids: NDArray[np.integer], vocab_size: int, width: int, seed: int) -> Tensor:
    """For each token, a vector of unit length that says how it is used, plus a multiple of one
    direction that says how common it is. A token without neighbours is given a random use."""
    generator = torch.Generator().manual_seed(seed)
    counts = torch.from_numpy(np.bincount(ids, minlength=vocab_size)).float()
    tokens, neighbours, values = _associations(ids.astype(np.int64), counts)
    contexts = 2 * len(_WEIGHT_BY_DISTANCE) * vocab_size
    matrix = _SparseMatrix.of(tokens, neighbours, values, vocab_size)
    transposed = _SparseMatrix.of(neighbours, tokens, values, contexts)
    basis = torch.randn(vocab_size, width + _SPARE_VECTORS, generator=generator)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(matrix @ (transposed @ basis)).Q
    reduced = transposed @ basis
    squares, directions = torch.linalg.eigh(reduced.T @ reduced)
    # The first singular vector says only how common a token is.
    vectors = (basis @ directions * squares.clamp(min=0) ** 0.25)[:, -width - 1 : -1]
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    vectors = vectors @ rotation[: vectors.shape[1]]  # so that all dimensions have the same scale
    unseen = torch.randn(vocab_size, width, generator=generator)
    uses = F.normalize(torch.where(counts[:, None] > 0, vectors, unseen), dim=1)
    direction = torch.randn(width, generator=generator)
    direction = F.normalize(direction - direction.mean(), dim=0)  # a LayerNorm removes the mean
    frequency = counts.log1p()
    return uses.addr_(frequency - frequency.mean(), direction, alpha=_FREQUENCY_WEIGHT)


def _associations(ids: NDArray[np.int64], counts: Tensor) -> tuple[Tensor, ...]:
    """The rows, columns and values of a matrix with a row for each token, and a column for each
    token at each distance before and after it."""
    size = len(counts)
    parts: list[tuple[Tensor, Tensor, Tensor]] = []
    for distance, weight in _WEIGHT_BY_DISTANCE.items():
        found = np.unique(ids[:-distance] * size + ids[distance:], return_counts=True)
        pairs, together = map(torch.from_numpy, found)
        first, second = pairs // size, pairs % size
        for token, other in ((first, second), (second, first)):
            by_chance = (counts[token] + _PRIOR_COUNT) * (counts[other] + counts.mean() / 2)
            value = weight * (together * (len(ids) / by_chance)).log1p()
            parts.append((token, other + len(parts) * size, value))
    return tuple(map(torch.cat, zip(*parts, strict=True)))
