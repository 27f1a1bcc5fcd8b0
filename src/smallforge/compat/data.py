"""The released ways to read files and to load a corpus."""

from collections.abc import Callable, Iterator
from pathlib import Path

from smallforge.config.request import validate
from smallforge.config.settings import DataSettings
from smallforge.data.batching.batches import Examples
from smallforge.data.batching.sequences import Sequences
from smallforge.data.cache.spool import Side
from smallforge.data.datasets import open_datasets
from smallforge.data.readers import delimited, folders, json_rows, parquet, po, registry
from smallforge.data.readers.options import ReadOptions
from smallforge.data.readers.sources import Source
from smallforge.data.rows.pairs import PairShapes
from smallforge.data.rows.row import Row
from smallforge.data.rows.shapes import Shapes
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.planning.rules import corpus as corpus_rules
from smallforge.tasks import registry as tasks

Note = Callable[[str], object]


def read_json(path: Path, encoding: str) -> Iterator[Row]:
    return json_rows.read_json(path, _options(encoding))


def read_json_lines(path: Path, encoding: str) -> Iterator[Row]:
    return json_rows.read_json_lines(path, _options(encoding))


def read_parquet(path: Path) -> Iterator[Row]:
    return parquet.read_parquet(path, _options("utf-8"))


def read_table(path: Path, encoding: str, tabs: bool, shapes: PairShapes) -> Iterator[Row]:
    return (delimited.read_tsv if tabs else delimited.read_csv)(path, _options(encoding, shapes))


def read_catalogue(path: Path, encoding: str, shapes: PairShapes, note: Note) -> Iterator[Row]:
    return _noting(po.read_catalogue, path, _options(encoding, shapes), note)


def rows_of(
    path: Path, data: DataSettings, shapes: Shapes | PairShapes, note: Note = lambda _: None
) -> Iterator[Row]:
    return _noting(registry.rows_of, path, ReadOptions(data, shapes, []), note)


def _options(encoding: str, shapes: PairShapes | None = None) -> ReadOptions:
    source, target = shapes.languages if shapes else (None, None)
    data = DataSettings(encoding=encoding, source_lang=source, target_lang=target)
    return ReadOptions(data, shapes or Shapes(data), [])


def _noting(
    read: Callable[[Path, ReadOptions], Iterator[Row]], path: Path, options: ReadOptions, note: Note
) -> Iterator[Row]:
    yield from read(path, options)
    for each in options.notes:
        note(each)


def list_files(spec: str) -> list[Path]:
    listing = folders.list_files(spec, DataSettings(), sift=False)
    return listing.files if listing else []


def load_corpus(
    data: DataSettings,
    given: Vocabulary | None = None,
    *,
    whole: bool = False,
    enough: Callable[[Source], int | None],
    earlier: str | None = None,
) -> Corpus:
    if data.is_open("max_bytes"):
        members = open_datasets(data, whole).members
        limits = [enough(member.source) or 0 for member in members if "train" in member.sides]
        data = data.model_copy(update={"max_bytes": max(limits, default=0) or None})
    return corpus_rules.load_corpus(data, given, whole=whole, earlier=earlier)


def examples_of(corpus: Corpus, side: Side, data: DataSettings, seq_len: int) -> Examples:
    settings = validate({"training.seq_len": seq_len}).model_copy(update={"data": data})
    return tasks.examples_of(tasks.task_for(settings, corpus), corpus, side, settings)


def describe_losses(examples: Sequences, name: str) -> str:
    return examples.describe_dropped_rows(name)


def report_losses(examples: Examples, name: str) -> None:
    examples.warn_of_dropped_rows(name)
