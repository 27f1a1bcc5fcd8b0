"""Train small language models and translators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from smallforge.errors import InputError, Interrupted, SmallforgeError

if TYPE_CHECKING:
    from smallforge.api import finetune, load, prepare, resume, train

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Interrupted",
    "SmallforgeError",
    "finetune",
    "load",
    "prepare",
    "resume",
    "train",
]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that `--help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'smallforge' has no attribute {name!r}")
    return getattr(import_module("smallforge.api"), name)
