"""Labels on an encoder: each text gets one of the answers that the training rows have."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smallforge.config.settings import Settings
from smallforge.data.batching.batches import IGNORE, Batch, Examples
from smallforge.data.batching.labelled import LabelledRows
from smallforge.data.batching.order import Keys
from smallforge.data.cache.spool import Side
from smallforge.data.labelled import labelled_rows
from smallforge.data.rows.labelled import LABELLED, Labelled
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.evaluation.calibration import fit_scale
from smallforge.evaluation.labels import LABEL_SCORING
from smallforge.evaluation.loss import evaluating
from smallforge.models.huggingface.class_means import start_from_class_means
from smallforge.models.huggingface.encoder import Encoder, Head
from smallforge.models.language_model import LanguageModel
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.tasks.encoder import EncoderTask
from smallforge.tasks.task import Start, Validation

if TYPE_CHECKING:
    from smallforge.evaluation.answers import Answer

_ROWS_FOR_A_MEAN, _TOKENS_FOR_MEANS = 16, 20_000
"""The head starts from at most this many rows of each label, and about this many tokens in all."""


class LabelLoss(nn.Module):
    def __init__(self, model: Encoder, smoothing: float) -> None:
        super().__init__()
        self.model, self.smoothing = model, smoothing

    def forward(
        self, batch: Batch, cache: object, detailed: bool
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        logits, targets = self.model.logits(batch.inputs), batch.targets[:, 0]
        total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
        plain = F.cross_entropy(logits.detach(), targets, reduction="sum")
        right = (logits.argmax(dim=-1) == targets).sum().float()
        return total, {"loss": plain, "accuracy": right}, {}


class LabelsTask(EncoderTask):
    name, pipeline_tag = "labels", "text-classification"
    needs = "texts with labels, or columns named with --prompt-column and --response-column"
    scoring: ClassVar = LABEL_SCORING

    def __init__(self) -> None:
        self._examples: dict[tuple[str, Side, int], LabelledRows] = {}

    def for_run(self) -> "LabelsTask":
        return type(self)()

    def claims(self, settings: Settings, corpus: Corpus) -> bool:
        return corpus.kind == LABELLED

    def head(self, corpus: Corpus, settings: Settings) -> Head:
        counts = Counter(row.answer for row in labelled_rows(corpus, "train"))
        if len(counts) < 2:
            raise InputError(
                f"Every training row of {corpus.train.name} has the label {min(counts)[:60]!r}. "
                "A classifier needs rows of two labels or more."
            )
        log.info("Found %s labels in %s training rows.", f"{len(counts):,}", f"{counts.total():,}")
        for doubt in _doubts(counts, labelled_rows(corpus, "val")):
            log.warning("%s", doubt)
        return Head("sequence", sorted(counts))

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        seq_len, tokenizer = settings.training.seq_len, corpus.vocabulary.tokenizer
        if (key := (corpus.fingerprint, side, seq_len)) not in self._examples:
            rows = labelled_rows(corpus, side)
            labels = sorted({row.answer for row in labelled_rows(corpus, "train")})
            self._examples[key] = LabelledRows(rows, tokenizer, seq_len, _numbers(rows, labels))
        return self._examples[key]

    def show(self, batch: Batch, row: int, vocabulary: Vocabulary) -> str:
        ids = batch.inputs[row][batch.inputs[row] != vocabulary.pad_id].tolist()
        train = next(rows for (_, side, _), rows in self._examples.items() if side == "train")
        label = train.rows[int((train.targets == int(batch.targets[row, 0])).argmax())].answer
        return f"{vocabulary.tokenizer.backend.decode(ids, False)} ⟦{label}⟧"

    def objective(
        self, model: LanguageModel, vocabulary: Vocabulary, settings: Settings
    ) -> nn.Module:
        assert isinstance(model, Encoder)
        return LabelLoss(model, settings.training.label_smoothing)

    def start(self, run: Start) -> None:
        super().start(run)
        if not run.is_new:
            return
        model = run.model
        assert run.corpus is not None and isinstance(model, Encoder)
        rows = self.examples(run.corpus, "train", run.settings)
        assert isinstance(rows, LabelledRows)
        keys = _some_of_each(rows, run.settings.training.seed)
        targets = torch.from_numpy(rows.targets[keys])
        with evaluating(model, run.accelerator):
            start_from_class_means(model, _read(model, rows, keys, 64, pooled=True), targets)

    def validate(self, val: Validation, keys: Keys) -> tuple[float, list["Answer"]]:
        from smallforge.evaluation.answers import Answer

        model, examples = val.model, val.examples
        assert isinstance(model, Encoder) and isinstance(examples, LabelledRows)
        with val.accelerator.autocast():
            logits = _read(model, examples, keys, val.settings.evaluation.batch_size or 64)
        rows = [examples.rows[key] for key in keys]
        # A label that no training row has is always wrong, and has no loss.
        targets = torch.tensor(_numbers(rows, model.task_head.labels))
        loss = F.cross_entropy(logits, targets, reduction="sum") / (targets >= 0).sum().clamp(min=1)
        model.calibration[0] = fit_scale(logits, int((logits.argmax(dim=-1) == targets).sum()))
        return float(loss), [
            Answer(row.text, row.answer, label, confidence=confidence)
            for row, (label, confidence) in zip(rows, _choose(model, logits), strict=True)
        ]

    def answer(
        self,
        model: Encoder,
        vocabulary: Vocabulary,
        seq_len: int,
        texts: Sequence[str],
        batch_size: int,
    ) -> list[tuple[str, float]]:
        rows = LabelledRows([Labelled(text, "") for text in texts], vocabulary.tokenizer, seq_len)
        return _choose(model, _read(model, rows, np.arange(len(rows)), batch_size)) if texts else []


def _numbers(rows: Sequence[Labelled], labels: list[str]) -> list[int]:
    numbers = {label: number for number, label in enumerate(labels)}
    return [numbers.get(row.answer, IGNORE) for row in rows]


def _read(
    model: Encoder, rows: LabelledRows, keys: Keys, batch_size: int, pooled: bool = False
) -> Tensor:
    """The logits or the pooled states, on the CPU. Reading longest first saves padding."""
    order, device = np.argsort(-rows.lengths[keys], kind="stable"), model.calibration.device
    batches = np.split(keys[order], range(batch_size, len(keys), batch_size))
    parts = (rows.collate(part) for batch in batches for part in rows.refine(batch))
    read = model.pooled if pooled else model.logits
    outputs = torch.cat([read(part.inputs.to(device)).cpu() for part in parts])
    return outputs[torch.from_numpy(np.argsort(order))]


def _choose(model: Encoder, logits: Tensor) -> list[tuple[str, float]]:
    best, labels = (
        (logits * float(model.calibration[0])).softmax(-1).max(-1),
        model.task_head.labels,
    )
    return list(
        zip((labels[at] for at in best.indices.tolist()), best.values.tolist(), strict=True)
    )


def _some_of_each(rows: LabelledRows, seed: int) -> Keys:
    """A few random rows of every label."""
    by_label = defaultdict(list)
    for key in np.random.default_rng(seed).permutation(len(rows)):
        by_label[rows.targets[key]].append(key)
    affordable = int(_TOKENS_FOR_MEANS / rows.lengths.mean() / len(by_label))
    count = max(min(affordable, max(_ROWS_FOR_A_MEAN, 256 // len(by_label))), 2)
    return np.array([key for each in by_label.values() for key in each[:count]])


def _doubts(counts: Counter[str], val: Sequence[Labelled]) -> Iterator[str]:
    """What suggests that the labels are not as the user means them."""

    def some(labels: Sequence[str]) -> str:
        return ", ".join(repr(label[:40]) for label in labels[:3])

    if single := sorted(label for label, count in counts.items() if count == 1):
        yield f"Labels with only one training row: {len(single):,}, such as {some(single)}."
    if 2 * sum(n for label, n in counts.items() if label.startswith("{'")) > counts.total():
        yield (
            "The answers look like Python dicts, and are taken for labels. To learn their fields, "
            "write them as JSON, with json.dumps."
        )
    elif 2 * len(single) > counts.total():
        yield (
            "Most answers occur only once, and an encoder can only choose among those that it has "
            "seen. If they are free text, choose a generative base."
        )
    spellings = Counter(label.casefold() for label in counts)
    if alike := sorted((n for n in counts if spellings[n.casefold()] > 1), key=str.casefold):
        yield f"Some labels differ only in letter case, and count as different: {some(alike)}."
    if unseen := [row.answer for row in val if row.answer not in counts]:
        yield (
            f"Validation rows whose label no training row has: {len(unseen):,}, such as "
            f"{some(sorted(set(unseen)))}. They count as wrong."
        )
