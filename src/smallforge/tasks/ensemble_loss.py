"""An ensemble's objective: the mean of its members' own losses.

Members that learnt from their joint prediction would be one wider model, and overfit as one does.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from smallforge.data.batching.batches import Batch
from smallforge.layers.cache import Cache


class EnsembleLoss(nn.Module):
    def __init__(self, losses: Iterable[nn.Module]) -> None:
        super().__init__()
        self.losses, self.compiles_loss = nn.ModuleList(losses), False

    def forward(
        self, batch: Batch, cache: Cache | None, detailed: bool
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        for loss in self.losses:
            loss.compiles_loss = self.compiles_loss  # type: ignore[assignment]
        totals, sums, _ = zip(*(loss(batch, cache, detailed) for loss in self.losses), strict=True)
        means = {name: torch.stack([own[name] for own in sums]).mean() for name in sums[0]}
        return torch.stack(totals).mean(), means, {}
