"""A source read once into a temporary file, from which either side of a split can be replayed."""

import json
import struct
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from smallforge.config.settings import DataSettings
from smallforge.data.cache.stratified import stratified
from smallforge.data.readers.sources import Document, Source
from smallforge.data.rows.groups import Group
from smallforge.data.rows.labelled import labelled_of
from smallforge.data.rows.pairs import Pair
from smallforge.data.rows.shapes import Conversation, Item
from smallforge.data.tokenization import special_tokens
from smallforge.system.console import megabytes, progress
from smallforge.system.disk_cache import cache_root
from smallforge.system.errors import InputError

Side = Literal["train", "val"]
FILE, TEXT, CONVERSATION, PAIR, GROUP = range(5)
_HEADER = struct.Struct("<QQB")
_BUCKETS = 1 << 16
_PIECE = 1 << 16
_LONG_FILE = 20_000
_FEW_FILES = 20


class Record(NamedTuple):
    start: int
    size: int
    digest: int
    kind: int


class Piece(NamedTuple):
    text: str
    ends_document: bool


class Spool:
    def __init__(
        self, source: Source, data: DataSettings, max_bytes: int | None, files: ExitStack
    ) -> None:
        """Reads up to `max_bytes` of the source. The temporary file closes with `files`."""
        self.name, self.data = source.name, data
        cache_root().mkdir(parents=True, exist_ok=True)
        self.file = files.enter_context(TemporaryFile(dir=cache_root()))  # noqa: SIM115
        self._by_source = data.reader_version > 1
        """Whether all translations of a sentence count as copies of one row."""
        self.kinds: Counter[int] = Counter()
        self.group_kinds: set[str] = set()
        """The tasks whose own rows it holds."""
        self.bytes = self.empty = 0
        self.cut_short = False
        self._held: Container[int] = ()
        self._fraction = 0.0
        self._threshold = 0
        self._cut_files = self._cut_all = False
        self._left_out: set[int] = set()
        self._gaps: dict[tuple[str, int], tuple[int, int]] = {}
        expected = min(filter(None, (source.size, max_bytes)), default=None)
        with progress("Reading") as update:
            for item in self._documents_apart(source.items()):
                if self.cut_short or (max_bytes and self.bytes >= max_bytes):
                    self.cut_short = True
                    break
                self._write(item, data.split_seed, max_bytes)
                update(self.bytes / expected if expected else 0, megabytes(self.bytes))
        self.notes, self.first_empty = source.notes(), source.first_empty()
        if not self.kinds:
            empty = f"{source.name} is empty: it holds no usable text. Choose other data."
            raise InputError("\n".join([empty, *self.notes]))
        if self.group_kinds and len(self.group_kinds) + len(self.kinds) > 2:
            raise InputError(
                f"{source.name} mixes {min(self.group_kinds)} with rows of another kind. "
                "Put them in separate files, and train on one after the other."
            )

    def _documents_apart(
        self, items: Iterator[Item | Document | None]
    ) -> Iterator[Item | Document | None]:
        for item in items:
            if isinstance(item, Document) and special_tokens.reads_special_tokens(self.data):
                for each in special_tokens.documents_in(item.pieces, _LONG_FILE):
                    yield each if isinstance(each, str) else Document(each)
            else:
                yield item

    def _write(self, item: Item | Document | None, seed: int, max_bytes: int | None) -> None:
        if item is None:
            self.empty += 1
        elif isinstance(item, Document):
            self._write_document(item, seed, max_bytes)
        elif isinstance(item, Group):
            raw, key = (text.encode(errors="replace") for text in (item.as_json(), item.subject))
            self.group_kinds.add(item.kind)
            self.kinds[GROUP] += 1
            self.bytes += len(raw)
            self.file.write(_HEADER.pack(len(raw), xxhash.xxh64_intdigest(key, seed), GROUP) + raw)
        else:
            kind = (
                TEXT if isinstance(item, str) else PAIR if isinstance(item, Pair) else CONVERSATION
            )
            if isinstance(item, Conversation):
                text = item.as_json()
            else:
                text = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
            raw = text.encode(errors="replace")  # JSON can spell half of a surrogate pair
            key = raw
            if self._by_source and isinstance(item, Pair):
                key = _sentence_key(item.source)
            self.kinds[kind] += 1
            self.bytes += len(raw)
            if isinstance(item, Conversation):  # JSON has no raw newline
                raw += f"\n{item.place}".encode(errors="replace")
            self.file.write(_HEADER.pack(len(raw), xxhash.xxh64_intdigest(key, seed), kind) + raw)

    def _write_document(self, document: Document, seed: int, max_bytes: int | None) -> None:
        start, size, blank = self.file.tell(), 0, True
        digest = xxhash.xxh64(seed=seed)
        self.file.write(bytes(_HEADER.size))
        for piece in document.pieces:
            if max_bytes and self.bytes + size + len(piece) > max_bytes:
                piece, self.cut_short = piece[: max(max_bytes - self.bytes - size, 0)], True
            size += self.file.write(raw := piece.encode())
            digest.update(raw)
            blank = blank and not piece.strip()
            if self.cut_short:
                break
        self.file.seek(start)
        if blank:
            self.file.truncate()
            self.empty += 1
            return
        self.file.write(_HEADER.pack(size, digest.intdigest(), FILE))
        self.file.seek(0, 2)
        self.kinds[FILE] += 1
        self.bytes += size

    @property
    def is_text(self) -> bool:
        return set(self.kinds) <= {FILE, TEXT}

    def records(self) -> Iterator[Record]:
        start = 0
        while header := self._read(start, _HEADER.size):
            record = Record(start + _HEADER.size, *_HEADER.unpack(header))
            yield record
            start = record.start + record.size

    def _read(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(size)

    def hold_out(self, fraction: float) -> None:
        """Long files give their tails. The rest go whole, by content, so that copies go
        together."""
        self._fraction, self._cut_files = fraction, self.is_text
        weights = np.zeros(_BUCKETS)
        tails = False
        for record in self.records():
            if self._gives_tail(record):
                tails = True
            else:
                weights[record.digest % _BUCKETS] += record.size if self.is_text else 1
        used = np.flatnonzero(weights)
        if len(used) > 1:
            passed = int(np.searchsorted(weights[used].cumsum(), fraction * weights.sum(), "right"))
            self._threshold = int(used[min(max(passed, 0 if tails else 1), len(used) - 1)])
        elif self.is_text:
            self._cut_all = not tails
        else:
            what = "prompt" if self.group_kinds else "row"
            raise InputError(
                f"{self.name} has only one distinct {what}, so none can be held out. "
                "Add rows, or pass --val-dataset."
            )

    def hold_out_by_label(self, fraction: float | None) -> None:
        """For rows that are all conversations. None leaves the share to the number of rows."""
        rows = zip(self.records(), self.items(), strict=True)
        labelled = (
            (r.digest, labelled_of(row)) for r, row in rows if isinstance(row, Conversation)
        )
        if not (held := stratified(labelled, fraction, self.data.split_seed)):
            raise InputError(
                f"No label of {self.name} has two different texts, so no row can be held out. "
                "Add rows, or pass --val-dataset. If the answers are free text, choose a "
                "generative base and leave --task out."
            )
        self._held = held

    def avoid(self, other: "Spool") -> None:
        """Train on nothing that `other`, which has read more or less of the source, holds out.

        Both have each record at the same place. A copy further on is known by its digest.
        """
        held = {stop: start for start, stop, _ in other._ranges("val")}
        for record in other.records():
            if (start := held.get(record.start + record.size)) is not None:
                gap = start - record.start, record.size
                self._gaps["at", record.start] = self._gaps["digest", record.digest] = gap

    def hold_out_first(self, rows: int) -> None:
        rows = min(rows, max(self.kinds.total() // 5, 1))
        self._held = {record.digest for _, record in zip(range(rows), self.records(), strict=False)}

    def digests(self, side: Side) -> set[int]:
        """The digests of the records that lie wholly on one side."""
        whole = (record for record in self.records() if not self._gives_tail(record))
        own = (record for record in whole if self._is_held(record) == (side == "val"))
        return {digest for record in own for digest in self._digests_of(record)}

    def _digests_of(self, record: Record) -> list[int]:
        """For the way back, a pair's target is a source too."""
        if record.kind != PAIR or not self.data.both_directions:
            return [record.digest]
        key = _sentence_key(json.loads(self._read(record.start, record.size))[1])
        return [record.digest, xxhash.xxh64_intdigest(key, self.data.split_seed)]

    def leave_out(self, digests: set[int]) -> tuple[int, bool]:
        """Drop those from the training side, unless that is all of it. Returns how many it has,
        and whether they are all."""
        rows, found = Counter[int](), set()
        for record in self.records():
            if record.digest not in self._left_out and not self._is_held(record):
                rows[record.digest] += 1
                if not digests.isdisjoint(self._digests_of(record)):
                    found.add(record.digest)
        shared, total = sum(rows[digest] for digest in found), rows.total()
        if shared < total:
            self._left_out |= found
        return shared, shared == total

    def _is_held(self, record: Record) -> bool:
        chosen = record.digest % _BUCKETS < self._threshold or record.digest in self._held
        return chosen and not self._gives_tail(record)

    def _gives_tail(self, record: Record) -> bool:
        long = record.size > _LONG_FILE or self.kinds.total() < _FEW_FILES
        return self._cut_all or (self._cut_files and record.kind == FILE and long)

    def _ranges(self, side: Side) -> Iterator[tuple[int, int, int]]:
        for record in self.records():
            if record.digest in self._left_out:
                continue
            cut = end = record.start + record.size
            if gap := self._gaps.get(
                ("at", record.start), self._gaps.get(("digest", record.digest))
            ):
                around = (
                    (record.start, min(record.start + gap[0], end)),
                    (record.start + gap[1], end),
                )
                yield from ((a, b, record.kind) for a, b in around if a < b and side == "train")
                continue
            if self._gives_tail(record):
                cut -= round(record.size * self._fraction)
                cut += _first_break(self._read(cut, min(200, (end - cut) // 2 + 3, end - cut)))
                cut = self._past_special_token(cut, record.start, end)
            elif self._is_held(record):
                cut = record.start
            start, stop = (record.start, cut) if side == "train" else (cut, end)
            if start < stop:
                yield start, stop, record.kind

    def _past_special_token(self, cut: int, start: int, stop: int) -> int:
        if not special_tokens.reads_special_tokens(self.data):
            return cut
        start, stop = (
            max(start, cut - special_tokens.LONGEST),
            min(stop, cut + special_tokens.LONGEST),
        )
        return start + special_tokens.past_special_token(
            self._read(start, stop - start), cut - start
        )

    def pieces(self, side: Side = "train") -> Iterator[Piece]:
        for start, stop, _ in self._ranges(side):
            while start < stop:
                raw = self._read(start, min(_PIECE, stop - start))
                if start + len(raw) < stop:
                    cut = self._past_special_token(start + _last_break(raw), start, stop)
                    raw = self._read(start, cut - start)
                start += len(raw)
                yield Piece(raw.decode(), start == stop)

    def items(self, side: Side = "train") -> Iterator[Item]:
        for start, stop, kind in self._ranges(side):
            text = self._read(start, stop - start).decode()
            if kind in (FILE, TEXT):
                yield text
            elif kind == GROUP:
                yield Group.from_json(text)
            elif kind == PAIR:
                yield Pair(*json.loads(text))
            else:
                content, _, place = text.partition("\n")
                yield replace(Conversation(*json.loads(content)), place=place)


def _sentence_key(sentence: str) -> bytes:
    return " ".join(sentence.casefold().split()).encode(errors="replace")


def _starts_character(byte: int) -> bool:
    return byte & 0xC0 != 0x80


def _first_break(raw: bytes) -> int:
    """Where the next line starts, or else the next character."""
    starts = (at for at, byte in enumerate(raw) if _starts_character(byte))
    return raw.find(b"\n") + 1 or next(starts, len(raw))


def _last_break(raw: bytes) -> int:
    """A place where tokenizers split anyway: before a space that follows a word."""
    for at in range(len(raw) - 1, max(len(raw) - 4096, 0), -1):
        if raw[at] in b" \n" and raw[at - 1] not in b" \n\t":
            return at
    return next(at for at in range(len(raw) - 1, 0, -1) if _starts_character(raw[at]))
