"""Where tokenised data is kept between runs."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from smallforge.system.errors import InputError
from smallforge.system.files import replacing

_VERSION = 1


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smallforge"
    return Path(os.environ.get("SMALLFORGE_CACHE") or default).absolute()


def cache_path(*identity: object) -> Path:
    return cache_root() / xxhash.xxh3_128_hexdigest(
        repr((_VERSION, identity)).encode(errors="replace")
    )


def store_rows(rows: Iterable[Any]) -> str:
    """Write rows that exist only in memory to a file, so that a run on them can resume."""
    digest = xxhash.xxh3_128()
    scratch = cache_root() / f"rows-{os.getpid()}-{id(digest)}"
    with replacing(scratch) as partial, partial.open("wb") as file:
        try:
            for row in rows:
                line = json.dumps(row, default=_plain).encode() + b"\n"
                digest.update(line)
                file.write(line)
        except TypeError as error:
            raise InputError(
                f"A data set should be a path, a name or a list of rows: {error}."
            ) from None
    return str(scratch.replace(cache_root() / f"rows-{digest.hexdigest()}.jsonl"))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_spec(dataset: Any) -> str | None:
    """A path or a name as it is, and rows in memory as the file that they were written to."""
    if isinstance(dataset, str | os.PathLike | None):
        return dataset and str(os.fspath(dataset))  # type: ignore[return-value]
    if isinstance(dataset, dict):
        raise InputError("Pass one split as the data set, such as dataset['train'].")
    return store_rows(dataset)
