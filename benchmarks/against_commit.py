"""Tokens a second of this checkout, as a multiple of those of an earlier commit.

    python benchmarks/against_commit.py COMMIT pretraining FOLDER [STEPS]
    python benchmarks/against_commit.py COMMIT lora FOLDER [MINUTES]

`pretraining` takes steps of the model that three minutes on two cores choose for the novels, which
are in FOLDER/train. `lora` tunes SmolLM2 on FOLDER/train.jsonl. Only the time in steps counts.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import say, smallforge

ROOT = Path(__file__).parents[1]
SHAPE = "model.layers=2 model.width=128 model.feed_forward=384 training.sampled_tokens=512"
ADDED = "model.attention_gate=true model.embedding_skips=true"
"""What a budget turns on today. It costs time, so it is timed too."""


def pretraining(is_earlier: bool, folder: str, steps: str = "250") -> list[object]:
    from smallforge.system.accelerator import has_native_bf16

    settings = f"{SHAPE} {'' if is_earlier else ADDED} data.max_bytes=3000000".split()
    flags = ["train", "--dataset", Path(folder, "train"), "--tokenizer", "bpe:8192"]
    flags += ["--seq-len", 128, "--batch-size", 16, "--max-steps", steps]
    flags += ["--bf16"] if has_native_bf16() else []
    return flags + [part for setting in settings for part in ("--set", setting)]


def lora(is_earlier: bool, folder: str, minutes: str = "3") -> list[object]:
    flags = ["finetune", "HuggingFaceTB/SmolLM2-135M-Instruct", "--lora", "--batch-size", 8]
    flags += ["--dataset", Path(folder, "train.jsonl"), "--max-minutes", minutes]
    return flags + ([] if is_earlier else ["--task", "chat"])  # as earlier commits took these rows


def main(commit: str, job: str, *arguments: str) -> None:
    speeds = []
    with tempfile.TemporaryDirectory() as scratch:
        packed = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(scratch, filter="data")
        for name, root in ((commit, Path(scratch)), ("this checkout", ROOT)):
            flags = JOBS[job](root != ROOT, *arguments)
            os.environ["PYTHONPATH"] = str(root / "src")
            run = smallforge(*flags, "--output-dir", Path(scratch, f"run-{len(speeds)}"))
            speeds.append(run.result["tokens"] / run.result["train_seconds"])
            figures = {key: run.result[key] for key in ("steps", "val_loss")}
            say(code=name, tokens_a_second=speeds[-1], peak_mb=run.peak_mb, **figures)
    say(ratio=speeds[1] / speeds[0])


JOBS = {job.__name__: job for job in (pretraining, lora)}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[2] not in JOBS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
