"""Lets today's functions and classes take the arguments and attributes of earlier releases."""

import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from smallforge.layers.renamed import renamed
from smallforge.system.old_names import PACKAGE, changes, find


def patch(module: ModuleType) -> None:
    """Apply the table's entries for a module that has just been imported."""
    for kind, path, entry in changes()[module.__name__.removeprefix(f"{PACKAGE}.")]:
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, module)
        if kind == "attributes":
            setattr(owner, name, _alias(entry))
            continue
        today = vars(owner)[name]
        function = getattr(today, "__func__", today)  # that of a class method or a static method
        patched = renamed(**entry)(function) if kind == "keywords" else _either(function, entry)
        setattr(owner, name, patched if function is today else type(today)(patched))


def _alias(name: str) -> property:
    return property(attrgetter(name), lambda self, value: setattr(self, name, value))


def _either(function: Callable[..., Any], adapters: list[str]) -> Callable[..., Any]:
    """A call that does not fit today's parameters goes to the first adapter that it fits."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for released in () if _fits(function, args, kwargs) else map(find, adapters):
            if _fits(released, args, kwargs):
                return released(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def _fits(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
