"""Train small language models and translators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from smallforge.system import old_names
from smallforge.system.errors import InputError, Interrupted, SmallforgeError

if TYPE_CHECKING:
    from smallforge.api import disk, finetune, load, prepare, resume, train
    from smallforge.api.experiments import check, compare, doctor, probe, tune
    from smallforge.api.prediction import predict
    from smallforge.api.publishing import checked_export, export, push, report

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Interrupted",
    "SmallforgeError",
    "check",
    "checked_export",
    "compare",
    "disk",
    "doctor",
    "export",
    "finetune",
    "load",
    "predict",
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
    modules = ("api", "api.publishing", "api.prediction", "api.experiments")
    for module in modules if name in __all__ else ():
        if function := getattr(import_module(f"smallforge.{module}"), name, None):
            import_module("smallforge.api.signatures").show_keywords(function)
            return function
    raise AttributeError(f"module 'smallforge' has no attribute {name!r}")


def __dir__() -> list[str]:
    """A notebook completes these names, also before their first use."""
    return sorted({*globals(), *__all__})


old_names.install()
