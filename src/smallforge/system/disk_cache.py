"""Where tokenised data is kept between runs."""

import os
from pathlib import Path

import xxhash

_VERSION = 1


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smallforge"
    return Path(os.environ.get("SMALLFORGE_CACHE") or default).absolute()


def cache_path(*identity: object) -> Path:
    return cache_root() / xxhash.xxh3_128_hexdigest(
        repr((_VERSION, identity)).encode(errors="replace")
    )
