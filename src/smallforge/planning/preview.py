"""A few examples as the model would see them."""

import numpy as np

from smallforge.config.settings import Settings
from smallforge.data.batching.mixture import Mixture
from smallforge.planning.facts import Facts

_SHOWN = 3


def preview_of(settings: Settings, facts: Facts) -> str:
    examples, corpus = facts.examples(settings), facts.corpus
    parts = ["The model learns to give what is between ⟦ and ⟧."]
    sources = {"example": examples}
    if isinstance(examples, Mixture):
        sources = {
            f"{n}, example": s for n, s in zip(examples.names, examples.sources, strict=True)
        }
        parts.append(examples.describe_shares())
    for label, rows in sources.items():
        keys = np.sort(rows.evaluation_keys())
        for number in range(min(_SHOWN, len(keys))):
            batch = rows.collate(keys[number : number + 1])
            texts = (
                facts.task.show(batch, row, corpus.vocabulary) for row in range(len(batch.inputs))
            )
            text = "\n--- with\n".join(texts)
            parts.append(f"--- {label} {number + 1}\n{text}")
    if dropped := examples.describe_dropped_rows("training"):
        parts.append(dropped)
    return "\n\n".join(parts)
