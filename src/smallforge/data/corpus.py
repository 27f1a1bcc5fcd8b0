"""The tokens of a run: found in token files or the cache, or else made now."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from filelock import FileLock

from smallforge.config.settings import DataSettings
from smallforge.data import hub_datasets
from smallforge.data.encoding import Part, kind_of, learn_vocabulary, write_tokens
from smallforge.data.pretokenised import find_token_file, load_token_files
from smallforge.data.sources import Source, open_source
from smallforge.data.spool import Spool
from smallforge.data.stored import VAL_BYTES, VAL_FRACTION, Corpus, Stored
from smallforge.data.token_cache import entry_for, read_entry
from smallforge.data.token_files import META
from smallforge.data.tokenizer import Tokenizer
from smallforge.data.tokenizer_specs import existing_tokenizer
from smallforge.data.vocabulary import Vocabulary
from smallforge.system.console import log, megabytes
from smallforge.system.errors import InputError
from smallforge.system.files import read_json, remove, replacing, write_json

SYNTHETIC_VOCABULARY = 32_000


def load_corpus(
    data: DataSettings,
    given: Vocabulary | None = None,
    *,
    whole: bool = False,
    enough: Callable[[Source], int | None] = lambda _: None,
    earlier: str | None = None,
) -> Corpus:
    """`given` replaces the tokenizer settings. With `whole`, all is `val` and nothing is split.

    `enough` says how many bytes of a source the run can use. `data.max_bytes` overrides it.
    `earlier` names the cache entry that a run began with, which serves if the data is unchanged.
    """
    if not data.dataset:
        raise InputError("Name the data with --dataset: a file, a folder, or python-docs to try.")
    if data.dataset == "synthetic" and not Path(data.dataset).exists():
        vocabulary = given or Vocabulary(Tokenizer.of_ids(data.vocab_size or SYNTHETIC_VOCABULARY))
        nothing = Stored("synthetic", np.zeros(0, np.uint16))
        return Corpus("synthetic", vocabulary, nothing, nothing, "synthetic")
    if path := find_token_file(data.dataset, "val" if whole else "train"):
        return load_token_files(path, data, given, whole)
    source = open_source(data.dataset, data, validation=whole and data.is_open("split"))
    val_spec = data.val_dataset
    if val_spec is None and source.streamed and data.dataset.lower() in hub_datasets.SHORT_NAMES:
        val_spec = data.dataset
    limit = enough(source) if data.is_open("max_bytes") else None
    if limit and (source.size is None or source.size > limit):
        data = data.model_copy(update={"max_bytes": limit})
    val = open_source(val_spec, data, validation=True) if val_spec and not whole else None
    for line in (*source.left_out, *(val.left_out if val else ())):
        log.warning("%s", line)
    if not whole and not val and (val := source.val):
        log.info("Validating on %s.", val.name)
    return _from_sources(source, val, data, given, whole, earlier)


def _from_sources(
    source: Source,
    val: Source | None,
    data: DataSettings,
    given: Vocabulary | None,
    whole: bool,
    earlier: str | None,
) -> Corpus:
    tokenizer: Tokenizer | None
    if given:
        tokenizer, target = given.tokenizer.copy(), given.target and given.target.copy()
    else:
        tokenizer = existing_tokenizer(data.tokenizer or "bpe")
        target = existing_tokenizer(data.target_tokenizer) if data.target_tokenizer else None
    folder = entry_for((source, val), data, (tokenizer, target), whole, earlier)
    with FileLock(folder.with_suffix(".lock")), ExitStack() as stack:
        entry = None
        try:
            entry = read_entry(folder) if folder.is_dir() else None
        except InputError as error:
            log.warning("%s Tokenising %s again.", error, source.name)
            remove(folder)
        if entry is None:

            def spool(each: Source, max_bytes: int | None) -> Spool:
                file = stack.enter_context(TemporaryFile(dir=folder.parent))
                return Spool(each, file, data.split_seed, max_bytes, data.reader_version > 1)

            main = spool(source, data.max_bytes)
            val_bytes = data.max_bytes and max(data.max_bytes // 2, VAL_BYTES // 2)
            parts, notes = _split(main, spool(val, val_bytes) if val else None, source, data, whole)
            vocabulary = learn_vocabulary(main, data, tokenizer, target)
            with replacing(folder) as partial:
                write_tokens(partial, parts, vocabulary, kind_of(main, data), notes)
                spec = (data.tokenizer or "bpe").lower() if tokenizer is None else None
                write_json(partial / META, read_json(partial / META) | {"tokenizer": spec})
    meta, vocabulary, sides = entry or read_entry(folder)
    for note in meta["notes"]:
        log.warning("%s", note)
    val_side = sides["val"]._replace(name=(val or source).name)
    train_side = val_side if whole else sides["train"]._replace(name=source.name)
    return Corpus(
        meta["kind"], vocabulary, train_side, val_side, meta["fingerprint"], folder, data.max_bytes
    )


def _split(
    main: Spool, val: Spool | None, source: Source, data: DataSettings, whole: bool
) -> tuple[dict[str, Part], list[str]]:
    notes = []
    for spool in filter(None, (main, val)):
        notes += spool.notes
        if spool.empty:
            notes.append(f"Left out {spool.empty:,} empty rows or files of {spool.name}.")
        if spool.cut_short:
            notes.append(
                f"Read only the first {megabytes(spool.bytes)} of {spool.name}. "
                "For more, raise data.max_bytes."
            )
    if whole:
        return {"val": (main, "train")}, notes
    if val is None:
        if source.streamed and main.kinds.total() > 1:
            main.hold_out_first(data.val_rows)
        else:
            main.hold_out(data.val_fraction or min(VAL_FRACTION, VAL_BYTES / main.bytes))
        return {"train": (main, "train"), "val": (main, "val")}, notes
    if val.is_text < main.is_text:
        raise InputError(f"{main.name} is plain text and {val.name} is not. Give data of one kind.")
    shared = main.leave_out(val)
    if shared == main.kinds.total():
        notes.append(f"All of {main.name} is in {val.name} too: val_loss is no held-out score.")
    elif shared:
        notes.append(f"Left out {shared:,} rows or files of {main.name} that {val.name} has too.")
    return {"train": (main, "train"), "val": (val, "train")}, notes
