"""Everything that a run will do, decided before its first step."""

from dataclasses import dataclass
from typing import Any

from smallforge.config.request import Request


@dataclass(frozen=True)
class Estimates:
    parameters: int
    trainable_parameters: int
    table_parameters: int
    """Those of the n-gram table, which count in `parameters` too."""
    steps: int
    tokens: int
    passes: float
    memory_bytes: int
    """For the model, its optimiser and a micro-batch. Python and torch come on top."""
    disk_bytes: int


@dataclass(frozen=True)
class RunPlan:
    settings: Request
    """The request, with every open value decided."""
    micro_batches: int
    """In a step, on all ranks."""
    estimates: Estimates
    closing_seconds: float | None = None
    """What a time budget keeps back for the last evaluation and the last saves."""

    def entries(self) -> dict[str, dict[str, Any]]:
        return {
            key: {"value": value, "source": self.settings.source(key)}
            for key, value in self.settings.flat().items()
        }
