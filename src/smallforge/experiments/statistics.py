"""Intervals, and verdicts that are wrong at most one time in twenty."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from scipy import stats

LEVEL = 0.05


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2:
        return None
    half = float(stats.t.ppf(1 - LEVEL / 2, len(values) - 1)) * math.sqrt(
        variance(values) / len(values)
    )
    return fmean(values) - half, fmean(values) + half


def welch(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value for equal means."""
    if min(len(first), len(second)) < 2 or math.isclose(fmean(first), fmean(second), rel_tol=1e-6):
        return 1.0
    summaries = [
        x for v in (first, second) for x in (fmean(v), math.sqrt(variance(v)) + 1e-12, len(v))
    ]
    return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)


def verdicts(baseline: Sequence[float], others: Sequence[Sequence[float]]) -> list[str]:
    """Lower is better. Holm's method shares the 5% out among the entrants."""
    p_values = [welch(baseline, losses) for losses in others]
    found = ["inconclusive"] * len(others)
    for rank, index in enumerate(sorted(range(len(others)), key=p_values.__getitem__)):
        if p_values[index] > LEVEL / (len(others) - rank):
            break
        found[index] = "better" if fmean(others[index]) < fmean(baseline) else "worse"
    return found
