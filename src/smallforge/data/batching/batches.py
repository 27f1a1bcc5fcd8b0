"""Batches, and the way from a step's number to its batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from smallforge.config.settings import TrainingSettings
from smallforge.data.batching.order import Keys
from smallforge.system.accelerator import Accelerator
from smallforge.system.errors import InputError

IGNORE = -100


class Batch(NamedTuple):
    inputs: Tensor
    """(batch, time), padded on the right."""
    targets: Tensor
    """The token after each input, or `IGNORE`."""
    scored: Tensor | None = None
    """The flat positions that have a target, unless all do."""
    source: Tensor | None = None
    """What a translator translates."""
    chances: Tensor | None = None
    """For a sampled softmax, the probability that each token is drawn."""

    def to(self, device: torch.device) -> "Batch":
        def moved(tensor: Any) -> Any:
            if tensor is not None and device.type == "cuda":  # pinned, so the host does not wait
                return tensor.pin_memory().to(device, non_blocking=True)
            return None if tensor is None else tensor.to(device)

        return Batch(*map(moved, self))

    def placed(self, accelerator: Accelerator, pad_id: int, longest: int) -> "Batch":
        if accelerator.wants_few_shapes:
            return self.rounded(pad_id, longest).to(accelerator.device)
        return (self.squared(pad_id) if accelerator.builds_kernels else self).to(accelerator.device)

    def squared(self, pad_id: int) -> "Batch":
        """With source and target padded to one length, if theirs are close."""
        if self.source is None:
            return self
        shorter, longer = sorted((self.source.shape[1], self.inputs.shape[1]))
        return self._padded(pad_id, lambda _: longer) if shorter >= 0.75 * longer else self

    def rounded(self, pad_id: int, longest: int) -> "Batch":
        """Padded to a length of 16, 24, 32, 48, 64 and so on, or to `longest`."""

        def wanted(length: int) -> int:
            unit = max(2 ** length.bit_length() // 4, 8)
            return min(max(-(-length // unit) * unit, 16), longest)

        return self._padded(pad_id, wanted)

    def _padded(self, pad_id: int, wanted: Callable[[int], int]) -> "Batch":
        def padded(rows: Tensor, value: int) -> Tensor:
            return F.pad(rows, (0, max(wanted(rows.shape[1]) - rows.shape[1], 0)), value=value)

        targets = padded(self.targets, IGNORE)
        same = targets.shape == self.targets.shape
        return self._replace(
            inputs=padded(self.inputs, pad_id),
            targets=targets,
            scored=self.scored if same else (targets != IGNORE).flatten().nonzero()[:, 0],
            source=None if self.source is None else padded(self.source, pad_id),
        )

    def unscored(self) -> "Batch":
        """The same inputs without a target."""
        nowhere = torch.zeros(0, dtype=torch.int64)
        return self._replace(targets=torch.full_like(self.targets, IGNORE), scored=nowhere)

    @classmethod
    def of(cls, inputs: Keys, targets: Keys, source: Keys | None = None) -> "Batch":
        scored = np.flatnonzero(targets != IGNORE)
        return cls(
            torch.from_numpy(np.ascontiguousarray(inputs)),
            torch.from_numpy(np.ascontiguousarray(targets)),
            None if len(scored) == targets.size else torch.from_numpy(scored),
            None if source is None else torch.from_numpy(source),
        )


class Examples(ABC):
    """Rows to train or evaluate on. A key names a row."""

    seq_len: int
    tokens: int
    """The tokens that one epoch reads."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def collate(self, keys: Keys) -> Batch: ...

    @abstractmethod
    def step_keys(self, step: int, training: TrainingSettings, micro_batches: int) -> Keys:
        """The rows of a step that has `micro_batches` micro-batches in all."""

    @abstractmethod
    def evaluation_keys(self) -> Keys:
        """Every row once, in an order that batches well."""

    def steps_per_epoch(self, training: TrainingSettings, micro_batches: int) -> int:
        return -(-len(self) // (training.batch_size * micro_batches))

    def count_targets(self, keys: Keys) -> int:
        return len(keys) * self.seq_len

    def largest_batch(self, training: TrainingSettings) -> int:
        """The most tokens that the model reads at once."""
        return training.batch_tokens or training.batch_size * self.seq_len

    def describe_dropped_rows(self, purpose: str) -> str | None:
        """How many rows were cut or dropped, where rows can be."""
        return None

    def warn_of_dropped_rows(self, purpose: str) -> None:  # noqa: B027
        """The same as a warning, if any were."""

    def source_of(self, keys: Keys) -> str | None:
        """Which of several sources an evaluation batch is from."""
        return None

    def row_name(self, key: int) -> Hashable:
        """The same for a row of the data, whatever tokenizer and length it was read with."""
        return key

    def refine(self, keys: Keys) -> list[Keys]:
        """A micro-batch, cut further where that saves padding."""
        return [keys]

    def evaluation_batches(
        self, batch_size: int, max_tokens: int | None, part: str = "all"
    ) -> list[Keys]:
        keys = self.evaluation_keys()
        if part != "all":
            if len(keys) < 2:
                raise InputError("The validation data is too short to be halved. Give more of it.")
            keys = keys[(keys >= np.median(keys)) == (part == "second_half")]
        if max_tokens and (count := max(round(len(self) * max_tokens / self.tokens), 1)) < len(
            keys
        ):
            keys = keys[((np.arange(count) + 0.5) * len(keys) / count).astype(np.int64)]
        starts = range(0, len(keys), batch_size)
        return [part for at in starts for part in self.refine(keys[at : at + batch_size])]


class Step(NamedTuple):
    batches: list[Batch]
    """This rank's micro-batches."""
    targets: int
    """Target tokens on all ranks."""
    rows: int


class BatchLoader:
    """A step's batches follow from its number, so resuming needs no saved position."""

    def __init__(
        self,
        examples: Examples,
        training: TrainingSettings,
        micro_batches: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """A step has `micro_batches` micro-batches in all, however many `ranks` now share them."""
        self.examples, self.training, self.micro_batches = examples, training, micro_batches
        self.rank, self.ranks = rank, ranks
        self.steps_per_epoch = examples.steps_per_epoch(training, micro_batches)

    def __getitem__(self, step: int) -> Step:
        return self.in_pieces(step, 1)

    def in_pieces(self, step: int, pieces: int) -> Step:
        """The same rows, with each micro-batch cut into `pieces`."""
        examples = self.examples
        keys = examples.step_keys(step, self.training, self.micro_batches)
        parts = -(-self.micro_batches // self.ranks) * pieces
        mine = np.array_split(keys[self.rank :: self.ranks], parts)
        batches = [examples.collate(k) for part in mine if len(part) for k in examples.refine(part)]
        if not batches:  # every rank has to take part in the exchange of gradients
            batches = [examples.collate(keys[-1:]).unscored()]
        return Step(batches, examples.count_targets(keys), len(keys))
