"""The sweep behind the rules for conversations and pairs: validation loss after fixed passes.

    python benchmarks/passes.py "model.name=lumia data.dataset=ROWS training.epochs=20" \\
        "model.dropout=0" "model.dropout=0.2 optimizer.weight_decay=1.7"

The first argument holds the settings that all runs share, and each further one is a run.
"""

import logging
import sys
import tempfile

from harness import say

import smallforge
from smallforge.cli.process import tune
from smallforge.config.layering import parse_overrides


def main(shared: str, *runs: str) -> None:
    for own in runs:
        with tempfile.TemporaryDirectory() as folder:
            settings = parse_overrides(shared.split()) | parse_overrides(own.split())
            result = smallforge.train(set=settings, output_dir=folder)
        figures = (
            "parameters",
            "best_val_loss",
            "val_loss",
            "val_bpb",
            "val_chrf",
            "train_seconds",
        )
        say(run=own, **{name: getattr(result, name) for name in figures})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    tune()
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
