"""Memory and time as the data grows tenfold.

    python benchmarks/data_scaling.py TEXT_FILE [--tokenizer bpe]

Training's memory is what the process holds that is no mapped file, sampled every 20 ms on Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import say, smallforge


def training_memory(folder: Path, megabytes: int) -> None:
    file = folder / "ids.bin"
    with file.open("wb") as out:
        for seed in range(megabytes // 10):
            np.random.default_rng(seed).integers(256, size=5_000_000, dtype=np.uint16).tofile(out)
    flags = ["--dataset", file, "--token-dtype", "uint16", "--tokenizer", "byte", "--size", "tiny"]
    command = [sys.executable, "-m", "smallforge", "train", *flags, "--max-steps", "30"]
    command += ["--output-dir", folder / f"run-{megabytes}"]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    say(token_file_mb=megabytes, status=process.returncode, peak_mb=peak / 1e6)


def preparing(folder: Path, text: bytes, megabytes: int, tokenizer: str) -> None:
    file = folder / "text.txt"
    with file.open("wb") as out:
        out.writelines([text] * round(megabytes * 1e6 / len(text)))
    done = smallforge(
        "prepare",
        "--dataset",
        file,
        "--tokenizer",
        tokenizer,
        "--output-dir",
        folder / f"tokens-{megabytes}",
    )
    say(text_mb=file.stat().st_size / 1e6, seconds=done.seconds, peak_mb=done.peak_mb)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="bpe")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SMALLFORGE_CACHE"] = scratch
        for size in (100, 1000):
            training_memory(Path(scratch), size)
        for size in (50, 500):
            preparing(Path(scratch), args.text.read_bytes(), size, args.tokenizer)
