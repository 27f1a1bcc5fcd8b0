"""Texts for an encoder: one example a row, batched with others of its length."""

from collections.abc import Sequence

import numpy as np

from smallforge.data.batching.batches import Batch
from smallforge.data.batching.order import Keys
from smallforge.data.batching.sequences import Sequences
from smallforge.data.rows.labelled import Labelled
from smallforge.data.tokenization.tokenizer import Tokenizer

_AT_ONCE = 4096
_SPLIT_TOKENS = 128
"""A batch is read in two parts where that saves this much padding."""


class LabelledRows(Sequences):
    """A text that is too long is cut, and keeps its closing special token."""

    def __init__(
        self,
        rows: Sequence[Labelled],
        tokenizer: Tokenizer,
        seq_len: int,
        targets: Sequence[int] | None = None,
    ) -> None:
        """`targets` has the number of each row's label, for rows that are trained on."""
        self.rows, self.seq_len = rows, seq_len
        self.pad_id = tokenizer.special_id("pad_token") or 0
        self.targets = np.asarray([0] * len(rows) if targets is None else targets, np.int64)
        self.row_ids, cut = [], []
        for start in range(0, len(rows), _AT_ONCE):
            texts = [row.text for row in rows[start : start + _AT_ONCE]]
            for ids in tokenizer.encode_framed(texts):
                cut.append(len(ids) > seq_len)
                self.row_ids.append(np.append(ids[: seq_len - 1], ids[-1]) if cut[-1] else ids)
        self.is_cut, self.row_numbers = np.array(cut, bool), np.arange(len(rows))
        self.lengths = self._rank = np.array([len(ids) for ids in self.row_ids], np.int64)
        self.sources, self.tokens = np.zeros_like(self.lengths), int(self.lengths.sum())
        self.dropped = self._cut_sources = 0
        self._epoch, self._step_counts = (None, []), {}

    def __len__(self) -> int:
        return len(self.rows)

    def collate(self, keys: Keys) -> Batch:
        """The targets are (batch, 1)."""
        inputs = np.full((len(keys), self.lengths[keys].max()), self.pad_id, np.int64)
        for row, key in enumerate(keys):
            inputs[row, : self.lengths[key]] = self.row_ids[key]
        return Batch.of(inputs, self.targets[keys, None])

    def count_targets(self, keys: Keys) -> int:
        return len(keys)

    def refine(self, keys: Keys) -> list[Keys]:
        lengths = self.lengths[keys]  # longest first
        saved = (lengths[0] - lengths) * np.arange(len(keys), 0, -1)
        if saved[at := int(saved.argmax())] < max(_SPLIT_TOKENS, lengths.sum() / 8):
            return [keys]
        return self.refine(keys[:at]) + self.refine(keys[at:])

    def describe_dropped_rows(self, purpose: str) -> str:
        return (
            f"Of {len(self):,} {purpose} rows, {int(self.is_cut.sum()):,} were cut to "
            f"{self.seq_len} tokens (--seq-len)."
        ) + " The model reads only their beginning." * bool(self.is_cut.any())
