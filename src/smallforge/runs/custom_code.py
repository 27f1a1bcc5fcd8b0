"""Opening a run never runs code that the run names, unless the caller says so."""

import filecmp
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from smallforge.config.settings import Settings
from smallforge.runs.folder import RunFolder
from smallforge.system.errors import InputError

if TYPE_CHECKING:
    from torch import nn

READY_MODULE = "ready-made:"
"""How the name of a model starts that was handed over as an object, and so cannot be rebuilt."""


@dataclass
class CustomCode:
    """What the caller allows or supplies, for a run whose model is not built in."""

    trusted: bool = False
    module: "nn.Module | None" = None
    named: str | None = None
    """A class that the caller has just named. A run may use its copy of that very file."""

    def allows(self, folder: RunFolder, name: str) -> bool:
        if self.trusted or name != self.named:
            return self.trusted
        own = Path(name.rpartition(":")[0])
        return not folder.code.exists() or (own.is_file() and filecmp.cmp(own, folder.code, False))


def trusted_settings(folder: RunFolder, settings: Settings, code: CustomCode) -> Settings:
    """`settings`, with a user's class pointed at the run's own copy of its file."""
    name = settings.model.name
    if ":" not in name or code.module is not None:
        return settings
    if name.startswith(READY_MODULE):
        raise InputError(
            f"{folder.path} trained a ready-made {name.removeprefix(READY_MODULE)}. "
            "Open it from Python, and pass a new one as model=."
        )
    if not code.allows(folder, name):
        raise InputError(
            f"Opening {folder.path} would run the Python code that it names ({name}). "
            "If you trust that code, pass --trust-code."
        )
    place, _, class_name = name.rpartition(":")
    if not folder.code.is_file():
        return settings
    sys.path.append(str(Path(place).parent))  # for the file's neighbours, where they still are
    model = settings.model.model_copy(update={"name": f"{folder.code}:{class_name}"})
    return settings.model_copy(update={"model": model})
