"""What the benchmarks share: timing a whole process, and timing a call."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Finished:
    result: dict[str, Any]
    seconds: float
    peak_mb: float


# On Linux, a process starts with the peak memory of the one that started it. So this small one
# stands between the benchmark and the process that is measured.
_MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, sys.argv[1:], os.environ), 0)
print("\\n", time.perf_counter() - started, usage.ru_maxrss / 1000)
sys.exit(bool(status))
"""


def python(*arguments: object) -> Finished:
    """Run Python with an empty token cache. Its last line of output is a JSON object."""
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.run(
            [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)],
            capture_output=True,
            env=os.environ | {"SMALLFORGE_CACHE": cache},
        )
    if process.returncode:
        sys.exit(process.stderr.decode(errors="replace"))
    *_, result, measured = filter(None, process.stdout.splitlines())
    return Finished(json.loads(result), *map(float, measured.split()))


def smallforge(*arguments: object) -> Finished:
    return python("-m", "smallforge", *arguments, "--json")


def race(calls: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Median seconds of each call. They take turns, after one round that does not count."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def medians(runs: Iterable[Sequence[float]]) -> list[float]:
    """Each figure's median over the runs."""
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def say(**figures: object) -> None:
    rounded = {k: round(v, 4) if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps(rounded), flush=True)
