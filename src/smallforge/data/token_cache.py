"""Where the tokens of given sources are cached, and whether what lies there is whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from smallforge.config.settings import DataSettings
from smallforge.data.sources import Source
from smallforge.data.stored import Stored
from smallforge.data.token_files import META, check_length, map_array
from smallforge.data.tokenizer import Tokenizer
from smallforge.data.vocabulary import Vocabulary
from smallforge.system.disk_cache import cache_path
from smallforge.system.errors import InputError
from smallforge.system.files import read_json

_FIRST_READER_KEYS = (
    "dataset val_dataset val_fraction val_rows split_seed subset split max_bytes encoding "
    "text_column prompt_column response_column source_lang target_lang tokenizer "
    "target_tokenizer token_dtype vocab_size"
)
"""The settings that named an entry under the first reader, whose runs still look for theirs."""


def entry_for(
    sources: Sequence[Source | None],
    data: DataSettings,
    tokenizers: Sequence[Tokenizer | None],
    whole: bool,
    earlier: str | None,
) -> Path:
    """`earlier` is the entry that a run began with, which serves while the data is unchanged."""
    settings = data.model_dump(exclude={"train_on", "mix"})
    if data.reader_version == 1:
        settings = {key: settings[key] for key in _FIRST_READER_KEYS.split()}
    stem = cache_path([each and each.identity for each in sources], settings, whole)
    stem.parent.mkdir(parents=True, exist_ok=True)
    begun = (p for p in stem.parent.glob(f"{stem.name}-*") if p.name == earlier)
    by_tokenizer = cache_path([each and each.fingerprint for each in tokenizers])
    return next(begun, stem.with_name(f"{stem.name}-{by_tokenizer.name[:16]}"))


def read_entry(
    folder: Path, places: list[str]
) -> tuple[Vocabulary, list[tuple[dict[str, Any], dict[str, Stored]]]]:
    """The vocabulary, and each source's description and sides. Damage is an `InputError`."""
    try:
        sources = []
        for place in (folder / name for name in places):
            meta = read_json(place / META)
            names = [side for side in ("train", "val") if f"{side}_tokens" in meta]
            sources.append((meta, {side: _side(place, side, meta) for side in names}))
        return Vocabulary.load(folder / places[0]), sources
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is damaged: {error}.") from None


def _side(folder: Path, side: str, meta: dict[str, Any]) -> Stored:
    tokens = meta[f"{side}_tokens"]
    check_length(folder / f"{side}.bin", meta["dtype"], tokens)
    ids = map_array(folder / f"{side}.bin", meta["dtype"])
    if meta["kind"] == "text":
        return Stored(side, ids)
    check_length(folder / f"{side}.mask", "uint8", tokens)
    index = map_array(folder / f"{side}.index", "int64").reshape(-1, 3)
    if np.sum(index[:, 0]) != tokens:
        raise ValueError(f"{side}.index lacks rows")
    return Stored(side, ids, map_array(folder / f"{side}.mask", "uint8"), index)
