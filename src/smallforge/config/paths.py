"""The files that a request names, by paths that hold in any working directory."""

import glob
import os

from smallforge.config.request import Request

_PATHS = (
    "data.dataset",
    "data.val_dataset",
    "data.tokenizer",
    "data.target_tokenizer",
    "base.path",
)


def absolute(request: Request) -> Request:
    given, changed = request.values_from(), {}
    for key in _PATHS:
        value = given.get(key)
        if not value or ("tokenizer" in key and value.lower() in ("char", "byte", "bpe")):
            continue
        language = request.data.source_lang
        several = isinstance(value, list)
        changed[key] = (
            [_absolute(v, language) for v in value] if several else _absolute(value, language)
        )
    place, _, name = request.model.name.rpartition(":")
    if place.endswith(".py"):
        changed["model.name"] = f"{os.path.abspath(os.path.expanduser(place))}:{name}"
    elif not place and "model.name" in given:
        changed["model.name"] = name.lower()
    return request.replace(changed)


def _absolute(name: str, language: str | None) -> str:
    """A name that no file has, such as one on the Hub, stays as it is."""
    path = os.path.expanduser(name)
    patterns = (glob.escape(path), path, f"{glob.escape(path)}.{language}*")
    found = any(next(glob.iglob(pattern, recursive=True), None) for pattern in patterns)
    return os.path.abspath(path) if path and found else name
