"""Checkpoints: whole or absent, and the older ones go only once the newer is on disk."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from smallforge.console import log
from smallforge.files import PARTIAL, remove, replacing
from smallforge.runs.folder import WEIGHTS, RunFolder
from smallforge.runs.tensors import Damaged, Tensors, read_tensors, write_tensors

_TRAINING = "training.safetensors"


class Checkpoint(NamedTuple):
    weights: Tensors
    training: Tensors
    """The optimiser, the random state and any carried state."""
    state: dict[str, Any]


def list_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first."""
    found = [p for p in folder.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(found, key=_step)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def save_checkpoint(folder: RunFolder, step: int, checkpoint: Checkpoint, keep: int) -> Path:
    path = folder.checkpoints / f"step-{step:08}"
    if not path.exists():
        with replacing(path) as partial:
            partial.mkdir()
            write_tensors(partial / WEIGHTS, checkpoint.weights)
            write_tensors(partial / _TRAINING, checkpoint.training, checkpoint.state)
    for old in list_checkpoints(folder)[:-keep]:
        remove(old.rename(old.with_name(PARTIAL + old.name)))  # never half of one under its name
    return path


def load_newest(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint that is whole. Damaged ones that are newer are set aside."""
    damaged: list[tuple[Path, Damaged]] = []
    for path in reversed(list_checkpoints(folder)):
        try:
            checkpoint = Checkpoint(
                read_tensors(path / WEIGHTS)[0], *read_tensors(path / _TRAINING)
            )
            if checkpoint.state is None:
                raise Damaged(f"{path / _TRAINING} is damaged: it holds no training state.")
        except Damaged as error:
            damaged.append((path, error))
            continue
        for broken, why in damaged:
            aside = broken.with_name(f"damaged-{broken.name}")
            log.warning("%s Going on from %s; it is kept as %s.", why, path.name, aside.name)
            remove(aside)
            broken.rename(aside)
        return checkpoint
    if damaged:
        raise Damaged(
            f"{damaged[0][1]} No earlier checkpoint is whole. Restore it from a copy, or remove "
            f"{folder.checkpoints} to train again from the first step."
        )
    return None


def save_weights(path: Path, weights: Tensors, note: Any = None) -> None:
    with replacing(path) as partial:
        write_tensors(partial, weights, note)
