"""Cross-entropy straight from hidden states, a few rows of logits at a time.

`F.cross_entropy(F.linear(...))` is the reference. It keeps about three copies of all the logits,
which with a large vocabulary is most of a step's memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .autocast import product_dtype

_ROW_MULTIPLE = 32
"""A CPU builds a kernel for each new shape of a bfloat16 product, which takes milliseconds."""
_LEAST_CHANCE = torch.finfo(torch.bfloat16).tiny
"""In bfloat16 on a CPU a token's loss is reported as 87 at most. Its gradient is not affected."""


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """How many rows of logits to build at once."""
    if device.type == "cuda":  # whole tiles of the matrix units
        return max(2**28 // vocab_size // 256, 1) * 256
    return max(2**23 // vocab_size, 256)


def linear_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    smoothing: float = 0.0,
    offsets: tuple[Tensor | int, Tensor | None] | None = (0, None),
    rows: int | None = None,
    compiled: bool = False,
) -> tuple[Tensor, Tensor]:
    """The summed loss of `states @ weight.T`, with smoothing and (without gradient) without.

    `offsets` are the indices of some rows of `weight`, and the vectors that are added to those.
    One index, the released form, stands for the rows from that one on.
    """
    indices, vectors = offsets or (0, None)
    in_half = weight.is_cpu and product_dtype(weight) == torch.bfloat16 and vectors is None
    if in_half:  # chunks that stay in the cache
        rows = rows or max(2**13 // len(weight), 1) * 256
    rows = rows or chunk_rows(len(weight), weight.device)
    count = 0 if vectors is None else len(vectors)
    moved = slice(indices, indices + count) if isinstance(indices, int) else indices
    eager = _errors_in_half if in_half else _errors_in_place
    errors = _compiled(_errors_at_once) if compiled and vectors is None else eager
    total, plain = _Chunked.apply(states, weight, vectors, moved, targets, smoothing, rows, errors)
    return total, plain


Errors = tuple[Tensor, Tensor, Tensor | float]
"""The gradient of a chunk's logits, and its summed loss against the targets and against all ids."""


def _errors_in_place(logits: Tensor, right: Tensor, smoothing: float, size: int) -> Errors:
    """Columns from `size` on are padding. They hold zeros, and keep them."""
    real = logits[:, :size]
    exact = real.to(torch.promote_types(real.dtype, torch.float32)).contiguous()
    log_p = torch.log_softmax(exact, dim=1, out=exact)
    plain, uniform = -log_p.gather(1, right).sum(), -log_p.mean(dim=1).sum() if smoothing else 0.0
    error = log_p.exp_().sub_(smoothing / size) if smoothing else log_p.exp_()
    real.copy_(error.scatter_add_(1, right, error.new_full(right.shape, smoothing - 1)))
    return logits, plain, uniform


def _errors_in_half(logits: Tensor, right: Tensor, smoothing: float, size: int) -> Errors:
    """The same with no float32 copy, which costs a CPU more than the products do.

    Rounding a probability to bfloat16 loses less than rounding its logit did, except near 1. The
    target's error is therefore taken from the sum of the other probabilities.
    """
    targets = torch.arange(len(logits)), right[:, 0]  # `scatter_` would make a float32 copy
    of_target = logits[targets].float()
    mean = logits.sum(dim=1).float() / size if smoothing else None
    shares = torch.softmax(logits, dim=1, out=logits)
    chance, shares[targets] = shares[targets].float(), 0
    others = shares.sum(dim=1).float()
    losses = -torch.where(others < 0.5, (-others).log1p(), chance.clamp(min=_LEAST_CHANCE).log())
    shares[targets] = (smoothing - others).to(shares.dtype)
    if mean is None:
        return shares, losses.sum(), 0.0
    return shares.sub_(smoothing / size), losses.sum(), (losses + of_target - mean).sum()


def _errors_at_once(logits: Tensor, right: Tensor, smoothing: float, size: int) -> Errors:
    """The same, in a form that compiles to one kernel with no float32 copy of the logits."""
    ids, scores, log_sum = _scores(logits, size)
    error = (scores - log_sum).exp() - (ids == right) * (1 - smoothing)
    plain = (log_sum - logits.gather(1, right)).sum()
    if not smoothing:
        return error.to(logits.dtype), plain, 0.0
    uniform = (log_sum - logits.float().sum(dim=1, keepdim=True) / size).sum()
    return (error - (ids < size) * (smoothing / size)).to(logits.dtype), plain, uniform


@torch.no_grad()
def compiled_prediction_sums(states: Tensor, weight: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The summed accuracy and entropy of `states @ weight.T`, which a logged step needs."""
    matrix, rows = (
        _aligned(weight.to(product_dtype(weight))),
        chunk_rows(len(weight), weight.device),
    )
    total = torch.zeros(2, device=states.device)
    for x, right in zip(states.split(rows), targets.split(rows), strict=True):
        total += _compiled(_hits_and_entropy)(x.to(matrix.dtype) @ matrix.T, right, len(weight))
    return {"accuracy": total[0], "entropy": total[1]}


def _hits_and_entropy(logits: Tensor, right: Tensor, size: int) -> Tensor:
    _, scores, log_sum = _scores(logits, size)
    entropy = log_sum - ((scores - log_sum).exp() * logits).sum(dim=1, keepdim=True)
    return torch.stack([(scores.argmax(dim=1) == right).sum(), entropy.sum()])


def _scores(logits: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The columns' ids, the logits with the padding ruled out, and each row's log-sum-exp."""
    ids = torch.arange(logits.shape[1], device=logits.device)
    scores = logits.float().masked_fill(ids >= size, -torch.inf)
    top = scores.amax(dim=1, keepdim=True)  # written as the compiler's one-pass softmax expects
    return ids, scores, top + (scores - top).exp().sum(dim=1, keepdim=True).log()


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _aligned(matrix: Tensor) -> Tensor:
    """With rows of zeros up to a multiple of 64: a GPU's fast products take no odd sizes."""
    missing = 0 if matrix.is_cpu else -len(matrix) % 64
    return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix


class _Chunked(torch.autograd.Function):
    """The gradients are worked out in the forward pass, while each chunk is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        moved: Tensor | slice,
        targets: Tensor,
        smoothing: float,
        rows: int,
        errors: Callable[..., Errors],
    ) -> tuple[Tensor, Tensor]:
        dtype = product_dtype(weight)
        exact = torch.promote_types(dtype, torch.float32)
        matrix, size = _aligned(weight.to(dtype)), len(weight)
        states_grad = torch.empty_like(states)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        offsets_grad = None if offsets is None else torch.zeros_like(offsets)
        plain, uniform = states.new_zeros(2, dtype=exact)
        multiple = _ROW_MULTIPLE if errors is _errors_in_half else 1
        most = min(rows, len(states))
        buffer = states.new_empty(most + -most % multiple, len(matrix), dtype=dtype)
        with torch.autocast(states.device.type, enabled=False):
            for at in range(0, len(states), rows):
                x, right = states[at : at + rows].to(dtype), targets[at : at + rows, None]
                real = len(x)
                x = F.pad(x, (0, 0, 0, -real % multiple)) if real % multiple else x
                logits = torch.mm(x, matrix.T, out=buffer[: len(x)])[:real]
                if offsets is not None:
                    logits = logits.to(exact)
                    logits[:, moved] += x @ offsets.to(dtype).T
                error, more_plain, more_uniform = errors(logits, right, smoothing, size)
                plain, uniform = plain + more_plain, uniform + more_uniform
                error = error if error.dtype == dtype else buffer[:real].copy_(error)
                error = error if real == len(x) else buffer[: len(x)]  # whose added rows are zero
                states_grad[at : at + rows] = (error @ matrix)[:real]
                if offsets is not None and offsets_grad is not None:
                    states_grad[at : at + rows] += error[:, moved] @ offsets.to(dtype)
                    offsets_grad += error[:, moved].T @ x
                if weight_grad is not None and weight_grad.dtype == dtype:
                    weight_grad.addmm_(error.T[:size], x)
                elif weight_grad is not None:
                    weight_grad += (error.T @ x)[:size]
        ctx.gradients = states_grad, weight_grad, offsets_grad
        ctx.mark_non_differentiable(plain)
        return torch.lerp(plain, uniform, smoothing), plain

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(g if g is None else g.mul_(scale) for g in gradients), *[None] * 5
