"""Tokens a second of this checkout, as a multiple of those of an earlier commit.

    python benchmarks/against_commit.py COMMIT pretraining FOLDER [--steps N] [--fp32]
    python benchmarks/against_commit.py COMMIT lora FOLDER [--steps N] [--fp32]

`pretraining` takes steps of the model that three minutes on two cores choose for the novels, which
are in FOLDER/train. `lora` tunes SmolLM2 on FOLDER/train.jsonl. The two runs take turns, and only
the time in steps counts. `--fp32` is how a CPU without bfloat16 trains.
"""

import argparse
import io
import subprocess
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Finished, python, say

ROOT = Path(__file__).resolve().parents[1]
SHAPE = "model.layers=2 model.width=128 model.feed_forward=384 training.sampled_tokens=512"
ADDED = "model.attention_gate=true model.embedding_skips=true"
"""What a budget turns on today. It costs time, so it is timed too."""


def pretraining(args: argparse.Namespace, is_earlier: bool) -> list[object]:
    added = "" if is_earlier or args.same_network else ADDED
    settings = f"{SHAPE} {added} data.max_bytes=3000000".split()
    flags = ["train", "--dataset", args.folder / "train", "--tokenizer", "bpe:8192"]
    flags += ["--seq-len", 128, "--batch-size", 16, "--max-steps", args.steps or 250]
    return flags + [part for setting in settings for part in ("--set", setting)]


def lora(args: argparse.Namespace, is_earlier: bool) -> list[object]:
    flags = ["finetune", "HuggingFaceTB/SmolLM2-135M-Instruct", "--lora", "--batch-size", 8]
    flags += ["--dataset", args.folder / "train.jsonl"]
    flags += ["--max-steps", args.steps or 75]  # about three minutes in float32
    flags += ["--max-minutes", 60]  # which is never reached, but brings a budget's settings
    return flags + ([] if is_earlier else ["--task", "chat"])  # as earlier commits took these rows


JOBS = {job.__name__: job for job in (pretraining, lora)}


def train(args: argparse.Namespace, scratch: Path, root: Path) -> Finished:
    from smallforge.system.accelerator import has_native_bf16

    precision = "fp32" if args.fp32 or not has_native_bf16() else "bf16"
    flags = JOBS[args.job](args, root != ROOT)
    flags += ["--set", f"training.precision={precision}", "--json"]
    flags += ["--output-dir", scratch / ("now" if root == ROOT else "earlier")]
    return python(ROOT / "benchmarks/in_turns.py", scratch / "lock", root / "src", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit")
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--same-network", action="store_true", help="without the gate and skips")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        scratch = Path(name)
        packed = subprocess.check_output(["git", "-C", ROOT, "archive", args.commit, "src"])
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(scratch, filter="data")
        runs = list(pool.map(lambda root: train(args, scratch, root), (scratch, ROOT)))
    speeds = [run.result["tokens"] / run.result["train_seconds"] for run in runs]
    for code, run, speed in zip((args.commit, "this checkout"), runs, speeds, strict=True):
        figures = {key: run.result[key] for key in ("steps", "val_loss")}
        say(code=code, tokens_a_second=speed, peak_mb=run.peak_mb, **figures)
    say(ratio=speeds[1] / speeds[0])


if __name__ == "__main__":
    main()
