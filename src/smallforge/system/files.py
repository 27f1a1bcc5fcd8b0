"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import codecs
import gzip
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from smallforge.system.errors import InputError

STDIN = Path("standard input")
PARTIAL = ".partial-"
ENCODING_ADVICE = (
    "If it was saved as UTF-16 or Windows-1252, pass --encoding utf-16 or --encoding cp1252, "
    "or save it as UTF-8."
)


@contextmanager
def open_text(
    path: Path | None, encoding: str = "utf-8", newline: str | None = None
) -> Iterator[TextIO]:
    """Open a text file, gzipped or not, or standard input. Failing to read it is an
    `InputError`."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}. {ENCODING_ADVICE}") from None
    opener: Any = gzip.open if path and path.suffix.lower() == ".gz" else open
    try:
        with opener(path or os.dup(0), "rt", encoding=codec, newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path or STDIN} is not {encoding} text ({error}). {ENCODING_ADVICE}"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Fetch it again.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def refuse_nul(text: str, path: Path) -> str:
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, which text does not. {ENCODING_ADVICE}")
    return text


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or a new folder to. It becomes `path` once it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        yield partial
        for written in (*(partial.iterdir() if partial.is_dir() else ()), partial):
            flush(written)
        partial.replace(path)
        flush(path.parent)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def refuse_filled(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose a new one.")
    return folder


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
