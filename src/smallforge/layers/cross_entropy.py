"""Cross-entropy straight from hidden states, a few rows of logits at a time.

`F.cross_entropy(F.linear(...))` is the reference. It keeps about three copies of all the logits,
which with a large vocabulary is most of a step's memory.
"""

from typing import Any

import torch
from torch import Tensor


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """How many rows of logits to build at once."""
    return max((2**28 if device.type == "cuda" else 2**23) // vocab_size, 256)


def linear_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    smoothing: float = 0.0,
    offsets: tuple[int, Tensor | None] = (0, None),
    rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss of `states @ weight.T`, with smoothing and (without gradient) without.

    `offsets` are a row's index, and vectors that are added to `weight` from that row on.
    """
    rows = rows or chunk_rows(len(weight), weight.device)
    total, plain = _Chunked.apply(states, weight, offsets[1], offsets[0], targets, smoothing, rows)
    return total, plain


class _Chunked(torch.autograd.Function):
    """The gradients are worked out in the forward pass, while each chunk is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        first: int,
        targets: Tensor,
        smoothing: float,
        rows: int,
    ) -> tuple[Tensor, Tensor]:
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        matrix = weight.to(dtype)
        states_grad = torch.empty_like(states)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        offsets_grad = None if offsets is None else torch.zeros_like(offsets)
        moved = slice(first, first + (0 if offsets is None else len(offsets)))
        plain, uniform = states.new_zeros(2, dtype=exact)
        buffer = states.new_empty(min(rows, len(states)), len(weight), dtype=dtype)
        with torch.autocast(kind, enabled=False):
            for at in range(0, len(states), rows):
                x, right = states[at : at + rows].to(dtype), targets[at : at + rows, None]
                logits = torch.mm(x, matrix.T, out=buffer[: len(x)]).to(exact)
                if offsets is not None:
                    logits[:, moved] += x @ offsets.to(dtype).T
                log_p = torch.log_softmax(logits, dim=1, out=logits)
                plain = plain - log_p.gather(1, right).sum()
                if smoothing:
                    uniform = uniform - log_p.mean(dim=1).sum()
                error = log_p.exp_().sub_(smoothing / len(weight)) if smoothing else log_p.exp_()
                error.scatter_add_(1, right, error.new_full(right.shape, smoothing - 1))
                error = buffer[: len(x)].copy_(error)
                states_grad[at : at + rows] = error @ matrix
                if offsets is not None and offsets_grad is not None:
                    states_grad[at : at + rows] += error[:, moved] @ offsets.to(dtype)
                    offsets_grad += error[:, moved].T @ x
                if weight_grad is not None and weight_grad.dtype == dtype:
                    weight_grad.addmm_(error.T, x)
                elif weight_grad is not None:
                    weight_grad += error.T @ x
        ctx.gradients = states_grad, weight_grad, offsets_grad
        ctx.mark_non_differentiable(plain)
        return torch.lerp(plain, uniform, smoothing), plain

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(g if g is None else g.mul_(scale) for g in gradients), None, None, None, None
