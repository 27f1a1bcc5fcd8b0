"""`eval`: one model or two, scored on the same data."""

import filecmp
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from smallforge.api.directions import frame_for
from smallforge.config.layering import FLAGS
from smallforge.config.request import Flat, Request, under, validate
from smallforge.config.settings import DataSettings
from smallforge.data.chat.format import TEMPLATE
from smallforge.data.labelled import labelled_of, training_rows
from smallforge.data.languages import closest_code
from smallforge.data.minimal_pairs import read_minimal_pairs
from smallforge.data.overlap import measure_overlap
from smallforge.data.readers.in_memory import store_rows
from smallforge.data.readers.sources import open_source
from smallforge.data.rows.messages import Conversation
from smallforge.data.rows.pairs import Pair, references_by_source
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.tokenizer import ENCODER
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.data.translation.directions import direction
from smallforge.data.translation.language_tokens import Frame
from smallforge.data.validation_rows import held_out_conversations, held_out_rows
from smallforge.evaluation import answers as scoring
from smallforge.evaluation import baselines
from smallforge.evaluation.answers import Answer, Scorer
from smallforge.evaluation.matching import AnswerPattern
from smallforge.evaluation.minimal_pairs import measure_pairs
from smallforge.evaluation.tallies import Measured, judge, shared_rows
from smallforge.evaluation.task_scores import Baseline, Scoring, measure_answers
from smallforge.evaluation.translation import measure_translations
from smallforge.evaluation.words import word_scores
from smallforge.inference.decoding import BATCH_SIZE
from smallforge.models.ngram.switch import scoring_length
from smallforge.planning.rules.corpus import load_corpus
from smallforge.planning.rules.labels import find_label_columns
from smallforge.publishing.report.scores import keep_scores
from smallforge.runs.loading.outside import Opened
from smallforge.runs.loading.training_data import reload_corpus
from smallforge.runs.log import read_rows
from smallforge.runs.outputs import Destination
from smallforge.runs.scored_text import overlap_warning
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import log, quietly
from smallforge.system.errors import InputError
from smallforge.tasks.answering import sample_answers
from smallforge.tasks.encoder import EncoderTask
from smallforge.tasks.registry import TASKS, examples_of, task_for, task_named
from smallforge.tasks.task import Decoding, Task, Validation

_COLUMNS = (
    "text_column",
    "prompt_column",
    "response_column",
    "prompt_template",
    "chosen_column",
    "rejected_column",
)
_READING = ("token_dtype", "markers", "ignore_fields")
_SHOWN = 5
_ENOUGH_MATCHES = 0.05
"""Below this share of exact matches between them, two models are told apart by chrF."""


@dataclass
class Evaluation:
    subject: Opened
    other: Opened | None
    flags: Flat
    """The flags that are settings, by their names on the command line."""
    answers: bool = False
    score: Scorer | None = None
    max_new_tokens: int | None = None
    beam: int = 5
    answer_pattern: str | None = None
    written: list[list[Answer]] = field(default_factory=list)
    """The answers of each model in turn."""
    _found_columns: Flat | None = None

    def run(self, output: Path | None = None) -> dict[str, Any]:
        self._refuse_mistakes()
        self.answers |= any(map(_scoring_of, filter(None, (self.subject, self.other))))
        models = [each for each in (self.subject, self.other) if each]
        reads = [(m.folder.path if m.folder else m.name, self._settings(m)) for m in models]
        kept = Destination.file(output, reads=reads) if output else None
        pattern = self._pattern
        own = self._measure(self.subject)
        scores = own.scores
        if self.other:
            theirs = self._measure(self.other)
            name = _deciding(own, theirs, bool(pattern), (self.subject, self.other))
            verdict = judge(own.tallies[name], theirs.tallies[name])
            scores |= {"against": theirs.scores, "compared_by": name, **verdict}
        if self.written:
            rows = self._rows(own)
            scores["failures"] = [row for row in rows if not row["exact_match"]][:_SHOWN]
            scores["examples"] = rows[:: -(-len(rows) // _SHOWN)]
            if kept:
                kept.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if self.subject.folder and (self.other or self.answers):
            names = [each.name for each in models]
            data = self._settings(self.subject).data.datasets if self._whole else []
            keep_scores(self.subject.folder, names, data, scores)
        return scores

    @cached_property
    def _pattern(self) -> AnswerPattern | None:
        return None if self.answer_pattern is None else AnswerPattern(self.answer_pattern)

    @property
    def _whole(self) -> bool:
        return self.flags.get("dataset") is not None

    @property
    def _owner(self) -> Opened:
        """The run whose data settings apply, and whose validation data is used if none is given."""
        return self.other if self.other and not self.subject.folder else self.subject

    @property
    def _trained(self) -> Opened:
        """The model whose languages hold where the flags name none."""
        return self._owner if self._owner.settings.data.source_lang else self.subject

    @cached_property
    def _direction(self) -> tuple[str | None, str | None]:
        asked = self.flags.get("source_lang"), self.flags.get("target_lang")
        return direction(self._trained.settings.data, *asked, self._trained.name)

    @cached_property
    def _turned(self) -> bool:
        """Whether the data is read as in training, and scored on the way back."""
        own, target = self._trained.settings.data, self._direction[1]
        if not own.both_directions or (self._whole and self.flags.get("source_lang")):
            return False
        languages = [own.target_lang or "", own.source_lang or ""]
        return closest_code(target or "", languages) == own.source_lang

    def _refuse_mistakes(self) -> None:
        if not (self._whole or self._owner.folder):
            raise InputError(f"{self.subject.name} is no run, so it has no data. Pass --dataset.")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise InputError("--max-new-tokens must be 1 or more.")
        for each in filter(None, (self.subject, self.other)):
            settings, model = self._settings(each), each.model
            if settings.data.source_lang and not each.can_translate:
                raise InputError(f"{each.name} is no translator. Leave --source-lang out.")
            if not (settings.data.source_lang or each.can_generate):
                raise InputError(f"{each.name} translates. Pass --source-lang and --target-lang.")
            if model.longest and (length := settings.training.seq_len) > model.longest:
                raise InputError(
                    f"--seq-len {length} is past this model's limit of {model.longest}."
                )

    def _settings(self, each: Opened) -> Request:
        """The data as the owner reads it, in windows of the length that `each` is used to."""
        given = {FLAGS[name]: value for name, value in self.flags.items() if value is not None}
        own = self._owner.settings
        if self._whole:
            # Only columns that are named by number prove that the new file has no header either.
            columns = [name for name in _COLUMNS if getattr(own.data, name)]
            columns += ["no_header"] * bool(columns)
            named = [*_READING, *(() if any(map(self.flags.get, _COLUMNS)) else columns)]
            inherited = {f"data.{name}": getattr(own.data, name) for name in named}
        else:
            inherited = {key: value for key, value in own.flat().items() if key.startswith("data.")}
        length = scoring_length(each.settings)
        source, target = self._direction[::-1] if self._turned else self._direction
        prefixed = each if each.folder or each.settings.data.source_prefix else self._owner
        inherited["data.source_prefix"] = prefixed.settings.data.source_prefix
        languages = under("data", source_lang=source, target_lang=target)
        inherited |= under("task", **each.settings.task.model_dump())
        settings = validate({"training.seq_len": length} | inherited | given | languages)
        if self._whole and _scoring_of(self.subject):
            return settings.replace(self._label_columns(settings))
        return settings

    def _label_columns(self, settings: Request) -> Flat:
        """An export knows no columns, so they are found as `finetune` finds them, once."""
        if self._found_columns is None:
            data = find_label_columns(settings, wanted=True).data
            self._found_columns = under("data", **data.model_dump(include=set(_COLUMNS)))
        return self._found_columns

    @cached_property
    def _minimal_pairs(self) -> list[tuple[str, str]] | None:
        return read_minimal_pairs(self._settings(self.subject).data) if self._whole else None

    @cached_property
    def _frames(self) -> dict[str, Frame]:
        """The frames of both models, so that one that lacks the direction is refused early."""
        return {
            each.name: frame_for(each, *self._direction, self._settings(each).data.source_prefix)
            for each in (self.subject, self.other)
            if each and self._direction[0]
        }

    def _measure(self, each: Opened) -> Measured:
        settings, accelerator = (
            self._settings(each),
            Accelerator(next(each.model.parameters()).device),
        )
        if self._minimal_pairs and not self.answers:
            if each.can_translate:
                raise InputError(f"{each.name} is an encoder-decoder, and scores no lone sentence.")
            return measure_pairs(
                each.model, each.vocabulary.tokenizer, self._minimal_pairs, accelerator
            )
        length = settings.training.seq_len
        frame = self._frames.get(each.name)
        rows = self._conversations if self.answers and not frame else []
        corpus = self._corpus(each, settings)
        task = task_for(settings, corpus, each.settings.training.task)
        examples = examples_of(task, corpus, "val", settings)
        examples.warn_of_dropped_rows("evaluation")
        size = self.flags.get("batch_size")
        batches = examples.evaluation_batches(size or max(4096 // length, 1), None)
        val = Validation(each.model, examples, corpus.vocabulary, settings, accelerator)
        measured = Measured()
        if not isinstance(task, EncoderTask):  # whose answers give all of its scores
            measured = task.measure(val, batches, each.folder, by_row=self.other is not None)
        if corpus.is_text:
            nats = measured.scores["loss"] * measured.scores["tokens"]
            measured.scores |= word_scores(corpus, nats)
        measured.scores |= self._overlap(each, corpus)
        decoding = Decoding(size or BATCH_SIZE, self.max_new_tokens, self.beam, frame)
        if frame:
            firsts = [Pair(source, targets[0]) for source, targets in self._references.items()]
            firsts = firsts or self._pairs
            references = [self._references.get(source, [target]) for source, target in firsts]
            log.info("Translating %d sentences.", len(firsts))
            found = [
                answer._replace(reference=answer.text) if answer.text in targets else answer
                for answer, targets in zip(
                    task.predict(each, settings, firsts, decoding), references, strict=True
                )
            ]
            quality = measure_translations([a.text for a in found], references, self._direction[1])
            measured.scores |= quality.scores
            measured.tallies |= quality.tallies
            if each is self.subject:
                sources = [pair.source for pair in firsts]
                measured.scores |= baselines.copying_scores(sources, references, self._direction[1])
        elif rows:
            log.info("%s is answering %s prompts.", each.name, f"{len(rows):,}")
            found = task.predict(each, settings, rows, decoding)
            measured.scores["rows"] = len(found)
            if not isinstance(task, EncoderTask):
                measured.add(scoring.answer_tallies(found))
            if task.scoring:
                baseline = self._baseline(each, task.scoring, rows)
                own = measure_answers(task.scoring, found, baseline)
                measured.scores |= own.scores
                measured.tallies |= own.tallies
            elif each is self.subject:
                learnt = [] if self._whole else [text for text, _ in sample_answers(corpus)]
                measured.scores |= baselines.commonest_answer_scores(found, learnt, self._pattern)
        else:
            if each is self.subject and task.public_name in ("text", "chat"):
                measured.scores |= self._loss_baseline(task, corpus, val, measured.scores)
            return measured
        if self.answers:
            self.written.append(found)
        if pattern := self._pattern:
            measured.add(scoring.pattern_tallies(found, pattern))
            measured.scores["answer_pattern"] = self.answer_pattern
            bare = sum(pattern.find(answer.reference) is None for answer in found)
            if bare and each is self.subject:
                log.warning(
                    "--answer-pattern finds nothing in %d of %d references. "
                    "Each of those is taken to be the bare answer.",
                    bare,
                    len(found),
                )
        return measured.add({"score": scoring.own_tally(found, self.score)} if self.score else {})

    def _loss_baseline(
        self, task: Task, corpus: Corpus, val: Validation, own: dict[str, Any]
    ) -> dict[str, float]:
        """The baseline that the run ended with, if this is its own validation data.

        The training data is not opened only for a baseline, since it may be large or far away.
        """
        folder, settings = self.subject.folder, self.subject.settings
        if self._whole or not folder or corpus.kind == "synthetic":
            return baselines.untrained_scores(val.examples, val.vocabulary)
        if settings.base.path and not self.flags.get("seq_len"):
            first = next((row for row in read_rows(folder.log_file) if "val_loss" in row), {})
            if found := baselines.base_scores(first, own):
                return found
        train = examples_of(task, corpus, "train", settings)
        return baselines.bigram_scores(train, val.examples, val.vocabulary, own)

    def _baseline(
        self, each: Opened, scoring: Scoring, rows: list[Conversation]
    ) -> Baseline | None:
        """The simple method, fitted on the rows that the run was trained on."""
        if each is not self.subject:
            return None
        if not each.folder:
            log.info("%s is no run, so there are no training rows for a baseline.", each.name)
            return None
        try:
            with quietly(logging.ERROR):  # its warnings would seem to be about the scored data
                reload_corpus(each.folder, each.settings.data, each.vocabulary, "")
                train = training_rows(each.settings.data)
        except InputError:
            log.warning("The training data of %s has moved or changed: no baseline.", each.name)
            return None
        log.info("Fitting the baseline on the run's training data.")
        return scoring.baseline(train, [labelled_of(row).text for row in rows], None)

    def _overlap(self, each: Opened, scored: Corpus) -> dict[str, Any]:
        """The overlap with a run's training text, if it is scored on a file that it was given."""
        own, asked = each.settings.data, self._settings(each).data
        given = {Path(spec).expanduser().resolve() for spec in own.datasets + own.val_datasets}
        if not each.folder or given.isdisjoint(
            Path(spec).expanduser().resolve() for spec in asked.datasets
        ):
            return {}
        trained = scored
        if self._whole or each is not self._owner or own.both_directions:
            try:
                trained = reload_corpus(each.folder, own, each.vocabulary, "")
            except InputError:
                log.warning("The training data of %s has changed. Overlap is unknown.", each.name)
                return {}
        if (overlap := measure_overlap(trained, scored=scored)) is None:
            return {}
        found = {"overlap": overlap.share}
        found |= {"overlap_searched": overlap.searched} if overlap.searched < 1 else {}
        if warning := overlap_warning(found):
            log.warning("%s: %s", each.name, warning)
        return found

    def _corpus(self, each: Opened, settings: Request) -> Corpus:
        # A model that knows no special tokens for chat reads them as plain text.
        vocabulary = Vocabulary(each.vocabulary.tokenizer.copy(), each.vocabulary.target)
        if vocabulary.tokenizer.kind != ENCODER:
            vocabulary.tokenizer.config.setdefault("chat_template", TEMPLATE)
        data = settings.data
        one_way = self._turned or data.both_directions
        if not self._whole and each is self._owner:
            assert each.folder
            advice = "pass --dataset with text that the run was not trained on."
            corpus = reload_corpus(each.folder, data, vocabulary, advice)
            if not one_way:
                return corpus
        if not one_way:  # what is held out does not depend on tokens
            return load_corpus(data, vocabulary, whole=self._whole)
        source, target = self._direction
        rows = store_rows(pair._asdict() for pair in self._pairs)
        apart = DataSettings(
            dataset=rows, source_lang=source, target_lang=target, source_prefix=data.source_prefix
        )
        return load_corpus(apart, vocabulary, whole=True)

    @cached_property
    def _conversations(self) -> list[Conversation]:
        """Read again, so that long rows count and references are exactly as written."""
        data = self._settings(self.subject).data
        rows = held_out_conversations(data, self._whole)
        if not rows:
            raise InputError(
                f"{' and '.join(data.datasets[:3])} holds no prompts with answers, which --answers "
                "needs. Name their columns with --prompt-column and --response-column."
            )
        return rows

    @cached_property
    def _pairs(self) -> list[Pair]:
        """Read again, so that long pairs count and references are exactly as written."""
        data = self._settings(self.subject).data
        items: Iterable[object]
        if self._whole:
            opened = (open_source(s, data, validation=data.is_open("split")) for s in data.datasets)
            items = (item for source in opened for item in source.items())
        else:
            items = held_out_rows(data, whole=False)
        pairs = [item for item in items if isinstance(item, Pair)]
        return [Pair(b, a) for a, b in pairs] if self._turned else pairs

    @cached_property
    def _references(self) -> dict[str, list[str]]:
        found = references_by_source(self._pairs)
        if found:
            log.info(
                "%d rows have %d different sources. Rows with one source are its references.",
                *(len(self._pairs), len(found)),
            )
        return found

    def _rows(self, own: Measured) -> list[dict[str, Any]]:
        def described(answer: Answer) -> dict[str, Any]:
            return {
                "text": answer.text,
                **({"reasoning": answer.reasoning} if answer.reasoning else {}),
                **({} if answer.confidence is None else {"confidence": answer.confidence}),
                "finish_reason": answer.finish_reason,
                "exact_match": answer.is_right(self._pattern),
            }

        rows = []
        for number, (answer, *others) in enumerate(zip(*self.written, strict=True)):
            row = {"prompt": answer.prompt, "reference": answer.reference, **described(answer)}
            if self._frames and len(several := self._references.get(answer.prompt, [])) > 1:
                row["references"] = several
            row |= {"score": float(own.tallies["score"].counts[number, 0])} if self.score else {}
            rows.append(row | ({"against": described(others[0])} if others else {}))
        return rows


def _scoring_of(model: Opened) -> Scoring | None:
    """The scores of the model's own task, if it has any. An export names its task in public."""
    if model.folder:
        return task_named(model.folder.read_record().kind).scoring
    named = (task for task in TASKS if task.public_name == model.settings.training.task)
    return next((task.scoring for task in named), None)


def _deciding(
    own: Measured, theirs: Measured, by_pattern: bool, models: tuple[Opened, Opened]
) -> str:
    """One score decides, chosen without a look at which model leads. Testing several would
    multiply the false verdicts."""
    both = own.tallies.keys() & theirs.tallies.keys()
    if "score" in both:
        return "score"
    if "exact_match" in both and (
        by_pattern
        or "chrf" not in both
        or own.scores["exact_match"] + theirs.scores["exact_match"] >= 2 * _ENOUGH_MATCHES
    ):
        return "exact_match"
    if "chrf" in both:
        return "chrf"
    if "bpb" in both:
        first, second = shared_rows(own.tallies["loss"], theirs.tallies["loss"])
        return "loss" if (first[:, 1] == second[:, 1]).all() else "bpb"
    if "preference_accuracy" in both and not _share_a_base(*models):
        return "likelier_answer_accuracy"  # the other scores are gains over each one's own base
    return next(name for name in own.tallies if name in both)


def _share_a_base(first: Opened, second: Opened) -> bool:
    """Compare the bases' weights, since a name may stand for other weights on another day."""
    assert first.folder and second.folder
    checksums = {folder.read_record().base_checksum for folder in (first.folder, second.folder)}
    copies = [file for file in (first.folder.base, second.folder.base) if file.is_file()]
    if len(checksums) > 1 or first.settings.lora.quantize != second.settings.lora.quantize:
        return False
    if len(copies) == 2:
        return filecmp.cmp(copies[0], copies[1], shallow=False)
    return checksums != {None}
