"""How often `compare` gives a verdict on simulated losses, beside Welch's test taken at its word.

python benchmarks/verdicts.py [TRIALS]
"""

import sys

import numpy as np
from harness import say
from scipy import stats

from smallforge.experiments.statistics import LEVEL, verdicts


def shares(spreads: list[float], seeds: int, gap: float, trials: int) -> tuple[float, float]:
    """Of comparisons with any verdict: ours, and Welch's with Holm's correction."""
    means = np.array([2.0] + [2.0 + gap] * (len(spreads) - 1))[:, None]
    losses = np.random.default_rng(0).normal(
        means, np.array(spreads)[:, None], (trials, len(spreads), seeds)
    )
    least = stats.ttest_ind(losses[:, :1], losses[:, 1:], axis=2, equal_var=False).pvalue.min(1)
    plain = least <= LEVEL / (len(spreads) - 1)
    near = losses[least <= 2 * LEVEL / (len(spreads) - 1)].tolist()  # no other can get a verdict
    ours = sum(set(verdicts(first, others)) != {"inconclusive"} for first, *others in near)
    return ours / trials, float(plain.mean())


def main(trials: int = 40_000) -> None:
    for entrants, seeds in ((2, 2), (2, 3), (2, 5), (5, 3)):
        for ratio in (1, 3, 10, 30):
            ours, plain = shares([0.001] + [0.001 * ratio] * (entrants - 1), seeds, 0, trials)
            say(entrants=entrants, seeds=seeds, spread_ratio=ratio, false=ours, welch=plain)
    for seeds in (2, 3, 5):
        ours, plain = shares([0.01, 0.01], seeds, 0.03, trials // 10)
        say(seeds=seeds, gap_in_deviations=3, found=ours, welch=plain)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
