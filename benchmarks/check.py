"""How long does `check` take on a Hub model, from the start of the process to its end?

    python benchmarks/check.py [MODEL] [--rounds 3]

A first round, which may download the model, does not count.
"""

import argparse
import statistics

from harness import say, smallforge

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="distilgpt2")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    _, *runs = (smallforge("check", args.model) for _ in range(args.rounds + 1))
    say(
        model=args.model,
        median_seconds=statistics.median(run.seconds for run in runs),
        slowest_seconds=max(run.seconds for run in runs),
        peak_mb=max(run.peak_mb for run in runs),
        checks={name: found["status"] for name, found in runs[0].result["checks"].items()},
    )
