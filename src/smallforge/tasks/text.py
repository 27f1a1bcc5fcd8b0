"""Running text: every token is a target."""

from typing import ClassVar

from smallforge.config.request import Flat
from smallforge.config.settings import Settings
from smallforge.data.batches import Examples
from smallforge.data.spool import Side
from smallforge.data.stored import Corpus
from smallforge.data.windows import Synthetic, Windows
from smallforge.system.errors import InputError
from smallforge.tasks.task import Task, purpose_of


class Text(Task):
    name, running_text = "text", True
    length: ClassVar[Flat] = {"training.max_steps": 1000}

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        stored, seq_len = corpus.side(side), settings.training.seq_len
        needed = seq_len + 1 if side == "train" else 2
        if len(stored.ids) < needed:
            remedy = "lower --seq-len" if side == "train" else "pass --val-dataset"
            raise InputError(
                f"Too little text: {stored.name} gives {len(stored.ids)} tokens for "
                f"{purpose_of(side)}, and at least {needed} are needed. Add text, or {remedy}."
            )
        return Windows(stored.ids, seq_len, wrap=side == "train")


class Patterns(Text):
    name = "synthetic"

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        return Synthetic(
            corpus.vocabulary.size, settings.training.seq_len, validation=side == "val"
        )
