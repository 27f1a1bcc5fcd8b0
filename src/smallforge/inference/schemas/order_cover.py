"""Finds a few orders of an answer's keys, such that nearly every answer follows one of them.

llama.cpp writes an object's keys in the order in which its schema lists them, and each at most
once. A choice among such orders is the only schema that frees the order and lets no key repeat.
An answer follows an order if it is that order with some keys left out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise, takewhile
from typing import Any

from smallforge.inference.schemas.key_order import ANY_ORDER, Schema

MOST_LISTED = 1000
"""All orders together list at most this many keys, since each request compiles its schema."""
_MOST_TRIED, _MOST_ANSWERS = 15_000, 20_000
_SMOOTHING = 3
_LEAST_FOLLOWING = 0.9
"""If fewer new answers than this share would follow an order, repeated keys are the lesser harm."""
_HELD_OUT = 10
Keys = tuple[str, ...]
Written = tuple[str, Keys]
"""An answer's value of the choice, or "" if there is none, and its keys of free order."""


def key_orders(
    answers: Sequence[dict[str, Any]],
    schema: Schema,
    keys_by_choice: dict[str, dict[str, list[str]]],
) -> dict[str, list[list[str]]]:
    """Orders of the schema's keys of free order, for each value of the choice, or under "".

    It is empty if there are no such keys, or if their order varies too much for so few orders.
    """
    if not (free := schema.get(ANY_ORDER)):
        return {}
    choice, allowed = next(iter(keys_by_choice.items()), (None, {"": free}))
    keys = {value: [key for key in free if key in some] for value, some in allowed.items()}
    fixed = len(schema["properties"]) - len(free)
    if sum(fixed + len(some) for some in keys.values()) > MOST_LISTED:
        return {}
    written = [
        (answer[choice] if choice is not None else "", tuple(filter(free.__contains__, answer)))
        for answer in answers[:: -(-len(answers) // _MOST_ANSWERS)]
    ]
    trial = _cover([each for at, each in enumerate(written, 1) if at % _HELD_OUT], keys, fixed)
    new = written[_HELD_OUT - 1 :: _HELD_OUT]
    following = sum(any(_follows(some, order) for order in trial[value]) for value, some in new)
    return _cover(written, keys, fixed) if following >= _LEAST_FOLLOWING * len(new) else {}


def _follows(keys: Keys, order: list[str]) -> bool:
    rest = iter(order)
    return all(key in rest for key in keys)


def _cover(
    written: list[Written], keys: dict[str, list[str]], fixed: int
) -> dict[str, list[list[str]]]:
    """Each sequence joins the first order that it fits. If none does, it starts one.

    Each order will also list the `fixed` keys that all answers begin with.
    """
    orders = {value: [_PartialOrder(some)] for value, some in keys.items()}
    listed = sum(fixed + len(some) for some in keys.values())
    for value, sequence in _likeliest_first(written, keys):
        order = next((each for each in orders[value] if each.allows(sequence)), None)
        if order is None and listed + fixed + len(keys[value]) <= MOST_LISTED:
            orders[value].append(order := _PartialOrder(keys[value]))
            listed += fixed + len(keys[value])
        if order is not None:
            order.add(sequence)
    return {value: [order.completed() for order in some] for value, some in orders.items()}


def _likeliest_first(written: list[Written], keys: dict[str, list[str]]) -> list[Written]:
    """The sequences that occur, and then their neighbours, which new answers may have.

    Each sequence shares one vote among its neighbours, by how often their keys follow each other.
    """
    seen = [each for each, _ in Counter(written).most_common(_MOST_TRIED)]
    pairs = Counter((value, *pair) for value, some in seen for pair in _pairs(some))
    counts = Counter((value, key) for value, some in seen for key, _ in _pairs(some))
    totals = Counter(value for value, _ in counts.elements())

    def probability(value: str, first: str | None, second: str | None) -> float:
        prior = _SMOOTHING * counts[value, second] / totals[value]
        return (pairs[value, first, second] + prior) / (counts[value, first] + _SMOOTHING)

    votes = defaultdict[Written, float](float)
    for value, sequence in takewhile(lambda _: len(votes) < _MOST_TRIED, seen):
        near = _neighbours(sequence, keys[value])
        weights = [math.prod(probability(value, *pair) for pair in _pairs(each)) for each in near]
        total = sum(weights) or 1.0
        for each, weight in zip(near, weights, strict=True):
            votes[value, each] += weight / total
    return seen + sorted(votes, key=votes.__getitem__, reverse=True)


def _pairs(sequence: Keys) -> Iterator[tuple[str | None, str | None]]:
    """Each key with the next. None stands for the start and the end."""
    return pairwise((None, *sequence, None))


def _neighbours(sequence: Keys, keys: list[str]) -> list[Keys]:
    """What moving one key, or adding one, makes of `sequence`."""
    found = []
    for key in keys:
        rest = [each for each in sequence if each != key]
        found += [(*rest[:at], key, *rest[at:]) for at in range(len(rest) + 1)]
    return list(dict.fromkeys(found))


class _PartialOrder:
    def __init__(self, keys: list[str]) -> None:
        self.later = {key: set[str]() for key in keys}
        """For each key, all that have to come after it."""

    def allows(self, sequence: Keys) -> bool:
        return not any(first in self.later[second] for first, second in combinations(sequence, 2))

    def add(self, sequence: Keys) -> None:
        for first, second in pairwise(sequence):
            if second not in self.later[first]:
                for key, later in self.later.items():
                    if key == first or first in later:
                        later |= {second, *self.later[second]}

    def completed(self) -> list[str]:
        """A key has more keys after it than any of those has."""
        return sorted(self.later, key=lambda key: -len(self.later[key]))
