"""Causal softmax attention, and the reshaping around it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, time, width) to (batch, heads, time, head size)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Fused attention in which the queries are the last positions of the keys."""
    queries, keys = q.shape[-2], k.shape[-2]
    mask = None
    if 1 < queries < keys:  # `is_causal` would align the first query with the first key
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return attention(q, k, v, mask, causal=bool(queries == keys), scale=scale)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    # The CPU kernel's backward pass is several times slower in half precision than in float32.
    dtype = torch.promote_types(v.dtype, torch.float32) if v.device.type == "cpu" else v.dtype
    with torch.autocast(v.device.type, enabled=False):
        return F.scaled_dot_product_attention(
            q.to(dtype),
            k.to(dtype),
            v.to(dtype),
            attn_mask=mask.to(dtype) if mask is not None and mask.is_floating_point() else mask,
            is_causal=causal,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        ).to(v.dtype)
