"""What the parts that a time budget adds to `gpt` gain, at an equal number of steps.

    python benchmarks/ablation.py FOLDER... [--steps 300] [--seeds 3]

Each FOLDER has `train.txt` or `train/`, and `val.txt`. The network is the one that three minutes on
two cores choose for the novels, without its n-gram model. Each entrant adds to the one before it.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import say

import smallforge

SHARED = {
    "model.layers": 2,
    "model.width": 128,
    "model.feed_forward": 384,
    "training.sampled_tokens": 512,
    "data.max_bytes": 4_000_000,
    "evaluation.max_tokens": 40_000,
    "evaluation.every": 0,
}
ADDED = {
    "plain": {},
    "gate and skips": {"model.attention_gate": True, "model.embedding_skips": True},
    "embeddings from counts": {
        "training.embedding_init": "counts",
        "optimizer.embedding_lr_ratio": 0.35,
    },
}


def loss_of(folder: Path, settings: dict, steps: int, seed: int) -> float:
    train = next(path for path in (folder / "train", folder / "train.txt") if path.exists())
    flags = {"tokenizer": "bpe:8192", "seq_len": 128, "batch_size": 16, "max_steps": steps}
    with tempfile.TemporaryDirectory() as scratch:
        places = {"val_dataset": folder / "val.txt", "output_dir": Path(scratch, "run")}
        return smallforge.train(train, seed=seed, set=settings, **flags, **places).val_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for folder in args.folders:
        settings = SHARED
        for name, added in ADDED.items():
            settings = settings | added
            losses = [loss_of(folder, settings, args.steps, seed) for seed in range(args.seeds)]
            each = [round(loss, 4) for loss in losses]
            say(text=folder.name, entrant=name, loss=statistics.mean(losses), seeds=each)


if __name__ == "__main__":
    main()
