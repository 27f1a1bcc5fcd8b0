"""Running text: every token is a target."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch

from smallforge.config.request import Flat
from smallforge.config.settings import Settings
from smallforge.data.batching.batches import Examples
from smallforge.data.batching.windows import Remainder, Synthetic, Windows
from smallforge.data.cache.spool import Side
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.tokenizer import Ids
from smallforge.layers.sampled_softmax import sampling_probabilities
from smallforge.models.ngram.switch import cache_length, scoring_length, stores_text
from smallforge.system.errors import InputError
from smallforge.tasks.task import Task, purpose_of

_TOKENS_FOR_FREQUENCIES = 500_000


class TextTask(Task):
    name, running_text = "text", True
    needs = "running text, such as a text file or a column named with --text-column"
    length: ClassVar[Flat] = {"training.max_steps": 1000}

    def in_mixture(self, corpus: Corpus, side: Side, settings: Settings) -> Corpus | None:
        ids, needed = corpus.side(side).ids, settings.training.seq_len + 1
        if side == "val" and len(ids) < 2:
            return None  # It is too short to hold any out, and the other data sets give the score.
        if side == "train" and 0 < len(ids) < needed:
            return replace(corpus, train=corpus.train._replace(ids=np.resize(ids, needed)))
        return corpus

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        stored, seq_len = corpus.side(side), settings.training.seq_len
        needed = seq_len + 1 if side == "train" else 2
        if len(stored.ids) < needed:
            remedy = "lower --seq-len" if side == "train" else "pass --val-dataset"
            raise InputError(
                f"Too little text: {stored.name} gives {len(stored.ids)} tokens for "
                f"{purpose_of(side)}, and at least {needed} are needed. Add text, or {remedy}."
            )
        start = corpus.vocabulary.tokenizer.start_ids if settings.data.reader_version > 2 else []
        if side == "val":
            length = scoring_length(settings)
            if settings.evaluation.part != "all" and len(stored.ids) <= length + 1:
                length = len(stored.ids) // 2  # so that there are two windows to divide
            return Windows(stored.ids, length, wrap=False, start=start)
        ids: Ids | Remainder = stored.ids
        if cache_length(settings) or stores_text(settings):
            ids = Remainder(stored.ids, max(seq_len, cache_length(settings)))
        if settings.training.carry_state:  # a window goes on where the last one stopped
            start = []
        windows, size = Windows(ids, seq_len, wrap=True, start=start), corpus.vocabulary.size
        if 0 < (drawn := settings.training.sampled_tokens or 0) < size:
            spread = stored.ids[:: len(stored.ids) // _TOKENS_FOR_FREQUENCIES + 1]
            windows.chances = sampling_probabilities(
                torch.from_numpy(np.bincount(spread, None, size)), drawn
            )
        return windows


class SyntheticTask(TextTask):
    name = "synthetic"

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        return Synthetic(
            corpus.vocabulary.size, settings.training.seq_len, validation=side == "val"
        )
