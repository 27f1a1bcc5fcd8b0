"""From spooled text to a folder of token files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from smallforge.config.settings import DataSettings
from smallforge.data.pairs import Pair
from smallforge.data.shapes import Conversation, Item
from smallforge.data.spool import Side, Spool
from smallforge.data.token_files import FORMAT, META, dtype_for
from smallforge.data.tokenizer import SPECIALS, Ids, Tokenizer
from smallforge.data.tokenizer_specs import learn_tokenizer
from smallforge.data.vocabulary import Vocabulary
from smallforge.system.console import progress
from smallforge.system.errors import InputError
from smallforge.system.files import write_json

Part = tuple[Spool, Side]
T = TypeVar("T")


def kind_of(spool: Spool, data: DataSettings) -> str:
    return "pairs" if data.source_lang else "text" if spool.is_text else "conversations"


def learn_vocabulary(
    spool: Spool,
    data: DataSettings,
    tokenizer: Tokenizer | None,
    target: Tokenizer | None,
    others: Sequence[Spool] = (),
) -> Vocabulary:
    """Learn the tokenizers that do not exist yet, from the training side alone.

    `others` are more sources, of the same kind or plain text.
    """

    def texts(spool: Spool, languages: slice) -> Iterator[str]:
        if spool.is_text:
            yield from (piece.text for piece in spool.pieces())
            return
        for item in spool.items():
            if isinstance(item, Conversation):
                yield from (f"{message['content']}\n" for message in item.messages)
            else:
                yield from item[languages] if isinstance(item, Pair) else [item]

    def learn(spec: str, languages: slice) -> Tokenizer:
        # A sentence is short, so a translator gains more from whole words than running text does.
        spools = (spool, *others)
        size = sum(each.bytes for each in spools) * (4 if data.source_lang else 1)
        return learn_tokenizer(
            spec, lambda: (t for each in spools for t in texts(each, languages)), size
        )

    if data.target_tokenizer and target is None:
        target = learn(data.target_tokenizer, slice(1, 2))
    tokenizer = tokenizer or learn(data.tokenizer or "bpe", slice(1 if target else 2))
    kind = kind_of(spool, data)
    if kind != "text" and tokenizer.kind == "ids":
        raise InputError(f"{spool.name} holds {kind}, which need a tokenizer. Pass --tokenizer.")
    if kind == "conversations":
        from smallforge.data.chat_format import install_template

        install_template(tokenizer)
    if kind == "pairs":
        for each in filter(None, (tokenizer, target)):
            _ready_for_pairs(each)
    return Vocabulary(tokenizer, target)


def _ready_for_pairs(tokenizer: Tokenizer) -> None:
    for role in ("eos_token", "bos_token", "pad_token"):
        if role not in tokenizer.config:
            tokenizer.ensure_special(role, SPECIALS[role])
    if tokenizer.config["pad_token"] in (tokenizer.config[r] for r in ("eos_token", "bos_token")):
        tokenizer.ensure_special("pad_token", SPECIALS["pad_token"])


def write_tokens(
    folder: Path, parts: dict[str, Part], vocabulary: Vocabulary, kind: str, notes: list[str]
) -> None:
    """Write `NAME.bin` for each part, and for examples `NAME.mask` and `NAME.index`."""
    folder.mkdir()
    dtype, digest = dtype_for(vocabulary.size), xxhash.xxh3_64()
    unknown_id = vocabulary.tokenizer.special_id("unk_token")
    meta: dict[str, Any] = {"smallforge_tokens": FORMAT, "kind": kind, "dtype": dtype}
    for name, (spool, side) in parts.items():
        counts: Counter[str] = Counter()
        if kind == "text":
            blocks = _text_blocks(spool, side, vocabulary.tokenizer)
        else:
            blocks = _example_blocks(spool, side, vocabulary, folder / name, kind)
        with (folder / f"{name}.bin").open("wb") as file, progress("Tokenising") as update:
            for ids, size in blocks:
                file.write(raw := ids.astype(dtype).tobytes())
                digest.update(raw)
                counts.update(tokens=len(ids), bytes=size, unknown=int((ids == unknown_id).sum()))
                update(counts["bytes"] / spool.bytes, f"{counts['tokens']:,} tokens")
        digest.update(name.encode())
        meta[f"{name}_tokens"] = counts["tokens"]
        if counts["unknown"] and vocabulary.tokenizer.config[
            "unk_token"
        ] != vocabulary.tokenizer.config.get("eos_token"):
            notes.append(
                f"{counts['unknown']:,} characters of {spool.name} ({name}) are unknown to the "
                f"tokenizer and were read as <unk>{_examples_of_unseen(spool, side, vocabulary)}. "
                "The byte and bpe tokenizers know every character."
            )
    vocabulary.save(folder)
    meta |= {"vocab_size": vocabulary.size, "fingerprint": digest.hexdigest(), "notes": notes}
    write_json(folder / META, meta)


def _examples_of_unseen(spool: Spool, side: Side, vocabulary: Vocabulary) -> str:
    if vocabulary.tokenizer.kind != "char":
        return ""
    found = (vocabulary.tokenizer.unseen(piece.text) for piece in spool.pieces(side))
    return f", such as {', '.join(map(repr, next(filter(None, found), [])[:5]))}"


def _groups(items: Iterable[tuple[T, int]]) -> Iterator[tuple[list[T], int]]:
    """Items in groups of about a megabyte, which the tokenizer spreads over the cores."""
    group, total = [], 0
    for item, size in items:
        group.append(item)
        total += size
        if total >= 1 << 20 or len(group) >= 4096:
            yield group, total
            group, total = [], 0
    if group:
        yield group, total


def _text_blocks(spool: Spool, side: Side, tokenizer: Tokenizer) -> Iterator[tuple[Ids, int]]:
    if tokenizer.kind == "ids":
        raise InputError(
            f"{spool.name} is text, and this model has no tokenizer. Give token files."
        )
    end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
    for pieces, size in _groups((piece, len(piece.text)) for piece in spool.pieces(side)):
        arrays = []
        for piece, ids in zip(pieces, tokenizer.encode_many([p.text for p in pieces]), strict=True):
            arrays += [ids, end] if piece.ends_document else [ids]
        yield np.concatenate(arrays), size


def _example_blocks(
    spool: Spool, side: Side, vocabulary: Vocabulary, stem: Path, kind: str
) -> Iterator[tuple[Ids, int]]:
    """The index has a row (length, source length, first target) for each example."""
    encode = _PairEncoder(vocabulary) if kind == "pairs" else _ChatEncoder(vocabulary.tokenizer)
    sized = ((item, len(str(item))) for item in spool.items(side))
    with (
        stem.with_suffix(".mask").open("wb") as masks,
        stem.with_suffix(".index").open("wb") as index,
    ):
        for items, size in _groups(sized):
            examples = encode(items)
            masks.write(np.concatenate([mask for _, mask, _ in examples]).tobytes())
            rows = [(len(ids), source, mask.argmax()) for ids, mask, source in examples]
            index.write(np.array(rows, np.int64).tobytes())
            yield np.concatenate([ids for ids, _, _ in examples]), size


Example = tuple[Ids, Any, int]
"""Ids, which of them are targets, and how many of the first are the source sentence."""


class _ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        from smallforge.data.chat_format import ChatFormat

        self.tokenizer, self.format = tokenizer, ChatFormat(tokenizer)

    def __call__(self, items: list[Item]) -> list[Example]:
        chats = [item.messages for item in items if isinstance(item, Conversation)]
        examples: list[Example] = []
        for ids, answer in self.format.encode_many(chats):
            end = len(answer) - int(answer[::-1].argmax())  # what follows the last answer is idle
            examples.append((ids[:end], answer[:end], 0))
        for ids in self.tokenizer.encode_many([item for item in items if isinstance(item, str)]):
            ended = np.append(ids, [self.tokenizer.eos_id or 0])
            examples.append((ended, np.arange(len(ended)) > 0, 0))
        return examples


class _PairEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.source, self.target = vocabulary.tokenizer, vocabulary.output

    def __call__(self, items: list[Item]) -> list[Example]:
        pairs = [item for item in items if isinstance(item, Pair)]
        sources = self.source.encode_many([pair.source for pair in pairs])
        targets = self.target.encode_many([pair.target for pair in pairs])
        between = np.array([self.source.eos_id, self.target.special_id("bos_token")])
        examples: list[Example] = []
        for source, target in zip(sources, targets, strict=True):
            ids = np.concatenate([source, between, target, np.array([self.target.eos_id])])
            examples.append((ids, np.arange(len(ids)) > len(source) + 1, len(source) + 1))
        return examples
