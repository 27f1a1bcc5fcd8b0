"""The data that a run began with, read again and checked."""

from smallforge.config.settings import DataSettings
from smallforge.data.corpus import load_corpus
from smallforge.data.stored import Corpus
from smallforge.data.vocabulary import Vocabulary
from smallforge.runs.folder import RunFolder
from smallforge.system.errors import InputError


def reload_corpus(
    folder: RunFolder, data: DataSettings, vocabulary: Vocabulary, otherwise: str
) -> Corpus:
    """`otherwise` says what to do with data that has changed."""
    record = folder.read_record()
    try:
        corpus = load_corpus(data, vocabulary, earlier=record.tokens_in_cache)
    except InputError as error:
        raise InputError(
            f"{error}\nIf the run's data has moved, pass its new place as --dataset."
        ) from None
    if corpus.fingerprint != record.data:
        names = " or ".join(data.datasets + data.val_datasets)
        raise InputError(
            f"The data has changed since this run began: {names}. Put the earlier data back, "
            f"or {otherwise}"
        )
    return corpus
