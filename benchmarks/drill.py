"""Kill runs at random moments, and check that each resumes to the very same weights.

    python benchmarks/drill.py [--kills 100] [--seed 0]

Pretraining, QLoRA and translation take turns. Every second kill waits for a save to begin.
The seed fixes the waits; where exactly a kill lands also depends on the machine.
"""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import say

import smallforge

KILLS_A_RUN = 6
SHORT = {
    "max_steps": 40,
    "batch_size": 4,
    "seq_len": 32,
    "save_every": 2,
    "eval_every": 5,
    "log_every": 1,
    "device": "cpu",
}


def train(folder: Path, options: dict) -> None:
    logging.getLogger("smallforge").setLevel(logging.ERROR)
    if (folder / "settings.yaml").exists():
        smallforge.resume(folder)
    else:
        smallforge.train(output_dir=folder, **SHORT, **options)


def kinds(root: Path, chooser: random.Random) -> dict[str, dict]:
    lines = [
        " ".join(chooser.choices(["ab", "cd", "ef", "gh", "ij"], k=chooser.randint(2, 6)))
        for _ in range(200)
    ]
    languages = {"model": "translator", "source_lang": "a", "target_lang": "b"}
    noisy = {"model.dropout": 0.1, "model.ngram_order": 3}
    return {
        "pretraining": {"dataset": lines, "size": "tiny", "set": noisy},
        "qlora": {
            "dataset": [{"prompt": x, "completion": x[::-1]} for x in lines],
            "base": root / "pretraining",
            "qlora": True,
            "set": {"lora.dropout": 0.1},
        },
        "translation": {"dataset": [{"a": x, "b": x.upper()} for x in lines], **languages},
    }


def is_saving(folder: Path) -> bool:
    return any(folder.glob("checkpoints/.partial-*"))


def kill_once(
    process: multiprocessing.Process, folder: Path, chooser: random.Random, in_save: bool
) -> bool:
    """Whether the process was still running."""
    log = folder / "training_log.jsonl"
    before = log.stat().st_size if log.exists() else 0
    while in_save and process.is_alive():
        if log.exists() and log.stat().st_size > before and is_saving(folder):
            break
        time.sleep(0.0005)  # A save takes several milliseconds.
    time.sleep(chooser.uniform(0, 0.003 if in_save else 0.8))
    process.kill()
    process.join()
    if process.exitcode > 0:
        sys.exit(f"{folder} failed to resume.")
    return process.exitcode < 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chooser, context = random.Random(args.seed), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["smallforge.jobs.execution", "peft", "bitsandbytes"])

    def start(folder: Path, options: dict) -> multiprocessing.Process:
        (process := context.Process(target=train, args=(folder, options))).start()
        return process

    kills = in_saves = runs = identical = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SMALLFORGE_CACHE"], root = scratch, Path(scratch)
        chosen = list(kinds(root, chooser).items())
        for name, options in chosen:
            start(root / name, options).join()
        while kills < args.kills:
            (name, options), folder = chosen[runs % 3], root / f"killed-{runs}"
            for _ in range(min(KILLS_A_RUN, -(-args.kills // 3), args.kills - kills)):
                kills += kill_once(start(folder, options), folder, chooser, kills % 2 == 0)
                in_saves += is_saving(folder)
            start(folder, options).join()
            whole, killed = (
                Path(run, "final/model.safetensors").read_bytes() for run in (root / name, folder)
            )
            runs, identical = runs + 1, identical + (whole == killed)
    say(kills=kills, found_in_a_save=in_saves, runs=runs, identical=identical)
    sys.exit(identical != runs)


if __name__ == "__main__":
    main()
