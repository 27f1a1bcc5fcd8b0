"""Gathers what a run ends with in the terminal: its baselines, and a sample of its writing.

The baselines are stored for the report. The sample is written only once the other files are whole.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from smallforge.config.model_names import names_code
from smallforge.evaluation.bigram import bigram_loss
from smallforge.evaluation.loss import evaluating
from smallforge.jobs.result import Example, Overview
from smallforge.jobs.samples import Question, choose_questions, write_examples
from smallforge.jobs.setup import Ready
from smallforge.runs.checkpoints import best_note
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import LogRow, read_rows
from smallforge.runs.tensors import load_into, read_tensors
from smallforge.system.clock import awake
from smallforge.system.console import log, quietly
from smallforge.system.files import read_json, write_json
from smallforge.tasks.answering import sample_answers
from smallforge.tasks.task import Validation, validation_batches
from smallforge.training.clock import EXIT_SECONDS
from smallforge.training.saving import current_weights

BASELINE_SCORES = "scores/baselines.json"
_MOST_SECONDS, _SHARE_OF_BUDGET = 4.0, 0.01
_SAMPLED = ("text", "chat", "preferences", "translation")
"""Labels and fields keep their own answers and baseline, and a custom task may write no text."""


def sample_seconds(ready: Ready) -> float:
    """How much of a time budget is kept back for the sample."""
    if ready.loop.task.public_name not in _SAMPLED:
        return 0.0
    minutes = ready.loop.settings.training.max_minutes or 0
    return min(_SHARE_OF_BUDGET * 60 * minutes, _MOST_SECONDS)


class Observer:
    """It is made before the steps, where its work counts as part of the run's start."""

    def __init__(self, ready: Ready) -> None:
        self.ready, self.questions, self.baselines = ready, list[Question](), dict[str, LogRow]()
        if ready.loop.task.public_name in _SAMPLED:
            with _optional("baseline"):
                self.baselines = _baselines(ready)
            with _optional("sample"):
                self.questions = choose_questions(ready)

    def keep_baselines(self, folder: RunFolder) -> None:
        file = folder.path / BASELINE_SCORES
        if self.baselines and not file.parent.is_symlink():
            with suppress(OSError):  # The report can do without them.
                write_json(file, self.baselines)

    def overview(self, folder: RunFolder) -> Overview:
        loop, examples = self.ready.loop, list[Example]()
        rows = [row for row in read_rows(folder.log_file) if "val_loss" in row]
        step = best_note(folder).get("step", loop.state.step)
        best = next((row for row in rows if row["step"] == step), rows[-1])
        # All ranks would have to run a sharded model together.
        if self.questions and loop.settings.training.parallel != "fsdp":
            with _optional("sample"):
                examples = self._examples(folder, step)
        return Overview(
            task=loop.task.public_name,
            best=best,
            last=rows[-1],
            base=None if rows[0]["step"] else rows[0],
            baselines=self.baselines,
            examples=examples,
            has_one_right_answer=self.ready.record.call.is_greedy,
            needs_trust=names_code(loop.settings.model.name),
        )

    def _examples(self, folder: RunFolder, best_step: int) -> list[Example]:
        loop, deadline = self.ready.loop, awake() + _MOST_SECONDS
        if self.ready.deadline:
            deadline = min(deadline, self.ready.deadline - EXIT_SECONDS)
        if awake() >= deadline:
            return []
        if best_step != loop.state.step:
            load_into(current_weights(loop), read_tensors(folder.best)[0], folder.best)
        compiled = loop.settings.training.compile  # new shapes would be compiled anew
        with (
            torch.compiler.set_stance("force_eager") if compiled else nullcontext(),
            evaluating(loop.model, loop.accelerator),
            loop.accelerator.autocast(),
        ):
            return write_examples(self.questions, deadline)


def kept_baselines(folder: RunFolder) -> dict[str, LogRow]:
    """It is empty unless the run was asked for its overview."""
    file = folder.path / BASELINE_SCORES
    return dict(read_json(file)) if file.is_file() else {}


@contextmanager
def _optional(what: str) -> Iterator[None]:
    """A custom model may fail in any way, which must not fail a run that has trained well."""
    try:
        with quietly(logging.ERROR):  # the run has already warned of its data
            yield
    except Exception as error:
        log.info("There is no %s to show: %s", what, error)


def _baselines(ready: Ready) -> dict[str, LogRow]:
    """The scores of simple methods by their names, under the keys of the log."""
    loop, task = ready.loop, ready.loop.task.public_name
    settings, vocabulary = loop.settings, loop.vocabulary
    val = Validation(
        loop.model, ready.val, vocabulary, settings, loop.accelerator, ready.references
    )
    if task == "translation":
        from smallforge.tasks.translation import scored_sample

        return {"copying the source": scored_sample(val).copying_scores()}
    if task == "chat" and settings.evaluation.metric != "loss":
        from smallforge.evaluation.in_training import Sample

        [(answer, _)] = Counter(text for text, _ in sample_answers(ready.corpus)).most_common(1)
        return {"always the commonest answer": Sample(*val).constant_scores(answer)}
    if task == "preferences" or (task == "chat" and settings.base.path):
        return {}  # the log has their baselines
    if ready.corpus.kind == "synthetic":
        return {"guessing at random": {"val_loss": math.log(vocabulary.size)}}
    batches = validation_batches(val, settings.evaluation.max_tokens)
    loss = bigram_loss(loop.loader.examples, ready.val, batches, vocabulary.size)
    return {"guessing from the token before (bigrams)": {"val_loss": loss}}
