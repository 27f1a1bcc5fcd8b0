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
        value = os.path.expanduser(given.get(key) or "")
        if "tokenizer" in key and value.lower() in ("char", "byte", "bpe"):
            continue
        aligned = f"{glob.escape(value)}.{request.data.source_lang}*"
        patterns = (glob.escape(value), value, aligned)
        if value and any(next(glob.iglob(pattern, recursive=True), None) for pattern in patterns):
            changed[key] = os.path.abspath(value)
    place, _, name = request.model.name.rpartition(":")
    if place.endswith(".py"):
        changed["model.name"] = f"{os.path.abspath(os.path.expanduser(place))}:{name}"
    elif not place and "model.name" in given:
        changed["model.name"] = name.lower()
    return request.replace(changed)
