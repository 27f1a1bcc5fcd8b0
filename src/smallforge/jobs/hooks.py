"""What a caller adds to a run besides its request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from smallforge.config.settings import Settings
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.system.clock import awake

if TYPE_CHECKING:
    from smallforge.data.tokenization.tokenizer import Tokenizer
    from smallforge.models.language_model import LanguageModel
    from smallforge.planning.planner import Check
    from smallforge.training.loop import Callback, Loop

MakeCallbacks = Callable[["Loop", RunFolder], list["Callback"]]
EpochCallback = Callable[[int, dict[str, list[Any]]], object]
ExportLimit = Callable[[Settings, "LanguageModel", dict[str, Any] | None, "Tokenizer"], str | None]


@dataclass
class Hooks:
    code: CustomCode = field(default_factory=CustomCode)
    started: float = field(default_factory=awake)
    """When the time budget began."""
    check: "Check | None" = None
    callbacks: Callable[[Settings], MakeCallbacks] | None = None
    """Sees the settings at the start, and makes its callbacks once there is a loop."""
    epoch_callback: EpochCallback | None = None
    trial: Any = None
    training_seconds: float | None = None
    """Under a time budget, the steps take exactly this long, and all other work comes on top."""
    overview: bool = False
    """Whether the result gets baselines and a sample."""
    export_limit: ExportLimit | None = None
    """Gives a line for the opening of a new run, if there is a format that it cannot be put in."""
