"""Finds the folder of a comparison, and holds a resumed one to the request that it began with."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from smallforge.runs.folder import RunFolder
from smallforge.system.errors import InputError
from smallforge.system.files import read_json, write_json

FORMAT = 3
"""A comparison resumes under the rules that its runs began with. In format 1 those are the first
entrant's learning rates for all, no search past them, and minutes that include scoring. Up to
format 2, shared model options reach only the entrants that could have n-grams, variants are matched
by parameters, and a subclass is like any other custom model."""
_REQUEST = "request.json"
_SAME = ("models", "lr_trials", "settings", "data", "match", "tokens_per_parameter")


def _decisive(request: dict[str, Any]) -> dict[str, Any]:
    """Without `output.show`, which changes no result, and which released recipes lacked."""
    settings = request.get("settings", {})
    return request | {"settings": {k: v for k, v in settings.items() if k != "output.show"}}


def default_folder(request: dict[str, Any]) -> Path:
    return Path("runs", f"compare-{xxhash.xxh32_hexdigest(repr(request).encode())}")


def candidate_folders(output_dir: str | None, request: dict[str, Any]) -> Iterator[Path | None]:
    """The folders that may hold this comparison already, and then None for a new one.

    An unnamed comparison is named after its tokens. Those of released formats may have read their
    data differently, so each has to be tried.
    """
    if output_dir:
        yield RunFolder(output_dir).path
    ignored = {"data": None, "format": None}
    for file in sorted(Path("runs").glob(f"compare-*/{_REQUEST}")):
        if _decisive(read_json(file)) | ignored == _decisive(request) | ignored:
            yield file.parent
    yield None


def format_of(folder: Path | None) -> int:
    if folder is None or not (folder / _REQUEST).is_file():
        return FORMAT
    return int(read_json(folder / _REQUEST).get("format", 1))


def refuse_other_files(folder: RunFolder) -> None:
    """Refuse a folder that is in use for something other than a comparison."""
    if not (folder.path / _REQUEST).is_file():
        folder.refuse_occupied()


def open_comparison(folder: RunFolder, request: dict[str, Any]) -> dict[str, Any]:
    """Return the request that the comparison began with. Only its seeds and sizes may change."""
    refuse_other_files(folder)
    if not (file := folder.path / _REQUEST).is_file():
        write_json(file, request | {"format": FORMAT})
    original: dict[str, Any] = read_json(file)
    if original.get("format", 1) > FORMAT:
        raise InputError(f"{folder.path} was made by a later smallforge. Upgrade to go on with it.")
    changed = [key for key in _SAME if _decisive(original).get(key) != _decisive(request).get(key)]
    changed += ["sizes"] * (("sizes" in original) != ("sizes" in request))
    if changed:
        raise InputError(
            f"{folder.path} holds a comparison with other {' and '.join(changed)}. "
            "Choose another --output-dir."
        )
    return original
