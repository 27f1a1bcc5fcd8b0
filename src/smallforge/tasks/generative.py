"""Labels and fields on a model that writes its answers: a causal model or an encoder-decoder.

It trains as on any conversations. What differs is that its answers are held to what the training
rows allow, that they are scored beside a baseline, and that their confidence is calibrated.
"""

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from smallforge.config.settings import Settings
from smallforge.data.batching.batches import Examples
from smallforge.data.cache.spool import Side
from smallforge.data.chat.thinking import without_empty_thinking
from smallforge.data.fields.description import describe
from smallforge.data.fields.learning import learn_layout
from smallforge.data.fields.values import parse_object
from smallforge.data.labelled import Labelled, labelled_of, training_rows
from smallforge.data.rows.messages import Conversation
from smallforge.data.stored import Corpus
from smallforge.data.translation.source_target import RESPONSES
from smallforge.data.validation_rows import held_out_conversations
from smallforge.evaluation.calibration import calibrated, fit_calibration
from smallforge.evaluation.fields import FIELD_SCORING
from smallforge.evaluation.labels import LABEL_SCORING
from smallforge.evaluation.loss import evaluating
from smallforge.evaluation.task_scores import Baseline, Scoring, keep_validation, summarise_answers
from smallforge.inference.decoding import BATCH_SIZE
from smallforge.models.specs import ModelSpec
from smallforge.runs.call_settings import CallSettings
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import stored_tensors
from smallforge.runs.loading.outside import Opened
from smallforge.runs.log import LogRow
from smallforge.runs.tensors import load_into, read_tensors
from smallforge.system.clock import awake
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.tasks.answering import sample_answers
from smallforge.tasks.chat import ChatTask
from smallforge.tasks.responses import ResponsesTask
from smallforge.tasks.task import Decoding, Start, Validation

if TYPE_CHECKING:
    from smallforge.evaluation.answers import Answer

_MOST_LABELS, _MOST_SCORED = 5000, 1000
_MOST_ANALYSED = 5000
"""This many rows tell what kind each field is. The schema is inferred from all of them."""
_FEWEST_ROWS = 8
_SHARE_OF_TIME_LEFT = 0.8


class GenerativeTask(ChatTask):
    closing_tokens = 4000
    scoring: ClassVar[Scoring]

    _found: dict[str, Any] | None = None
    _train: list[Labelled] | None = None
    """The training rows, from when they are first read until the baseline is fitted."""
    _folder: RunFolder | None = None
    _baseline: Baseline | None = None
    _deadline: float | None = None
    _is_best = False
    """Whether the weights of the latest evaluation were kept as the best."""

    @property
    def public_name(self) -> str:
        return self.name.removeprefix("generative_")

    def for_run(self) -> Self:
        return copy.copy(self)

    def claims(self, settings: Settings, corpus: Corpus) -> bool:
        return False

    def accepts(self, settings: Settings, corpus: Corpus) -> bool:
        return corpus.kind in (ChatTask.name, RESPONSES)

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        task = ResponsesTask() if corpus.kind == RESPONSES else ChatTask()
        return task.examples(corpus, side, settings)

    @abstractmethod
    def constraint(self, rows: list[Labelled], corpus: Corpus) -> dict[str, Any]:
        """The call settings that hold answers to the form that `rows` have."""

    def _constraint(self, corpus: Corpus, settings: Settings) -> dict[str, Any]:
        if self._found is None:
            if not (rows := training_rows(settings.data)):
                raise InputError(
                    f"--task {self.public_name} needs the rows themselves, and {corpus.train.name} "
                    "holds only their tokens. Pass the file that they were made from."
                )
            self._found, self._train = self.constraint(rows, corpus), rows
        return self._found

    def spec_for(self, spec: ModelSpec, corpus: Corpus, settings: Settings) -> ModelSpec:
        self._constraint(corpus, settings)  # so that a dry run describes the rows, or refuses them
        return spec

    def call_settings(self, corpus: Corpus, settings: Settings) -> CallSettings:
        found = {"temperature": 0.0, "keeps_turns": False} | self._constraint(corpus, settings)
        return super().call_settings(corpus, settings).model_copy(update=found)

    def start(self, run: Start) -> None:
        """Reads the validation rows and fits the baseline now, so that a time budget pays."""
        data, accelerator, self._deadline = run.settings.data, run.accelerator, run.deadline
        try:
            self._rows = held_out_conversations(data, whole=False)
            train = [] if accelerator.rank else self._train or training_rows(data)
        except InputError:  # a run may go on from its cached tokens alone
            log.warning("The data has moved, so the answers will not be scored at the end.")
            return
        self._folder, self._train = run.folder if self._rows else None, None
        if train and self._rows:
            texts = [labelled_of(row).text for row in self._rows]
            self._baseline = self.scoring.baseline(train, texts, run.settings.training.max_minutes)

    def scores(self, val: Validation) -> LogRow:
        self._is_best = False
        return super().scores(val)

    def keep_best(self, folder: RunFolder) -> None:
        self._is_best = True

    def closing_scores(self, val: Validation) -> LogRow:
        """Answers the validation rows with the best weights, and calibrates their confidence."""
        if not (folder := self._folder):
            return {}
        record = folder.read_record()
        call = record.call.model_copy(update={"calibration": None})
        subject = Opened(str(folder.path), val.settings, val.vocabulary, val.model, folder, call)
        model, accelerator = val.model, val.accelerator
        with (
            self._best_weights(val, folder),
            evaluating(model, accelerator),
            accelerator.autocast(),
        ):
            chosen = self._answer_in_time(subject, val)
        if val.accelerator.rank:
            return {}
        answers = list(chosen.values())
        raw = [answer.confidence for answer in answers]
        fit = fit_calibration(raw, [answer.is_right() for answer in answers])
        call = call.model_copy(update={"calibration": list(map(float, fit))})
        folder.write_record(record.model_copy(update={"call": call}))
        pairs = zip(answers, calibrated(raw, *fit).tolist(), strict=True)
        answers = [answer._replace(confidence=confidence) for answer, confidence in pairs]
        baseline = self._baseline
        baseline = baseline and baseline._replace(answers=[baseline.answers[at] for at in chosen])
        keep_validation(folder, summarise_answers(self.scoring, answers, baseline))
        return {}

    def _answer_in_time(self, subject: Opened, val: Validation) -> dict[int, "Answer"]:
        """Answers to validation rows in a random order, by row, until the time is nearly up."""
        order = np.random.default_rng(0).permutation(len(self._rows))[:_MOST_SCORED].tolist()
        found: dict[int, Answer] = {}
        minutes, started = val.settings.training.max_minutes, awake()
        # A resumed run that was given no new minutes has no deadline, and takes 5% of them.
        deadline = self._deadline or (started + 0.05 * 60 * minutes if minutes else None)
        count = batch = self._planned_rows(val) if deadline else len(order)
        while some := order[len(found) : len(found) + count]:
            rows: list[Conversation] = [self._rows[at] for at in some]
            answers = self.predict(subject, val.settings, rows, Decoding(BATCH_SIZE))
            found |= zip(some, answers, strict=True)
            if deadline:
                each = max(awake() - started, 1e-6) / len(found)
                fitting = int(_SHARE_OF_TIME_LEFT * (deadline - awake()) / each)
                count = max(min(val.accelerator.gather(fitting)), 0) // batch * batch
        return dict(sorted(found.items()))

    def _planned_rows(self, val: Validation) -> int:
        """The first batch has the rows that the budget kept time for. A smaller one would take
        nearly as long, so only whole batches of this size are added while time is left."""
        tokens = min(self.closing_tokens, val.settings.evaluation.max_tokens or self.closing_tokens)
        rows = tokens * len(self._rows) // val.examples.tokens
        return min(max(rows, _FEWEST_ROWS), BATCH_SIZE)

    @contextmanager
    def _best_weights(self, val: Validation, folder: RunFolder) -> Iterator[None]:
        """The last weights are put back afterwards. Sharded weights stay as they are."""
        weights = stored_tensors(val.model, val.settings)
        is_sharded = any(hasattr(tensor, "device_mesh") for tensor in weights.values())
        if val.accelerator.gather(self._is_best)[0] or is_sharded or not folder.best.is_file():
            yield
            return
        last = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
        load_into(weights, read_tensors(folder.best)[0], folder.best)
        try:
            yield
        finally:
            load_into(weights, last, folder.best)

    def _refuse_unspellable(self, texts: list[str], corpus: Corpus, remedy: str) -> None:
        tokenizer = corpus.vocabulary.output
        characters = sorted(set("".join(texts)) - {" "})
        spelled = map(tokenizer.decode, tokenizer.encode_many(characters))
        if lost := [c for c, back in zip(characters, spelled, strict=True) if back.strip() != c]:
            raise InputError(
                f"The base's tokenizer cannot write {' '.join(map(repr, lost[:8]))}, so the model "
                f"could not give these answers. {remedy}"
            )


class GenerativeLabelsTask(GenerativeTask):
    name = "generative_labels"
    needs = "texts with labels, or columns named with --prompt-column and --response-column"
    scoring: ClassVar = LABEL_SCORING

    def constraint(self, rows: list[Labelled], corpus: Corpus) -> dict[str, Any]:
        counts, name = Counter(row.answer for row in rows if row.answer), corpus.train.name
        if not 2 <= len(counts) <= _MOST_LABELS:
            raise InputError(
                f"--task labels needs from 2 to {_MOST_LABELS:,} different answers, and the "
                f"training rows of {name} have {len(counts):,}. Check --response-column."
            )
        self._refuse_unspellable(list(counts), corpus, "Rename the labels, or choose another base.")
        log.info("Found %s labels in %s training rows.", f"{len(counts):,}", f"{len(rows):,}")
        if 2 * sum(count == 1 for count in counts.values()) > len(rows):
            log.warning("Most answers occur only once. If they are free text, pass --task chat.")
        return {"labels": sorted(counts)}


class GenerativeFieldsTask(GenerativeTask):
    name = "generative_fields"
    needs = "texts whose answers are JSON objects"
    scoring: ClassVar = FIELD_SCORING

    def claims(self, settings: Settings, corpus: Corpus) -> bool:
        """Fine-tuning on single questions, all answered by a JSON object. The tokens are looked at
        first, so that other data is not read again."""
        if not (settings.base.path and self.accepts(settings, corpus)):
            return False
        sampled = sample_answers(corpus, 20)
        if not sampled or any(_object_in(text) is None for text, _ in sampled):
            return False
        try:
            rows = training_rows(settings.data)
            held = held_out_conversations(settings.data, whole=False)
        except InputError:
            return False
        is_dialogue = any(m["role"] == "assistant" for row in held for m in row.messages[:-1])
        reasons = any(row.messages[-1].get("reasoning_content") for row in held)
        are_objects = bool(rows) and all(parse_object(row.answer) is not None for row in rows)
        return are_objects and not (is_dialogue or reasons)

    def constraint(self, rows: list[Labelled], corpus: Corpus) -> dict[str, Any]:
        from smallforge.inference.schemas import learning, order_cover

        parsed = []
        for text, answer in rows:
            if (value := parse_object(answer)) is None:
                raise InputError(
                    f"--task fields needs answers that are JSON objects, and {corpus.train.name} "
                    f"answers {text[:60]!r} with {answer[:60]!r}. Mend it, or pass --task chat."
                )
            parsed.append((text, value))
        remedy = "Choose an encoder, a chat model, or an encoder-decoder such as BART or mT5."
        syntax = [mark for mark in '{}[]":,' if any(mark in row.answer for row in rows)]
        self._refuse_unspellable(syntax, corpus, remedy)
        layout = learn_layout(parsed[:: -(-len(parsed) // _MOST_ANALYSED)])
        for line in describe(layout):
            log.info("%s", line)
        schema = learning.infer_schema(parsed, layout)
        by_choice = learning.keys_by_choice(parsed, layout, schema)
        return {
            "json_schema": schema,
            "keys_by_choice": by_choice,
            "key_orders": order_cover.key_orders([each for _, each in parsed], schema, by_choice),
            "json_separators": learning.separators_of([row.answer for row in rows]),
            "copied_fields": learning.copied_fields(parsed, layout),
        }


def _object_in(answer: str) -> dict[str, Any] | None:
    return parse_object(without_empty_thinking(answer))
