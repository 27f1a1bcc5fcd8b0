"""From what the user passed as a data set to a stream of texts, conversations or pairs."""

import glob
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data import hub_datasets, tables
from smallforge.data.pairs import Pair, PairShapes
from smallforge.data.shapes import Item, Shapes
from smallforge.system.console import log
from smallforge.system.errors import InputError, suggestion
from smallforge.system.files import STDIN, open_text, refuse_nul

BUILT_IN = ("python-docs", "python-code", "synthetic", *hub_datasets.SHORT_NAMES)
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_TEXTS = (".txt", ".text", ".md", ".rst")


class Document(NamedTuple):
    """A text that may be too long to hold at once."""

    pieces: Iterator[str]


@dataclass
class Source:
    name: str
    items: Callable[[], Iterator[Item | Document | None]]
    """None stands for an empty row."""
    identity: object
    """Changes whenever the content may have."""
    size: int | None
    """About how many bytes it holds, where that is known."""
    streamed: bool = False


def open_source(spec: str, data: DataSettings, *, validation: bool = False) -> Source:
    if spec == "python-docs" and not os.path.exists(spec):
        return _python_docs()
    if spec == "python-code" and not os.path.exists(spec):
        return _files(spec, standard_library(), DataSettings())
    if aligned := _aligned_files(spec, data):
        size = sum(path.stat().st_size for path in aligned)
        return Source(spec, lambda: _pairs(aligned, data.encoding), stamps(aligned), size)
    if paths := list_files(spec):
        return _files(spec, paths, data)
    if stream := hub_datasets.locate(spec, data, validation=validation):
        shapes = _shapes(data)

        def items() -> Iterator[Item | Document | None]:
            if stream.one_text:
                return iter([Document(row.values["text"] for row in stream.rows())])
            return map(shapes.read, stream.rows())

        return Source(spec, items, stream, None, streamed=True)
    if data.source_lang:
        names = f"{spec}.{data.source_lang} and {spec}.{data.target_lang}"
        raise InputError(f"There is no file {spec}, nor the two files {names}. Check the path.")
    raise InputError(
        f"There is no file or folder {spec}, and no data set has that name. "
        f"Check the path. {suggestion(spec, BUILT_IN)}"
    )


def _shapes(data: DataSettings) -> Shapes | PairShapes:
    return PairShapes(data) if data.source_lang or data.target_lang else Shapes(data)


def stamps(paths: list[Path]) -> list[object]:
    return [
        (str(path.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino)
        for path, s in ((path, path.stat()) for path in paths)
    ]


def list_files(spec: str) -> list[Path]:
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else map(Path, glob.iglob(str(path), recursive=True))
    found = sorted({f for match in matches for f in (_walk(match) if match.is_dir() else [match])})
    usable = [file for file in found if _is_text(file)]
    if skipped := sorted(set(found) - set(usable)):
        log.info("Left out %d files that are not text, such as %s.", len(skipped), skipped[0])
    if not usable and (found or path.is_dir()):
        raise InputError(f"{spec} holds no text files or tables. Point --dataset at some.")
    return usable


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "settings.yaml" in names and "run.lock" in names:  # a run's own files are no corpus
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_text(path: Path) -> bool:
    if not path.is_file():
        return False
    if _suffix(path) in _TABLES + _TEXTS:
        return True
    with path.open("rb") as file:
        return b"\0" not in file.read(8192)


def _files(name: str, paths: list[Path], data: DataSettings) -> Source:
    shapes = _shapes(data)

    def items() -> Iterator[Item | Document | None]:
        for path in paths:
            if _suffix(path) in _TABLES or isinstance(shapes, PairShapes):
                yield from map(shapes.read, _rows(path, data.encoding, shapes))
            else:
                yield Document(_pieces(path, data.encoding))

    size = sum(path.stat().st_size * (4 if path.suffix == ".gz" else 1) for path in paths)
    return Source(name, items, stamps(paths), size)


def _rows(path: Path, encoding: str, shapes: Shapes | PairShapes) -> Iterator[tables.Row]:
    suffix = _suffix(path)
    if suffix == ".parquet":
        return tables.read_parquet(path)
    if suffix == ".json":
        return tables.read_json(path, encoding)
    if suffix in (".jsonl", ".ndjson"):
        return tables.read_json_lines(path, encoding)
    unnamed = shapes.languages if isinstance(shapes, PairShapes) and suffix != ".csv" else None
    return tables.read_delimited(path, encoding, suffix != ".csv", shapes.fits, unnamed)


def _pieces(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while piece := file.read(1 << 20):
            yield refuse_nul(piece, path)


def _aligned_files(prefix: str, data: DataSettings) -> list[Path] | None:
    if data.source_lang and not os.path.isfile(prefix):
        for ending in ("", ".gz"):
            languages = (data.source_lang, data.target_lang)
            paths = [Path(f"{prefix}.{name}{ending}").expanduser() for name in languages]
            if all(path.is_file() for path in paths):
                return paths
    return None


def read_lines(path: Path | None, encoding: str) -> Iterator[str]:
    """Lines that only a newline ends."""
    with open_text(path, encoding, newline="\n") as file:
        yield from (line.rstrip("\r\n") for line in tables.bounded_lines(file, path or STDIN))


def _pairs(paths: list[Path], encoding: str) -> Iterator[Pair | None]:
    def count(path: Path) -> int:
        lines = enumerate(read_lines(path, encoding), start=1)
        return max((number for number, line in lines if line.strip()), default=0)

    totals = [sum(1 for _ in read_lines(path, encoding)) for path in paths]
    if totals[0] != totals[1] and count(paths[0]) != count(paths[1]):
        raise InputError(
            f"{paths[0]} has {totals[0]} lines and {paths[1]} has {totals[1]}. "
            "Aligned files need one line each for every pair."
        )
    for source, target in zip_longest(*(read_lines(p, encoding) for p in paths), fillvalue=""):
        yield Pair(source.strip(), target.strip()) if source.strip() and target.strip() else None


def _python_docs() -> Source:
    from pydoc_data.topics import topics

    texts = sorted(set(topics.values()))
    # Some topics are quoted whole inside others, and would end up on both sides of a split.
    texts = [text for text in texts if sum(text.strip() in other for other in texts) == 1]
    return Source("python-docs", lambda: iter(texts), sys.version, sum(map(len, texts)))


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = re.compile(r"tests?|idle_test|(site|dist)-packages|pydoc_data|encodings|lib2to3")
    found = []
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not left_out.fullmatch(name)]
        found += [
            Path(parent, name) for name in names if re.fullmatch(r"(?!_sysconfig).*\.py", name)
        ]
    return sorted(found)
