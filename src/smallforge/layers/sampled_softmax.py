"""Cross-entropy against a sample of the vocabulary (Jean et al., 2015), for a cheaper step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sampling_probabilities(counts: Tensor, size: int) -> Tensor:
    """Each token's probability of being in a sample of `size`. The frequent ones always are."""
    probabilities = (counts.double() + 1) ** 0.75
    for _ in range(30):
        probabilities = (probabilities * size / probabilities.sum()).clamp(max=1)
    return probabilities


def sampled_cross_entropy(
    states: Tensor, weight: Tensor, targets: Tensor, chances: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed loss to descend, and without gradient an estimate of the full cross-entropy.

    Each logit is raised by how unlikely its token is to be drawn. The target's is too, or rare
    tokens would be pushed up more often than down.
    """
    size = round(float(chances.sum()))
    marks = torch.arange(size, dtype=chances.dtype) + torch.rand((), dtype=chances.dtype)
    drawn = torch.searchsorted(chances.cumsum(0), marks.to(chances.device))
    drawn, rarity = drawn.clamp(max=len(chances) - 1), -chances.log().to(weight.dtype)
    of_drawn, of_targets = F.embedding(torch.cat([drawn, targets]), weight).split(
        [size, len(targets)]
    )
    columns = torch.searchsorted(drawn, targets).clamp(max=size - 1)
    left_out = torch.where(drawn[columns] == targets, -1e4, 0).to(weight.dtype)
    others = _LogSumExp.apply(states, of_drawn, rarity[drawn], columns, left_out)
    gap = others - (states * of_targets).sum(dim=1)
    return F.softplus(gap - rarity[targets]).sum(), F.softplus(gap.detach()).sum()


class _LogSumExp(torch.autograd.Function):
    """Of each row of `states @ weight.T + bias`, after `change` is added to one of its columns.

    It works in one buffer of logits, where autograd would fill six.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, columns: Tensor, change: Tensor
    ) -> Tensor:
        logits = F.linear(states, weight, bias)
        # `scatter_add_` would make a float32 copy of bfloat16 logits.
        logits[torch.arange(len(logits), device=logits.device), columns] += change.to(logits.dtype)
        top = logits.amax(dim=1).to(bias.dtype)
        shares = torch.softmax(logits, dim=1, out=logits)
        ctx.save_for_backward(states, weight, shares)
        return top - shares.amax(dim=1).to(bias.dtype).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, shares = ctx.saved_tensors
        scale = grad[:, None].to(states.dtype)
        of_states = (shares @ weight.to(shares.dtype)) * scale
        of_weight = shares.T @ (states * scale).to(shares.dtype)
        return of_states.to(states.dtype), of_weight.to(weight.dtype), None, None, None
