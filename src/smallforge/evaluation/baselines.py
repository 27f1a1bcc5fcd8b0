"""The simple methods that `eval` sets a model of text, chat or translation beside.

Each gives keys of the form `METHOD_SCORE`, such as `bigram_loss`, and takes little time.
"""

import bz2
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from smallforge.data.batching.batches import IGNORE, Examples
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.evaluation.answers import Answer
from smallforge.evaluation.bigram import bigram_loss
from smallforge.evaluation.matching import AnswerPattern
from smallforge.evaluation.translation import References, chrf_tally, translation_scores
from smallforge.runs.log import LogRow

_BATCH_SIZE, _MOST_TOKENS = 64, 1_000_000


def base_scores(first_row: LogRow, own: Mapping[str, Any]) -> dict[str, float]:
    """The base's loss, if the run's first evaluation scored it on the same tokens as `own`."""
    if first_row.get("step") != 0 or first_row.get("val_tokens") != own["tokens"]:
        return {}
    return _of_loss("base", first_row["val_loss"], own) if first_row.get("val_loss") else {}


def bigram_scores(
    train: Examples, val: Examples, vocabulary: Vocabulary, own: Mapping[str, Any]
) -> dict[str, float]:
    batches = val.evaluation_batches(_BATCH_SIZE, _MOST_TOKENS)
    return _of_loss("bigram", bigram_loss(train, val, batches, vocabulary.size), own)


def _of_loss(method: str, loss: float, own: Mapping[str, Any]) -> dict[str, float]:
    """Both are scored on the same bytes, so their bits per byte are in proportion to their loss."""
    bits = {f"{method}_bpb": loss * own["bpb"] / own["loss"]} if own.get("bpb") else {}
    return {f"{method}_loss": loss} | bits


def untrained_scores(val: Examples, vocabulary: Vocabulary) -> dict[str, float]:
    """A baseline that needs no training data: bzip2, or chance for token ids without text."""
    if vocabulary.output.token_bytes is None:
        return {"random_loss": math.log(vocabulary.size)}
    batches = (val.collate(keys) for keys in val.evaluation_batches(_BATCH_SIZE, _MOST_TOKENS))
    targets = (batch.targets[batch.targets != IGNORE].tolist() for batch in batches)
    text = "".join(map(vocabulary.output.decode, targets)).encode()
    return {"bzip2_bpb": 8 * len(bz2.compress(text)) / len(text)} if text else {}


def commonest_answer_scores(
    answers: Sequence[Answer], learnt: Sequence[str], pattern: AnswerPattern | None
) -> dict[str, float]:
    """The scores of always giving the commonest of the `learnt` answers.

    Without those, it is the commonest reference. If no reference occurs twice, that would be right
    once by mere copying, so each row gets the reference of another row instead.
    """
    references = [answer.reference.strip() for answer in answers]
    [(commonest, count)] = Counter(learnt or references).most_common(1)
    if learnt or count > 1:
        method, texts = "commonest_answer", [commonest.strip()] * len(answers)
    elif half := len(answers) // 2:  # neighbouring rows are often alike
        method, texts = "other_answer", references[half:] + references[:half]
    else:
        return {}
    right = [a._replace(text=t).is_right(pattern) for a, t in zip(answers, texts, strict=True)]
    return {
        f"{method}_exact_match": sum(right) / len(right),
        f"{method}_chrf": chrf_tally(texts, references).value,
    }


def copying_scores(
    sources: list[str], references: References, language: str | None
) -> dict[str, float]:
    """The scores of leaving each sentence untranslated."""
    scores = translation_scores(sources, references, language)
    return {f"copying_{name}": scores[name] for name in ("chrf", "bleu")}
