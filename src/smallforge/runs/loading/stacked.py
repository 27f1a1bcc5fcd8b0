"""Stores the base of a LoRA run as adapters, where that base is itself a LoRA run on a Hub model.

The merged weights would be as large as the Hub model, which can be fetched again by its revision.
"""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from smallforge.config.settings import LoraSettings
from smallforge.runs.record import Origin
from smallforge.runs.tensors import Tensors, checksum


class Beneath(BaseModel):
    """The note beside stored adapters. It says how they were attached, and to which model."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    base: str
    lora: LoraSettings
    origin: Origin


class EarlierAdapters(NamedTuple):
    tensors: Tensors
    beneath: Beneath
    vocab_size: int
    merged_checksum: str


def smallest_copy(
    weights: Tensors, vocab_size: int, earlier: EarlierAdapters | None
) -> tuple[Tensors, Any]:
    """The tensors and the note to store. Adapters serve only if they merge to these weights."""
    if earlier and (earlier.vocab_size, earlier.merged_checksum) == (vocab_size, checksum(weights)):
        return earlier.tensors, earlier.beneath.model_dump(mode="json")
    return weights, None
