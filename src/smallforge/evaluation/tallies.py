"""A score kept row by row, so that it can be given an interval and tested against another's."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.float64]
LEVEL = 0.04
"""The significance level. It is below 5%, since rows may not be quite independent."""
_RESAMPLES = 2000
_MOST_GROUPS = 200
_ROUNDING = 1e-5
"""The share by which two copies of one model may differ."""
_Z = 1.959963984540054
"""The 97.5th percentile of the normal distribution."""
_SHARES = (
    "preference_accuracy",
    "likelier_answer_accuracy",
    "longer_answer_accuracy",
    "exact_match",
    "valid_json",
    "stopped",
)


def wilson_interval(share: float, rows: int) -> list[float]:
    """The 95% interval of a share of `rows`. A tie may count as half a row."""
    pull = _Z**2 / rows
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (float(share + pull / 2 + side) / (1 + pull) for side in (-reach, reach))
    return [low if share > 0 else 0.0, high if share < 1 else 1.0]


def share_intervals(row: Mapping[str, Any]) -> dict[str, list[float]]:
    """Intervals for the shares in a row of the training log, if it holds `val_rows`."""
    keys = [f"val_{name}" for name in _SHARES] if row.get("val_rows") else []
    shares = {key: row[key] for key in keys if row.get(key) is not None}
    return {key: wilson_interval(share, row["val_rows"]) for key, share in shares.items()}


def ratio(sums: Sums) -> float:
    return float(sums[0] / sums[1]) if sums[1] else 0.0


@dataclass
class Tally:
    counts: Sums
    """(rows, k). The score of any of the rows follows from their sum."""
    score: Callable[[Sums], float] = ratio
    lower_is_better: bool = False
    names: Sequence[Hashable] | None = None
    """What each row is, where two models may not have the same ones."""

    @classmethod
    def mean_of(cls, values: Any, names: Sequence[Hashable] | None = None) -> "Tally":
        each = np.asarray(values, np.float64)
        return cls(np.stack([each, np.ones_like(each)], axis=1), names=names)

    @property
    def value(self) -> float:
        return self.score(self.counts.sum(axis=0))

    def interval(self) -> list[float]:
        """The 95% interval: Wilson's for a share, and the bootstrap's for any other score."""
        if self.score is ratio and np.isin(self.counts, (0, 0.5, 1)).all():
            return wilson_interval(self.counts[:, 0].mean(), len(self.counts))
        groups = _grouped(self.counts)
        return _middle([self.score(sums) for sums in _draws(len(groups)) @ groups])


@dataclass
class Measured:
    """One model's scores on some data."""

    scores: dict[str, Any] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)

    def add(self, tallies: dict[str, Tally]) -> "Measured":
        for name, tally in tallies.items():
            self.scores |= {name: tally.value, f"{name}_interval": tally.interval()}
        self.tallies |= tallies
        return self


def judge(own: Tally, other: Tally) -> dict[str, Any]:
    """A paired permutation test, which swaps the two models' results on random rows."""
    first, second = shared_rows(own, other)
    found: dict[str, Any] = {"verdict": "inconclusive", "compared": len(first)}
    if not len(first):
        return found
    score, ours, theirs = own.score, _grouped(first), _grouped(second)
    a, b = ours.sum(axis=0), theirs.sum(axis=0)
    difference = score(a) - score(b)
    moved = _swaps(len(ours)) @ (theirs - ours)
    by_chance = np.abs([score(a + each) - score(b - each) for each in moved])
    as_large = ~(by_chance < abs(difference) * (1 - 1e-9))  # which holds for NaN too
    p_value = (1 + int(as_large.sum())) / (1 + _RESAMPLES)
    if p_value <= LEVEL and abs(difference) > _ROUNDING * abs(score(a)):
        found["verdict"] = "better" if (difference < 0) == own.lower_is_better else "worse"
    draws = _draws(len(ours))
    spread = [score(x) - score(y) for x, y in zip(draws @ ours, draws @ theirs, strict=True)]
    is_decided = found["verdict"] != "inconclusive"
    interval = _agreeing(_middle(spread), difference, by_chance, is_decided)
    return found | {"difference": difference, "difference_interval": interval, "p_value": p_value}


def _agreeing(
    interval: list[float], difference: float, by_chance: Sums, is_decided: bool
) -> list[float]:
    """The bootstrap's interval, which leaves out zero only if the test decides.

    Where the two disagree, the end that is nearer to zero comes from the test. It lies as far from
    the difference as chance goes at the test's level.
    """
    low, high = interval
    if is_decided != (low <= 0 <= high) or math.isnan(difference):
        return interval
    reach = float(np.sort(by_chance)[-int(LEVEL * (1 + _RESAMPLES))])
    reach = reach if is_decided else max(abs(difference), reach)
    return [difference - reach, high] if difference > 0 else [low, difference + reach]


def shared_rows(own: Tally, other: Tally) -> tuple[Sums, Sums]:
    if own.names is None or other.names is None:
        return own.counts, other.counts
    places = {name: at for at, name in enumerate(other.names)}
    both = [(at, places[name]) for at, name in enumerate(own.names) if name in places]
    return own.counts[[at for at, _ in both]], other.counts[[at for _, at in both]]


def _grouped(counts: Sums) -> Sums:
    """Sum neighbouring rows, which are often alike. Resampling groups also bounds the cost."""
    groups = min(len(counts), _MOST_GROUPS)
    return np.add.reduceat(counts, np.arange(groups) * len(counts) // groups)


@lru_cache(2)
def _swaps(groups: int) -> Sums:
    return np.random.default_rng(0).integers(2, size=(_RESAMPLES, groups)).astype(np.float64)


@lru_cache(2)
def _draws(groups: int) -> Sums:
    counts = np.random.default_rng(1).multinomial(groups, [1 / groups] * groups, _RESAMPLES)
    return counts.astype(np.float64)


def _middle(values: list[float]) -> list[float]:
    return [float(bound) for bound in np.quantile(values, [0.025, 0.975])]
