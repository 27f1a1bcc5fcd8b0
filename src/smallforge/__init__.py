"""Train small language models and translators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from smallforge.errors import InputError, Interrupted, SmallforgeError

if TYPE_CHECKING:
    from smallforge.api import finetune, load, prepare, resume, train
    from smallforge.studies import check, compare, probe, tune

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Interrupted",
    "SmallforgeError",
    "check",
    "compare",
    "finetune",
    "load",
    "prepare",
    "probe",
    "resume",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that `--help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'smallforge' has no attribute {name!r}")
    module = "studies" if name in ("check", "compare", "probe", "tune") else "api"
    return getattr(import_module(f"smallforge.{module}"), name)
