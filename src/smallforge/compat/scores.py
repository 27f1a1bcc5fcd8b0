"""The released helpers that answer prompts, score answers and compare losses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from scipy import stats

from smallforge.config.settings import Settings
from smallforge.data.batching.batches import Examples
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.data.translation.language_tokens import Frame
from smallforge.evaluation.in_training import Sample
from smallforge.inference.decoding import BATCH_SIZE, complete_many
from smallforge.inference.responding import answering_prompt
from smallforge.inference.sampling import Completion, Sampling
from smallforge.models.language_model import LanguageModel
from smallforge.system.accelerator import Accelerator
from smallforge.system.errors import InputError


def answer_scores(
    model: LanguageModel,
    val: Examples,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Accelerator,
) -> dict[str, float]:
    return Sample(model, val, vocabulary, settings, machine).answer_scores()


def translation_scores(
    model: LanguageModel,
    val: Examples,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Accelerator,
) -> dict[str, float]:
    return Sample(model, val, vocabulary, settings, machine).translation_scores()


def respond(
    model: LanguageModel,
    frame: Frame,
    sources: list[list[int]],
    sampling: Sampling,
    batch_size: int = BATCH_SIZE,
    on_token: Callable[[int], None] = lambda _: None,
    update: Callable[[float, str], object] = lambda *_: None,
) -> list[Completion]:
    """`on_token` gets the tokens of a batch once that batch is finished."""
    if batch_size < 1:
        raise InputError("--batch-size must be 1 or more.")
    tokenizer, answers = frame.vocabulary.output, []
    for first in range(0, len(sources), batch_size):
        prompts = [answering_prompt(model, frame, s) for s in sources[first : first + batch_size]]
        seeded = (
            sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + first)
        )
        for answer in complete_many(
            model, tokenizer, prompts, seeded, [tokenizer.eos_id], batch_size
        ):
            answers.append(answer)
            for token in answer.token_ids:
                on_token(token)
        update(len(answers) / len(sources), f"{len(answers):,} of {len(sources):,} prompts")
    return answers


def welch(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value of Welch's test for equal means."""
    if min(len(first), len(second)) < 2 or math.isclose(fmean(first), fmean(second), rel_tol=1e-6):
        return 1.0
    return float(stats.ttest_ind(first, second, equal_var=False).pvalue)
