"""Identifies the text that a loss was taken on. Losses on different texts cannot be compared."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from smallforge.config.settings import Settings
from smallforge.data.overlap import measure_overlap
from smallforge.data.stored import Corpus
from smallforge.runs.record import ScoredText

if TYPE_CHECKING:
    from smallforge.data.batching.batches import Examples  # it imports torch

_BLOCK = 1 << 20
_HARMLESS_OVERLAP = 0.05


def scored_text(corpus: Corpus, val: "Examples", settings: Settings) -> ScoredText:
    sources = list(corpus.parts.get("val", {"": corpus}).values())
    sizes, digest, size = corpus.vocabulary.output.token_bytes, xxhash.xxh3_64(), 0
    for ids in (each.val.ids for each in sources):
        for block in np.split(ids, range(_BLOCK, len(ids), _BLOCK)):
            digest.update(block.tobytes())
            size += 0 if sizes is None else int(sizes.take(block, mode="clip").sum())
    chosen, share = settings.evaluation, 1.0
    if chosen.part != "all" or (chosen.max_tokens or val.tokens) < val.tokens:
        batches = val.evaluation_batches(len(val), chosen.max_tokens, chosen.part)
        share = sum(map(len, batches)) / len(val)
    cut_short = any(each.val.cut_short for each in sources)
    overlap = measure_overlap(corpus, settings.training.max_minutes)
    return {
        "sources": [each.val.name for each in sources],
        "held_out": not settings.data.val_datasets
        and all(each.val.name == each.train.name for each in sources),
        "fingerprint": digest.hexdigest(),
        "tokens": val.tokens,
        "bytes": size or None,
        "cut_short": cut_short,
        "part": chosen.part,
        "share": share,
        "partial": share < 1 or cut_short,
        "overlap": overlap.share if overlap else None,
        "overlap_searched": overlap.searched if overlap else None,
    }


def overlap_warning(text: Mapping[str, Any] | None) -> str | None:
    """For a `ScoredText`, or the scores of `eval`."""
    if not text or (text.get("overlap") or 0) <= _HARMLESS_OVERLAP:
        return None
    bound = "At least " if (text.get("overlap_searched") or 1) < 1 else ""
    names = " and ".join(text.get("sources") or ())
    place = names and f" It is {'held out of' if text.get('held_out') else 'read from'} {names}."
    return (
        f"{bound}{text['overlap']:.0%} of the validation text also occurs in the training text."
        f"{place} "
        "This overlap makes the scores better than they would be on new text. "
        "Remove repeated passages or rows from the data, or score other text with eval --dataset."
    )


def describe(text: ScoredText) -> str:
    names = " and ".join(text["sources"])
    whole = f"the text held out of {names}" if text["held_out"] else names
    whole = f"the beginning of {whole}" if text["cut_short"] else whole
    whole += f" ({text['tokens']:,} tokens, fingerprint {text['fingerprint'][:8]})"
    if text["part"] == "all":
        return f"all of {whole}" if text["share"] == 1 else f"{text['share']:.0%} of {whole}"
    half = text["part"].replace("_", " ")
    if text["share"] < 0.49:
        return f"{text['share']:.0%} of {whole}, from its {half}"
    return f"the {half} of {whole}"


def comparable_by(texts: list[ScoredText]) -> str | None:
    """`loss` for the same tokens, `bpb` for the same whole text in other tokens, and else None."""

    def agree(*keys: str) -> bool:
        return all(dict(text)[key] == dict(texts[0])[key] for text in texts for key in keys)

    if agree("fingerprint", "tokens", "part", "share"):
        return "loss"
    whole = all(text["share"] == 1 and text["bytes"] for text in texts)
    return "bpb" if whole and agree("sources", "bytes") and not agree("fingerprint") else None
