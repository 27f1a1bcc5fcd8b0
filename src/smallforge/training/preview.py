"""A few examples as the model would see them."""

from itertools import groupby

from smallforge.config.settings import Settings
from smallforge.data.batches import IGNORE, Batch
from smallforge.data.examples import describe_dropped_rows, examples_of
from smallforge.data.sequences import Sequences
from smallforge.data.vocabulary import Vocabulary
from smallforge.runs.custom_code import CustomCode
from smallforge.system.machine import Machine
from smallforge.training.setup import read_data

_SHOWN = 3


def preview_of(settings: Settings, trust_code: bool) -> str:
    corpus, _ = read_data(settings, Machine.pick(settings.training.device), CustomCode(trust_code))
    examples = examples_of(corpus, "train", settings.data, settings.training.seq_len)
    keys = examples.evaluation_keys()
    keys.sort()
    parts = ["The loss falls on what is between ⟦ and ⟧."]
    for number in range(min(_SHOWN, len(keys))):
        text = _marked(examples.collate(keys[number : number + 1]), corpus.vocabulary)
        parts.append(f"--- example {number + 1}\n{text}")
    if isinstance(examples, Sequences):
        parts.append(describe_dropped_rows(examples, "training"))
    return "\n\n".join(parts)


def _marked(batch: Batch, vocabulary: Vocabulary) -> str:
    inputs, targets = batch.inputs[0].tolist(), batch.targets[0].tolist()
    ids = inputs + ([] if targets[-1] == IGNORE else targets[-1:])
    trained = [False] + [target != IGNORE for target in targets]
    text = ""
    if batch.source is not None:
        text = vocabulary.tokenizer.backend.decode(batch.source[0].tolist(), False) + "\n"
    for is_trained, run in groupby(zip(ids, trained, strict=False), key=lambda pair: pair[1]):
        span = vocabulary.output.backend.decode([index for index, _ in run], False)
        text += f"⟦{span}⟧" if is_trained else span
    return text
