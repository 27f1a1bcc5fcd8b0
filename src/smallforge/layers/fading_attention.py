"""Causal attention in which head h adds -rate[h] * (i - j) to the score of query i on key j.

Both forms take q, k, v (batch, heads, time, size). The queries are the last positions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import causal_attention, product_attention, products_are_faster

_EXTRA = 8  # fused kernels want a head size that is a multiple of 8
_NEGLIGIBLE = 20.0  # a key that scores this far below another weighs under 3e-9 of it


def written_out_attention(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> Tensor:
    """The reference: the bias as a matrix."""
    distance = _distances(q, k)
    scores = q @ k.mT / math.sqrt(q.shape[-1]) - rates[:, None, None] * distance
    return scores.masked_fill(distance < 0, -math.inf).softmax(dim=-1) @ v


def fading_attention(q: Tensor, k: Tensor, v: Tensor, rates: Tensor, block: int = 128) -> Tensor:
    """Up to a constant a row the bias is rate * j, which rides along in extra dimensions.

    j counts from the start of each block of queries, so rounding does not grow with the length.
    """
    if products_are_faster(q, k):
        return product_attention(q, k, v, -rates[:, None, None] * _distances(q, k))
    keys = k.shape[2]
    reach, attend = keys, _attend_block
    if keys <= 2 * block or not q.is_cpu:  # a GPU would have to stop for the host to read the reach
        block *= 2
    else:
        reach = _reach(q, k, rates, 1 / math.sqrt(q.shape[-1]))
    if not q.is_cpu and keys > 4 * block and torch.is_grad_enabled():
        attend = _attend_block_twice
    start, outputs = keys - q.shape[2], []
    for queries in q.split(block, dim=2):
        first, end = max(start - reach, 0), start + queries.shape[2]
        outputs.append(attend(queries, k[:, :, first:end], v[:, :, first:end], rates))
        start = end
    return torch.cat(outputs, dim=2)


def _attend_block(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> Tensor:
    size, scale = q.shape[-1], 1 / math.sqrt(q.shape[-1])
    offsets = torch.arange(q.shape[2] - k.shape[2], q.shape[2], device=q.device)
    bias = _in_parts(rates[:, None] * offsets / scale, k.dtype).expand(len(k), -1, -1, -1)
    q, k, v = F.pad(q, (0, _EXTRA), value=1.0), torch.cat([k, bias], dim=-1), F.pad(v, (0, _EXTRA))
    return causal_attention(q, k, v, scale)[..., :size]


def _attend_block_twice(q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> Tensor:
    """Again in the backward pass. A kept copy of all earlier keys for each block would take
    quadratic memory."""
    from torch.utils.checkpoint import checkpoint

    return checkpoint(_attend_block, q, k, v, rates, use_reentrant=False, preserve_rng_state=False)


def _distances(q: Tensor, k: Tensor) -> Tensor:
    positions = torch.arange(k.shape[2], device=q.device)
    return positions[-q.shape[2] :, None] - positions


def _in_parts(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """`bias` as a sum of three numbers of `dtype`, since one half-precision number is too
    coarse."""
    rest = bias.clamp(-60_000, 60_000) if dtype == torch.float16 else bias
    parts = []
    for _ in range(3):
        parts.append(rest.to(dtype))
        rest = (rest - parts[-1]).detach()
    return F.pad(torch.stack(parts, dim=-1), (0, _EXTRA - len(parts)))


@torch.no_grad()
def _reach(q: Tensor, k: Tensor, rates: Tensor, scale: float) -> int:
    """The distance past which no key can matter, whatever it holds."""
    longest_query, longest_key = (x.float().norm(dim=-1).amax(dim=(0, 2)) for x in (q, k))
    reach = (2 * scale * longest_query * longest_key + _NEGLIGIBLE) / rates
    return math.ceil(reach.nan_to_num(math.inf).max().clamp(max=k.shape[2]).item())
