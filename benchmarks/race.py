"""smallforge against the plain recipe, whole process against whole process.

    python benchmarks/race.py FOLDER --shares 20 10 1 --seeds 3 --minutes 10

FOLDER has train.txt and val.txt, or is `python-code`. For each share N, smallforge gets 1/N of the
time that the baseline took. Both are scored on the whole validation file, and every figure is the
median over the seeds.
"""

import argparse
import tempfile
from pathlib import Path

from harness import medians, python, say, smallforge


def write_python_code(folder: Path) -> Path:
    """Every twentieth file of the standard library is validation text."""
    from smallforge.data.sources import standard_library

    texts = [path.read_text(encoding="utf-8") for path in standard_library()]
    for name, held in (("train", False), ("val", True)):
        chosen = (text for index, text in enumerate(texts) if (index % 20 == 0) == held)
        (folder / f"{name}.txt").write_text("".join(chosen), encoding="utf-8")
    return folder


def baseline(data: Path, seed: int) -> tuple[float, float]:
    script = Path(__file__).with_name("plain_recipe.py")
    finished = python(script, data / "train.txt", data / "val.txt", "--seed", seed)
    say(seed=seed, seconds=finished.seconds, **finished.result)
    return finished.seconds, finished.result["loss"]


def attempt(data: Path, seconds: float, seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run:
        flags = ["--dataset", data / "train.txt", "--val-dataset", data / "val.txt"]
        flags += ["--tokenizer", "char", "--max-minutes", seconds / 60]
        trained = smallforge("train", *flags, "--seed", seed, "--output-dir", run)
        loss = smallforge("eval", run, "--dataset", data / "val.txt").result["loss"]
    say(budget=seconds, seed=seed, seconds=trained.seconds, loss=loss, **trained.result)
    return trained.seconds, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--shares", type=float, nargs="*", default=[20, 10, 1])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, help="also runs with this budget")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        code = args.folder == "python-code"
        data = write_python_code(Path(scratch)) if code else Path(args.folder)
        seeds = range(args.seeds)
        allowed, loss = medians(baseline(data, seed) for seed in seeds)
        say(baseline_seconds=allowed, baseline_loss=loss)
        budgets = [allowed / share for share in args.shares]
        for budget in budgets + ([60 * args.minutes] if args.minutes else []):
            seconds, loss = medians(attempt(data, budget, seed) for seed in seeds)
            say(median_seconds=seconds, median_loss=loss, times_faster=allowed / seconds)


if __name__ == "__main__":
    main()
