"""Train small language models and translators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from smallforge.errors import InputError, Interrupted, SmallforgeError

if TYPE_CHECKING:
    from smallforge.api import finetune, load, prepare, resume, train
    from smallforge.sharing import export, push, report
    from smallforge.studies import check, compare, probe, tune

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Interrupted",
    "SmallforgeError",
    "check",
    "compare",
    "export",
    "finetune",
    "load",
    "prepare",
    "probe",
    "push",
    "report",
    "resume",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that `--help` stays quick."""
    for module in ("api", "sharing", "studies") if name in __all__ else ():
        if function := getattr(import_module(f"smallforge.{module}"), name, None):
            return function
    raise AttributeError(f"module 'smallforge' has no attribute {name!r}")
