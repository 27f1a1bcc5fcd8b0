"""The counting baseline: interpolated Kneser-Ney with three discounts (Chen and Goodman, 1998).

Nothing is pruned, and it uses nothing from smallforge.
"""

import numpy as np


def kneser_ney(
    train: np.ndarray, scored: np.ndarray, vocab_size: int, order: int
) -> tuple[np.ndarray, list[int]]:
    """The probability of each token of `scored`, in a row for each highest order up to `order`,
    and the number of distinct n-grams of each length.

    Both texts are numbered together, so that equal n-grams get equal numbers. Only `train` counts.
    """
    text = np.concatenate([train, scored]).astype(np.int64)
    seen, asked = slice(len(train)), slice(len(train), None)
    grams = [np.zeros_like(text), text]
    for _ in range(order - 1):
        grams.append(np.unique(np.roll(grams[-1], 1) * vocab_size + text, return_inverse=True)[1])
    lower, found, distinct = np.full(len(scored), 1 / vocab_size), [], []
    for n in range(1, order + 1):
        size = grams[n].max() + 1
        contexts = np.zeros(size, np.int64)
        contexts[grams[n]] = np.roll(grams[n - 1], 1)
        known = grams[n][asked], contexts, lower
        counts = np.bincount(grams[n][seen], minlength=size)
        found.append(_interpolated(counts, *known))
        distinct.append(int(np.count_nonzero(counts)))
        if n < order:  # below the highest order, a count is that of distinct tokens before
            shorter = np.full(grams[n + 1].max() + 1, size)
            shorter[grams[n + 1][seen]] = grams[n][seen]
            lower = _interpolated(np.bincount(shorter, minlength=size + 1)[:size], *known)
    return np.stack(found), distinct


def _interpolated(
    counts: np.ndarray, asked: np.ndarray, contexts: np.ndarray, lower: np.ndarray
) -> np.ndarray:
    """`counts` and `contexts` have an entry for each distinct n-gram, and `asked` indexes them."""
    _, n1, n2, n3, n4 = np.bincount(np.minimum(counts, 5), minlength=6)[:5] + 1
    y = n1 / (n1 + 2 * n2)
    discounts = np.array([0, 1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3])
    taken = discounts.clip([0, 0.1, 0.1, 0.1], [0, 1, 2, 3])[np.minimum(counts, 3)]
    total, spare = (np.bincount(contexts, each)[contexts[asked]] for each in (counts, taken))
    mixed = (counts[asked] - taken[asked] + spare * lower) / np.maximum(total, 1)
    return np.where(total > 0, mixed, lower)
