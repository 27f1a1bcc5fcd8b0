"""Opens one value of `--dataset` as a stream of texts, conversations or sentence pairs."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data.readers import hub_datasets
from smallforge.data.readers import registry as formats
from smallforge.data.readers.folders import list_files
from smallforge.data.readers.options import ReadOptions
from smallforge.data.readers.pair_files import aligned_files, partner, read_aligned
from smallforge.data.readers.squad import unfold_squad
from smallforge.data.rows.shapes import Item, Shapes
from smallforge.system.console import log
from smallforge.system.errors import InputError, suggestion
from smallforge.system.files import open_text, refuse_nul

BUILT_IN = ("python-docs", "python-code", "synthetic", *hub_datasets.SHORT_NAMES)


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
    notes: Callable[[], list[str]] = list
    """What the user should know of the rows, once they have been read."""
    first_empty: Callable[[], str] = str
    """The place of the first empty row, once the rows have been read. It may be unknown."""
    left_out: list[str] = field(default_factory=list)
    """The account of a folder's files that are not read."""
    val: "Source | None" = None
    """The validation files of a folder that is split."""


def open_with_validation(
    spec: str, data: DataSettings, sides: Collection[str]
) -> tuple[Source, Source | None]:
    """A source and, where it is to give both sides, any validation data that goes with it."""
    is_scored = "train" not in sides
    source = open_source(
        spec, data, validation=is_scored and (data.is_open("split") or bool(data.val_dataset))
    )
    val = None
    if len(sides) == 2:
        is_short_name = source.streamed and spec.lower() in hub_datasets.SHORT_NAMES
        if specs := data.val_datasets or [spec] * is_short_name:
            val = open_source(specs[0], data, validation=True)
        elif val := source.val:
            log.info("Validating on %s.", val.name)
    for line in (*source.left_out, *(val.left_out if val else ())):
        log.warning("%s", line)
    return source, val


def open_source(spec: str, data: DataSettings, *, validation: bool = False) -> Source:
    if spec == "python-docs" and not os.path.exists(spec):
        return _python_docs()
    if spec == "python-code" and not os.path.exists(spec):
        return open_files(spec, standard_library(), DataSettings())
    if aligned := aligned_files(spec, data):
        size = sum(path.stat().st_size for path in aligned)
        return Source(spec, lambda: read_aligned(aligned, data.encoding), stamps(aligned), size)
    if listing := list_files(spec, data, validation):
        source = open_files(spec, listing.files, data)
        source.left_out = listing.account()
        if files := listing.val_files:
            name = str(files[0]) if len(files) == 1 else f"the validation files of {spec}"
            source.val = open_files(name, files, data)
        return source
    if stream := hub_datasets.locate(spec, data, validation=validation):
        shapes, notes = formats.shapes_of(data), list[str]()

        def items() -> Iterator[Item | Document | None]:
            if stream.one_text:
                return iter([Document(row.values["text"] for row in stream.rows())])
            notes.clear()
            rows = stream.rows()
            return shapes.read_all(
                unfold_squad(rows, spec, notes) if data.reader_version > 2 else rows
            )

        return Source(
            spec, items, stream, None, streamed=True, notes=lambda: notes + shapes.notes(spec)
        )
    if data.source_lang:
        names = f"{spec}.{data.source_lang} and {spec}.{data.target_lang}"
        raise InputError(f"There is no file {spec}, nor the two files {names}. Check the path.")
    raise InputError(
        f"There is no file or folder {spec}, and no data set has that name. "
        f"Check the path. {suggestion(spec, BUILT_IN)}"
    )


def stamps(paths: list[Path]) -> list[object]:
    return [
        (str(path.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino)
        for path, s in ((path, path.stat()) for path in paths)
    ]


def open_files(name: str, paths: list[Path], data: DataSettings) -> Source:
    shapes, notes = formats.shapes_of(data), list[str]()
    aligned = {p: pair for p in paths if data.reader_version > 1 and (pair := partner(p, data))}

    def items() -> Iterator[Item | Document | None]:
        notes.clear()
        for path in paths:
            if path in aligned:
                yield from read_aligned(aligned[path], data.encoding)
            elif formats.has_rows(path, data):
                yield from shapes.read_all(formats.rows_of(path, ReadOptions(data, shapes, notes)))
            else:
                if formats.suffix_of(path) in formats.suffixes("pairs", data) and len(paths) == 1:
                    notes.append(
                        f"{path} is read as plain text. To learn its translations, pass "
                        "--source-lang and --target-lang."
                    )
                yield Document(_pieces(path, data.encoding))

    read = [each for path in paths for each in aligned.get(path, [path])]
    size = sum(path.stat().st_size * (4 if path.suffix == ".gz" else 1) for path in read)
    source = Source(name, items, stamps(read), size, notes=lambda: notes + shapes.notes(name))
    if isinstance(shapes, Shapes):
        source.first_empty = lambda: shapes.first_empty
    return source


def _pieces(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while piece := file.read(1 << 20):
            yield refuse_nul(piece, path)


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
