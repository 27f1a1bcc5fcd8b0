"""The rows of either side of a corpus, at a given length."""

from smallforge.config.settings import DataSettings
from smallforge.data.batches import Examples
from smallforge.data.sequences import Sequences
from smallforge.data.spool import Side
from smallforge.data.stored import Corpus
from smallforge.data.windows import Synthetic, Windows
from smallforge.system.console import log
from smallforge.system.errors import InputError


def examples_of(corpus: Corpus, side: Side, data: DataSettings, seq_len: int) -> Examples:
    stored, vocabulary = corpus.train if side == "train" else corpus.val, corpus.vocabulary
    purpose = "training" if side == "train" else "validation"
    if corpus.kind == "synthetic":
        return Synthetic(vocabulary.size, seq_len, validation=side == "val")
    if corpus.kind == "text":
        needed = seq_len + 1 if side == "train" else 2
        if len(stored.ids) < needed:
            remedy = "lower --seq-len" if side == "train" else "pass --val-dataset"
            raise InputError(
                f"Too little text: {stored.name} gives {len(stored.ids)} tokens for {purpose}, "
                f"and at least {needed} are needed. Add text, or {remedy}."
            )
        return Windows(stored.ids, seq_len, wrap=side == "train")
    end_id = None
    if corpus.kind == "conversations":
        from smallforge.data.chat_format import ChatFormat

        end_id = ChatFormat(vocabulary.tokenizer).end_id
    # Validation scores the answers alone, whatever is trained on, so that runs compare.
    train_all = side == "train" and data.train_on == "all"
    sequences = Sequences(stored, seq_len, vocabulary.pad_id, end_id, train_all)
    if not len(sequences):
        raise InputError(
            f"No row of {stored.name} is left for {purpose}: {sequences.dropped} do not fit "
            f"in {seq_len} tokens. Raise --seq-len, or add rows."
        )
    return sequences


def warn_of_dropped_rows(examples: Examples, name: str) -> None:
    """Say how many rows were cut or dropped."""
    if isinstance(examples, Sequences) and (examples.dropped or examples.is_cut.any()):
        log.warning("%s", describe_dropped_rows(examples, name))


def describe_dropped_rows(examples: Sequences, name: str) -> str:
    total, limit = len(examples) + examples.dropped, f"{examples.seq_len} tokens (--seq-len)"
    if examples.pairs:
        return (
            f"Of {total:,} {name} pairs, {examples.dropped:,} were dropped as longer than {limit}."
        )
    return (
        f"Of {total:,} {name} rows, {int(examples.is_cut.sum()):,} were cut to {limit}, and "
        f"{examples.dropped:,} were dropped because the prompt alone fills them."
    )
