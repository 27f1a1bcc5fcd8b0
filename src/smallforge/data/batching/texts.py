"""The running text behind a run's examples, for the parts of a model that are counted from it."""

import numpy as np

from smallforge.data.batching.batches import Examples
from smallforge.data.batching.mixture import Mixture
from smallforge.data.batching.windows import Windows
from smallforge.data.tokenization.tokenizer import Ids


def texts_of(train: Examples) -> list[Windows]:
    sources = train.sources if isinstance(train, Mixture) else [train]
    return [source for source in sources if isinstance(source, Windows)]


def first_tokens(texts: list[Windows], most: int) -> Ids:
    """The same share of each text, from its beginning, and at most `most` tokens in all."""
    share = min(most / sum(len(text.ids) for text in texts), 1)
    return np.concatenate([text.ids[: int(share * len(text.ids))] for text in texts])
