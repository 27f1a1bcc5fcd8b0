"""Keeps the import paths of earlier releases working, from the table in `old_names.toml`.

An old path gives the very object that today's path gives, or else an adapter from `compat/`.
Nothing is imported until it is used.
"""

import sys
from collections.abc import Sequence
from functools import cache, reduce
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGE = "smallforge"


def install() -> None:
    """Called once, at the end of `import smallforge`."""
    sys.meta_path.insert(0, _Finder())
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == PACKAGE:
            _add_old_names(module)


@cache
def table() -> dict[str, dict[str, Any]]:
    # These two would double the time that `import smallforge` takes.
    import tomllib
    from pathlib import Path

    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@cache
def changes() -> dict[str, list[tuple[str, str, Any]]]:
    """By module, the kind, name and entry of each change to its arguments and attributes."""
    found: dict[str, list[tuple[str, str, Any]]] = {}
    for kind in ("keywords", "calls", "attributes"):
        for place, entry in table()[kind].items():
            module, _, name = place.partition(":")
            found.setdefault(module, []).append((kind, name, entry))
    return found


def find(place: str) -> Any:
    """The object that the table calls `module:name`."""
    home, _, attributes = place.partition(":")
    return reduce(getattr, attributes.split("."), import_module(f"{PACKAGE}.{home}"))


class _Finder:
    """Finds the modules that moved, and those that have to answer to names they no longer hold."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: Any) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        if package != PACKAGE:
            return None
        if module in table()["modules"]:
            return ModuleSpec(name, _MovedLoader())  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path)
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        if spec.submodule_search_locations or module in table()["names"] | changes():
            spec.loader = _OldNamesLoader(name, spec.loader.path)
            return spec
        return None


class _MovedLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        successor = table()["modules"][module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = import_module(f"{PACKAGE}.{successor}")


class _OldNamesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)
        if module.__name__.partition(".")[2] in changes():
            find("compat.patching:patch")(module)


def _add_old_names(module: ModuleType) -> None:
    """Give the module a `__getattr__`, which Python calls only for a name that it lacks."""
    path = module.__name__.partition(".")[2]
    own_getattr = vars(module).get("__getattr__")

    def __getattr__(name: str) -> Any:
        moved = table()["names"].get(path, {})
        if name in moved:
            return find(moved[name])
        if f"{path}.{name}".lstrip(".") in table()["modules"]:
            return import_module(f"{module.__name__}.{name}")
        if name == "__all__" and moved:  # for `from module import *`
            return [each for each in (*vars(module), *moved) if not each.startswith("_")]
        if own_getattr:
            return own_getattr(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = __getattr__
