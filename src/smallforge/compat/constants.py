"""Released constants and types, with their released values. Today's code does not read them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from smallforge.system.old_names import table


class Rung(NamedTuple):
    layers: int
    width: int
    batch_size: int
    seq_len: int

    @property
    def parameters(self) -> int:
        return 10 * self.layers * self.width**2


LADDER = (
    Rung(1, 64, 16, 64),
    Rung(2, 64, 16, 64),
    Rung(2, 128, 16, 128),
    Rung(4, 128, 16, 128),
    Rung(4, 256, 16, 256),
    Rung(6, 384, 24, 256),
    Rung(8, 512, 16, 512),
    Rung(12, 768, 8, 1024),
)
ACCELERATOR_BATCH, DATA_PER_PARAMETER, SAFE_PASSES = 4, 1.0, 4
DEFAULT_LENGTH = {
    "text": {"max_steps": 1000},
    "synthetic": {"max_steps": 1000},
    "conversations": {"epochs": 3.0},
    "pairs": {"epochs": 10.0},
}
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MOVED = table()["modules"]
HeaderTest = Callable[[list[str]], bool]
Tokenise = Callable[[list[Any], Any], list[Any]]
