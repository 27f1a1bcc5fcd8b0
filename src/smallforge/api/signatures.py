"""Shows the typed keywords of `keywords.py` to tools that look at a function while Python runs.

`help`, `inspect.signature` and notebooks do not read `Unpack`, and would show only `**options`.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_overloads

from smallforge.api import keywords

Class = TypeVar("Class", bound=type)


class _Unset:
    """The default of a keyword that may be left out. It is shown as in a stub file."""

    def __repr__(self) -> str:
        return "..."


def show_keywords(function: Callable[..., Any]) -> None:
    """Name in the function's signature each keyword that its `**options` stands for."""
    if hasattr(function, "__signature__"):
        return
    # Where the function itself is untyped, its first overload has the type.
    typed = (function, *get_overloads(function))
    hints = " ".join(str(hint) for each in typed for hint in each.__annotations__.values())
    if not (found := re.search(r"Unpack\[(\w+)\]", hints)):
        return
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    added = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=_Unset(), annotation=_shown(hint))
        for name, hint in sorted(getattr(keywords, found[1]).__annotations__.items())
        if name not in signature.parameters
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *added, rest])


def with_keywords_shown(cls: Class) -> Class:
    for method in filter(inspect.isfunction, vars(cls).values()):
        show_keywords(method)
    return cls


def _shown(hint: Any) -> Any:
    return getattr(hint, "__forward_arg__", hint)
