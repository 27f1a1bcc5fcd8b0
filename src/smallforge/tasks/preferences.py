"""Preferences: direct preference optimisation (Rafailov et al., 2023) on pairs of answers."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from smallforge.config.request import Flat, under
from smallforge.config.settings import Settings
from smallforge.data.batching.batches import IGNORE, Batch, Examples
from smallforge.data.batching.order import Keys
from smallforge.data.batching.sequences import Sequences
from smallforge.data.cache.spool import Side
from smallforge.data.rows.preferences import PREFERENCES
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.evaluation.loss import evaluating
from smallforge.evaluation.minimal_pairs import first_wins
from smallforge.evaluation.scoring import sequence_log_probabilities
from smallforge.evaluation.tallies import Measured, Tally
from smallforge.layers.cache import Cache
from smallforge.layers.dropout import zero_dropout_rates
from smallforge.models.custom.targets import features_for
from smallforge.models.language_model import LanguageModel
from smallforge.models.specs import TRANSFORMERS
from smallforge.runs.checkpoints import save_weights
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import LogRow
from smallforge.runs.tensors import read_tensors, weights_of
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.tasks.chat import ChatTask
from smallforge.tasks.next_token import NextTokenLoss
from smallforge.tasks.task import Start, Validation, purpose_of, refuse_empty

_MOST_PADDING = 0.15


class Pairs(Sequences):
    """A key is a pair, and a batch has each chosen row followed by its rejected one.

    With `distinct`, a pair is left out if the model would see the same tokens twice.
    """

    def __init__(self, rows: Sequences, distinct: bool = True) -> None:
        vars(self).update(vars(rows))
        self.rows, numbers = copy.copy(rows), rows.row_numbers
        self.firsts = np.flatnonzero((numbers[:-1] % 2 == 0) & (np.diff(numbers) == 1))
        alike = np.array([distinct and _are_alike(rows, int(at)) for at in self.firsts], np.bool_)
        self.alike, self.firsts = int(alike.sum()), self.firsts[~alike]
        both = self.firsts[:, None] + [0, 1]
        self.dropped = (len(rows) + rows.dropped) // 2 - len(both) - self.alike
        self.starts, self.sources = rows.starts[self.firsts], rows.sources[self.firsts]
        self.row_numbers, self.is_cut = numbers[self.firsts] // 2, rows.is_cut[both].any(axis=1)
        self._rank = self.lengths = rows.lengths[both].sum(axis=1)
        self.tokens = int(self.lengths.sum())

    def collate(self, keys: Keys) -> Batch:
        return self.rows.collate(np.add.outer(self.firsts[keys], np.arange(2)).ravel())

    def count_targets(self, keys: Keys) -> int:
        return len(keys)

    def refine(self, keys: Keys) -> list[Keys]:
        return [keys]  # the objective groups the single rows by length

    def describe_dropped_rows(self, purpose: str) -> str:
        total = len(self) + self.dropped + self.alike
        return (
            f"Of {total:,} {purpose} rows, {int(self.is_cut.sum()):,} were cut to {self.seq_len} "
            f"tokens (--seq-len), and {self.dropped:,} were dropped because the prompt alone "
            "fills them."
        ) + bool(self.alike) * (
            f" Another {self.alike:,} were dropped because their two answers do not differ "
            "within those tokens. Raise --seq-len to use them."
        )

    def warn_of_dropped_rows(self, purpose: str) -> None:
        if self.dropped or self.alike or self.is_cut.any():
            log.warning("%s", self.describe_dropped_rows(purpose))


def _are_alike(rows: Sequences, first: int) -> bool:
    return bool(rows.lengths[first] == rows.lengths[first + 1]) and np.array_equal(
        rows.example(first)[1], rows.example(first + 1)[1]
    )


def _ends(targets: Tensor) -> list[int]:
    """How much of each row has to be read."""
    ends: list[int] = ((targets != IGNORE) * torch.arange(1, targets.shape[1] + 1)).amax(1).tolist()
    return ends


def _pairs_in(batch: Batch) -> list[Batch]:
    """Each without the padding that others brought, so that its scores are its own to the bit."""
    inputs, targets = batch.inputs.cpu(), batch.targets.cpu()
    ends = np.reshape(_ends(targets), (-1, 2)).max(axis=1)
    spans = ((slice(2 * at, 2 * at + 2), slice(end)) for at, end in enumerate(ends) if end)
    return [Batch(inputs[span], targets[span]) for span in spans]


def _key(pair: Batch) -> int:
    rows = zip(pair.inputs.numpy(), pair.targets.numpy(), _ends(pair.targets), strict=True)
    return xxhash.xxh3_128_intdigest(
        b"".join(a[:n].tobytes() + b[:n].tobytes() for a, b, n in rows)
    )


@torch.no_grad()
def _likelihoods(model: LanguageModel, pair: Batch, vocab_size: int) -> list[float]:
    """The log-probability of each of the two answers."""
    device, totals, ends = next(model.parameters()).device, [0.0, 0.0], _ends(pair.targets)
    for rows in [[0, 1]] if model.packs(pair.inputs.to(device)) else [[0], [1]]:
        end = max(ends[row] for row in rows)
        batch = Batch.of(*(part[rows, :end].numpy() for part in pair[:2]))
        found = sequence_log_probabilities(model, batch, vocab_size)
        for row, each in zip(rows, found, strict=True):
            totals[row] = float(each.sum())
    return totals


class Reference:
    """The base's log-probabilities. A pair is scored when it is first needed, by the model itself
    with the base's weights put back for a moment."""

    def __init__(
        self,
        adapted: bool,
        file: Path | None = None,
        upcoming: Callable[[], Iterable[Batch]] = tuple,
    ) -> None:
        """Without adapters or a `file` of the base's weights, the model is still the base."""
        self.adapted, self.file, self.upcoming = adapted, file, upcoming
        self.known: dict[int, list[float]] = {}

    def scores(
        self, model: LanguageModel, pairs: list[Batch], vocab_size: int
    ) -> list[list[float]]:
        keys = list(map(_key, pairs))
        if not all(key in self.known for key in keys):
            # Reading the weights back is worth it only for several steps at once.
            ahead = self.upcoming() if model.training and not self.adapted else ()
            with self._as_base(model):
                for pair in chain(pairs, *map(_pairs_in, ahead)):
                    if (key := _key(pair)) not in self.known:
                        self.known[key] = _likelihoods(model, pair, vocab_size)
        return [self.known[key] for key in keys]

    @contextmanager
    def _as_base(self, model: LanguageModel) -> Iterator[None]:
        own, mode = weights_of(model.core), model.head.training
        if self.adapted:
            base = {name: torch.zeros_like(t) for name, t in own.items() if t.requires_grad}
        else:
            base = read_tensors(self.file)[0] if self.file else {}
        tuned = {name: own[name].data for name in base}

        def put(weights: dict[str, Tensor]) -> None:
            for name, tensor in weights.items():
                own[name].data = tensor.to(own[name].device)
            torch.clear_autocast_cache()

        try:
            put(base)
            with evaluating(model, Accelerator(next(model.parameters()).device)):
                model.head.train(mode)  # a head may predict in another way outside training
                yield
        finally:
            put(tuned)


def _margins(tuned: Tensor, base: Tensor) -> Tensor:
    """By how much more the chosen answer has gained on the base than the rejected one."""
    gains = tuned - base
    return gains[:, 0] - gains[:, 1]


class PreferenceLoss(NextTokenLoss):
    def __init__(
        self, model: LanguageModel, vocab_size: int, settings: Settings, reference: Reference
    ) -> None:
        super().__init__(model, vocab_size, smoothing=0.0)
        self.settings, self.reference = settings, reference
        zero_dropout_rates(model)  # the reference has none, so any noise would count as a gain

    def forward(
        self, batch: Batch, cache: Cache | None, detailed: bool
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        if not (pairs := _pairs_in(batch)):  # a rank without rows still exchanges gradients
            zero = super().forward(batch, None, False)[0]
            return zero, dict.fromkeys(("loss", "preference_accuracy"), zero.detach()), {}
        base = torch.tensor(self.reference.scores(self.model, pairs, self.vocab_size))
        tuned, aux_loss = self._rows(batch)
        margins = self.settings.training.beta * _margins(tuned.view(-1, 2), base.to(tuned.device))
        doubt = self.settings.training.label_smoothing
        losses = -F.logsigmoid(margins)
        total = torch.lerp(losses, -F.logsigmoid(-margins), doubt).sum() + aux_loss
        wins = (margins.detach().sign() + 1).sum() / 2
        return total, {"loss": losses.detach().sum(), "preference_accuracy": wins}, {}

    def _rows(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Each answer's log-probability, and the model's own loss. Rows go in groups by length."""
        ends, found = _ends(batch.targets.cpu()), {}
        aux_loss: Tensor | float = 0.0
        for rows in _read_together(self.model, batch.inputs, ends):
            inputs, targets = (
                part[rows, : ends[rows[0]]] for part in (batch.inputs, batch.targets)
            )
            features = features_for(self.model, inputs, None, scored := targets != IGNORE, targets)
            for at, row in enumerate(rows):
                found[row] = -self._nats(features.states[at][scored[at]], targets[at][scored[at]])
            if features.aux_loss is not None:
                aux_loss = aux_loss + features.aux_loss * len(rows) / 2
        return torch.stack([found[row] for row in range(len(ends))]), aux_loss

    def _nats(self, states: Tensor, targets: Tensor) -> Tensor:
        head = self._large_head()
        if head is None or not head.weight.requires_grad:
            return self._cross_entropy(states, targets)[0]
        # That would keep a gradient of the whole head for each row, so the logits are made twice.
        nats: Tensor = checkpoint(
            lambda x: F.cross_entropy(head(x).float(), targets, reduction="sum"),
            states,
            use_reentrant=False,
        )
        return nats


def _read_together(model: LanguageModel, inputs: Tensor, lengths: list[int]) -> list[list[int]]:
    """Groups of rows, the longest first, that waste little on padding."""
    most_padding = 1 if model.packs(inputs) else _MOST_PADDING
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        sizes = [lengths[each] for each in (*(groups[-1] if groups else ()), row)]
        if groups and sum(sizes) >= (1 - most_padding) * sizes[0] * len(sizes):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


class PreferencesTask(ChatTask):
    name, unit = PREFERENCES, "pairs"
    length: ClassVar[Flat] = {"training.epochs": 1.0}
    needs = "a prompt with a chosen and a rejected answer (--chosen-column, --rejected-column)"
    metrics = ("preference_accuracy",)
    own_settings, uses_dropout = ("training.beta",), False
    adapter_lr_share = 0.3
    reference: Reference | None = None
    """The base's scores, which this run's objective and evaluations share."""

    def for_run(self) -> Self:
        return copy.copy(self)

    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        rows = super().examples(corpus, side, settings)
        assert isinstance(rows, Sequences)
        pairs, name = Pairs(rows, settings.data.reader_version > 2), corpus.side(side).name
        if pairs.alike and not len(pairs):
            purpose = purpose_of(side)
            raise InputError(
                f"No row of {name} is left for {purpose}. {pairs.describe_dropped_rows(purpose)}"
            )
        return refuse_empty(pairs, name, side)

    def defaults(self, settings: Settings, from_base: bool) -> Flat:
        if not from_base or settings.base.partial or settings.base.reset_embeddings:
            raise InputError(
                "Rows of chosen and rejected adjust a model that already answers. Give them to "
                "finetune with a whole base, or learn the chosen answers alone with "
                "--prompt-column and --response-column."
            )
        if (doubt := settings.training.label_smoothing) >= 0.5:
            raise InputError(
                f"training.label_smoothing={doubt:g} says that at least half of the pairs are the "
                "wrong way round, so the chosen answers would not be learnt. For preferences it "
                "must be below 0.5."
            )
        pretrained, adapted = settings.model.name == TRANSFORMERS, settings.lora.enabled
        optimizer = under("optimizer", name="adamw")
        if not (pretrained and adapted and settings.training.max_minutes):  # or the budget chooses
            optimizer["optimizer.lr"] = 5e-6 if pretrained and not adapted else 1e-4
        return super().defaults(settings, from_base) | optimizer

    def start(self, run: Start) -> None:
        assert self.reference, "the loop asks for the objective first"
        if not self.reference.adapted and run.is_new and run.accelerator.rank == 0:
            save_weights(run.folder.base, weights_of(run.model.core))
        run.accelerator.gather(None)
        self.reference.file, self.reference.upcoming = run.folder.base, run.upcoming

    def objective(
        self, model: LanguageModel, vocabulary: Vocabulary, settings: Settings
    ) -> nn.Module:
        self.reference = Reference(settings.lora.enabled)
        return PreferenceLoss(model, vocabulary.size, settings, self.reference)

    def scores(self, val: Validation) -> LogRow:
        chosen = val.settings.evaluation
        batches = val.examples.evaluation_batches(1, chosen.max_tokens, chosen.part)
        own = batches[val.accelerator.rank :: val.accelerator.ranks]
        found = _pair_metrics(val, own, self.reference, val.settings.training.beta)
        shares = val.accelerator.gather(found)
        means = {name: np.concatenate([s[name] for s in shares]).mean() for name in found}
        scores: LogRow = {f"val_{name}": float(mean) for name, mean in means.items()}
        return scores | {"val_bpb": None, "val_rows": sum(len(s["loss"]) for s in shares)}

    def measure(
        self, val: Validation, batches: list[Keys], folder: RunFolder | None, *, by_row: bool
    ) -> Measured:
        """Only a run of this task has a base to be measured from."""
        reference, beta = None, 0.0
        if folder and folder.read_record().kind == self.name:
            adapted = any("lora_" in name for name, _ in val.model.named_parameters())
            if adapted or folder.base.is_file():
                reference, beta = (
                    Reference(adapted, folder.base),
                    folder.read_settings().training.beta,
                )
        found = _pair_metrics(val, batches, reference, beta)
        names = [val.examples.row_name(key) for keys in batches for key in keys]
        tallies = {name: Tally.mean_of(values, names) for name, values in found.items()}
        return Measured({"pairs": len(names)}).add(tallies)


def _pair_metrics(
    val: Validation, batches: list[Keys], reference: Reference | None, beta: float
) -> dict[str, Any]:
    """For each pair. A tie counts half."""
    model, size, sizes = val.model, val.vocabulary.size, val.vocabulary.output.token_bytes
    pairs = [pair for keys in batches for pair in _pairs_in(val.examples.collate(keys))]
    answers = [row[row != IGNORE].numpy() for pair in pairs for row in pair.targets]
    with evaluating(model, val.accelerator), val.accelerator.autocast():
        tuned = torch.tensor([_likelihoods(model, pair, size) for pair in pairs]).view(-1, 2)
        known = reference.scores(model, pairs, size) if reference else None
    found = {}
    if known is not None:
        base = torch.tensor(known).view(-1, 2)
        found["preference_accuracy"] = first_wins((tuned - base).flatten().numpy())
        found["loss"] = -F.logsigmoid(beta * _margins(tuned, base)).numpy()
    assert sizes is not None
    return found | {
        "likelier_answer_accuracy": first_wins(tuned.flatten().numpy() / list(map(len, answers))),
        "longer_answer_accuracy": first_wins(np.array([sizes[ids].sum() for ids in answers])),
    }
