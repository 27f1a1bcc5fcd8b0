"""Chooses validation rows so that each label has its share of them."""

from collections import defaultdict
from collections.abc import Iterable

import xxhash

from smallforge.data.cache.validation_size import validation_rows
from smallforge.data.fields.learning import answers_are_pieces
from smallforge.data.rows.labelled import Labelled

_MOST = 2000
"""By default, at most this many rows are held out."""
_ONE_STRATUM = 0.5
"""If more than this share of the answers is distinct, they are no classes."""


def stratified(rows: Iterable[tuple[int, Labelled]], fraction: float | None, seed: int) -> set[int]:
    """Takes each row with its digest, and returns the digests to hold out.

    Copies of a text stay together, and every label keeps a row for training.
    """
    copies: dict[int, list[int]] = defaultdict(list)
    answers: dict[int, set[str]] = defaultdict(set)
    rows = list(rows)
    for digest, row in rows:
        key = xxhash.xxh64_intdigest(" ".join(row.text.casefold().split()).encode(), seed)
        copies[key].append(digest)
        answers[key].add(row.answer)
    strata: dict[str, list[int]] = defaultdict(list)
    for key in sorted(copies):
        for answer in answers[key]:
            strata[answer].append(key)
    kept = {keys[-1] for keys in strata.values()}
    if len(strata) > _ONE_STRATUM * len(copies) and (
        any(a.startswith("{") for a in strata) or answers_are_pieces([row for _, row in rows])
    ):
        kept = {max(copies)}
    # Evenly spaced rows of a list that is sorted by label give each its share, to within a row.
    spare = sorted(copies.keys() - kept, key=lambda key: (min(answers[key]), key))
    wanted = fraction * len(copies) if fraction else min(validation_rows(len(copies)), _MOST)
    count = min(max(round(wanted), 1), len(spare))
    held = (spare[int((number + 0.5) * len(spare) / count)] for number in range(count))
    return {digest for key in held for digest in copies[key]}
