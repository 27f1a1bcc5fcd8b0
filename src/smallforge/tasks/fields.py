"""Fields on an encoder: it classifies those that are choices, and tags those that are spans."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn

from smallforge.config.settings import Section, Settings, Share
from smallforge.data.batching.batches import Batch, Examples
from smallforge.data.batching.order import Keys
from smallforge.data.cache.spool import Side
from smallforge.data.fields.annotation import UNKNOWN, Annotator
from smallforge.data.fields.batching import AugmentedRows, FieldRows
from smallforge.data.fields.decoding import (
    column_names,
    log_probability,
    token_tags,
)
from smallforge.data.fields.description import describe, describe_misfits
from smallforge.data.fields.layout import Annotation, Layout
from smallforge.data.fields.learning import answers_are_pieces, learn_from_text
from smallforge.data.fields.reader import FieldReader
from smallforge.data.fields.values import as_object, parse_object
from smallforge.data.labelled import labelled_rows
from smallforge.data.rows.labelled import LABELLED, Labelled
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.evaluation.calibration import calibrated, fit_calibration
from smallforge.evaluation.fields import FIELD_SCORING
from smallforge.evaluation.loss import evaluating
from smallforge.models.huggingface.encoder import Encoder, Head
from smallforge.models.language_model import LanguageModel
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.tasks.encoder import EncoderTask
from smallforge.tasks.field_loss import FieldLoss, fit_head, layout_of
from smallforge.tasks.task import Start, Validation

if TYPE_CHECKING:
    from smallforge.evaluation.answers import Answer

_MANY_MISFITS = 0.1
_TOKENS_FOR_HEAD, _ROWS_AT_ONCE = 6000, 16
_GENERATIVE = "a generative base, such as HuggingFaceTB/SmolLM2-135M-Instruct"


class _Learnt(NamedTuple):
    layout: Layout
    rows: list[Labelled]
    annotations: list[Annotation]


class FieldsTask(EncoderTask):
    name, pipeline_tag = "fields", "token-classification"
    needs = "answers that are all JSON objects, or pieces of their prompts"
    scoring: ClassVar = FIELD_SCORING

    class Options(Section):
        swap: Share | None = None
        """The share of a row's spans that are replaced by those of other rows, in each epoch."""

    def __init__(self) -> None:
        self._learnt: dict[str, _Learnt] = {}
        self._examples: dict[tuple[Any, ...], FieldRows] = {}

    def for_run(self) -> "FieldsTask":
        return type(self)()

    def claims(self, settings: Settings, corpus: Corpus) -> bool:
        if corpus.kind != LABELLED:
            return False
        rows = labelled_rows(corpus, "train")
        return 2 * len(_not_objects(rows)) < len(rows) or answers_are_pieces(rows)

    def head(self, corpus: Corpus, settings: Settings) -> Head:
        layout, rows, annotations = self._learn(corpus)
        every = [] if layout.no_answer else rows + labelled_rows(corpus, "val")
        if broken := _not_objects(every):
            raise InputError(
                f"Most answers of {corpus.train.name} are JSON objects, but {len(broken):,} of "
                f"{len(every):,} are not. One is {_ends(broken[0].answer)!r}, for the text "
                f"{_ends(broken[0].text)!r}. {_why_no_object(broken[0].answer)} "
                "Correct those rows, or remove them."
            )
        for line in describe(layout):
            log.info("%s", line)
        if not layout.entities and all(len(each.options) < 2 for each in layout.choices):
            raise InputError(
                f"An encoder can learn no field of {corpus.train.name}, since none takes one of a "
                f"few values or is a piece of the input. Choose {_GENERATIVE}."
            )
        misfits = Counter[str]()
        annotator, count = Annotator(layout), 0
        for (text, answer), annotation in zip(_parsed(rows), annotations, strict=True):
            misfits.update(wrong := annotator.misfits(text, answer, annotation))
            count += bool(wrong)
        if count > _MANY_MISFITS * len(rows):
            found = describe_misfits(misfits, count, len(rows))
            log.warning("%s For such answers, choose %s.", found, _GENERATIVE)
        elif count:
            log.info("%s", describe_misfits(misfits, count, len(rows)))
        return Head("tokens", column_names(layout), layout.to_json())

    def _learn(self, corpus: Corpus) -> _Learnt:
        if corpus.fingerprint not in self._learnt:
            rows = labelled_rows(corpus, "train")
            layout = learn_from_text(rows)
            annotator = Annotator(layout)
            annotations = [annotator.annotate(*row) for row in _parsed(rows)]
            self._learnt[corpus.fingerprint] = _Learnt(layout, rows, annotations)
        return self._learnt[corpus.fingerprint]

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        seq_len, seed = settings.training.seq_len, settings.training.seed
        tokenizer, swap = corpus.vocabulary.tokenizer, self.options(settings).swap
        if (key := (corpus.fingerprint, side, seq_len, seed, swap)) in self._examples:
            return self._examples[key]
        if side == "val":
            made = FieldRows(labelled_rows(corpus, side), tokenizer, seq_len)
        else:
            layout, rows, annotations = self._learn(corpus)
            if swap is None:
                # A lone span is often the answer to a question, and another row's would be false.
                swap = 0.5 if len(layout.entities) > 1 else 0
            made = AugmentedRows(rows, tokenizer, seq_len, annotations, swap, seed)
        return self._examples.setdefault(key, made)

    def show(self, batch: Batch, row: int, vocabulary: Vocabulary) -> str:
        assert batch.source is not None
        layout, parts = next(iter(self._learnt.values())).layout, []
        tokens = zip(batch.inputs[row].tolist(), batch.targets[row].tolist(), strict=True)
        for entity, run in groupby(tokens, key=lambda token: max(token[1], 0) // 4):
            ids = [index for index, _ in run if index != vocabulary.pad_id]
            text = vocabulary.tokenizer.backend.decode(ids, False)
            name = entity and layout.fields[layout.entities[entity - 1].field].name
            parts.append(f"⟦{name}: {text}⟧" if entity else text)
        for choice, chosen in zip(layout.choices, batch.source[row, 1:].tolist(), strict=False):
            if chosen != UNKNOWN and (option := choice.options[chosen]) is not None:
                parts.append(f"⟦{layout.fields[choice.field].name}={option}⟧")
        return " ".join(parts)

    def objective(
        self, model: LanguageModel, vocabulary: Vocabulary, settings: Settings
    ) -> nn.Module:
        assert isinstance(model, Encoder)
        return FieldLoss(model, vocabulary, settings.training.label_smoothing)

    def start(self, run: Start) -> None:
        super().start(run)
        if not run.is_new:
            return
        assert run.corpus is not None and isinstance(run.model, Encoder)
        rows = self.examples(run.corpus, "train", run.settings)
        assert isinstance(rows, FieldRows)
        generator = np.random.default_rng(run.settings.training.seed)
        keys = generator.permutation(len(rows))
        keys = keys[: max(rows.lengths[keys].cumsum().searchsorted(_TOKENS_FOR_HEAD), 2)]
        keys = keys[np.argsort(-rows.lengths[keys], kind="stable")]
        parts = np.split(keys, range(_ROWS_AT_ONCE, len(keys), _ROWS_AT_ONCE))
        order, device = generator.permutation(len(parts)), run.accelerator.device
        batches = [rows.collate(parts[at]).to(device) for at in order]
        with evaluating(run.model, run.accelerator):
            fit_head(FieldLoss(run.model, run.corpus.vocabulary, 0), batches)

    def validate(self, val: Validation, keys: Keys) -> tuple[float, list["Answer"]]:
        from smallforge.evaluation.answers import Answer

        model, examples = val.model, val.examples
        assert isinstance(model, Encoder) and isinstance(examples, FieldRows)
        reader = _reader(model, val.vocabulary, examples.seq_len)
        annotator, rows = Annotator(reader.layout), [examples.rows[key] for key in keys]
        readings = reader.read([row.text for row in rows], val.settings.evaluation.batch_size or 64)
        loss, answers = 0.0, []
        with val.accelerator.autocast():
            for row, parsed, reading in zip(rows, _parsed(rows), readings, strict=True):
                choices, spans = annotator.annotate(*parsed)
                loss -= log_probability(reading.logits, choices, token_tags(reading.offsets, spans))
                text = reader.layout.as_text(reading.answer)
                answers.append(Answer(row.text, row.answer, text, confidence=reading.probability))
        raw = [answer.confidence for answer in answers]
        fitted = fit_calibration(raw, [answer.is_right() for answer in answers])
        model.calibration.copy_(torch.tensor(fitted))
        pairs = zip(answers, calibrated(raw, *fitted).tolist(), strict=True)
        return loss / len(rows), [answer._replace(confidence=sure) for answer, sure in pairs]

    def answer(
        self,
        model: Encoder,
        vocabulary: Vocabulary,
        seq_len: int,
        texts: Sequence[str],
        batch_size: int,
    ) -> list[tuple[str, float]]:
        reader = _reader(model, vocabulary, seq_len)
        readings = reader.read(texts, batch_size)
        found = [(reader.layout.as_text(each.answer), each.probability) for each in readings]
        confidences = calibrated([raw for _, raw in found], *model.calibration.tolist()).tolist()
        return [(text, sure) for (text, _), sure in zip(found, confidences, strict=True)]


def _reader(model: Encoder, vocabulary: Vocabulary, seq_len: int) -> FieldReader:
    layout_of(model)
    return FieldReader(model.module, vocabulary.tokenizer.backend, seq_len)


def _not_objects(rows: Iterable[Labelled]) -> list[Labelled]:
    return [row for row in rows if parse_object(row.answer) is None]


def _ends(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:50]} … {text[-50:]}"


def _why_no_object(answer: str) -> str:
    try:
        json.loads(answer)
    except json.JSONDecodeError as error:
        return f"Its JSON breaks at character {error.pos + 1:,} of {len(answer):,}: {error.msg}."
    except (ValueError, RecursionError):
        pass
    return "It is no object."


def _parsed(rows: Iterable[Labelled]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((row.text, as_object(row.answer)) for row in rows)
