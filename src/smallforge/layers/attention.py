"""Causal softmax attention, and the reshaping around it."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Before torch 2.13 `is_causal` shows a query some later keys on MPS (pytorch/pytorch#195910).
LEAKING_DEVICES = ("mps",) if torch.__version__ < "2.13" else ()
_LONGEST_SENTENCE = 256


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, time, width) to (batch, heads, time, head size)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """The queries are the last positions of the keys."""
    if scale is None and products_are_faster(q, k):
        return product_attention(q, k, v, q.new_zeros(q.shape[2], k.shape[2]))
    queries, keys = q.shape[-2], k.shape[-2]
    # With more keys than queries, `is_causal` would align the first query with the first key.
    if queries == keys and q.device.type not in LEAKING_DEVICES:
        return attention(q, k, v, causal=True, scale=scale)
    mask = _visible(queries, keys, q.device) if queries > 1 else None
    return attention(q, k, v, mask, scale=scale)


def sliding_attention(q: Tensor, k: Tensor, v: Tensor, span: int) -> Tensor:
    """Causal attention to the last `span` keys, the query's own included."""
    end, outputs = k.shape[2] - q.shape[2], []
    if k.shape[2] <= span:
        return causal_attention(q, k, v)
    for some in q.split(span, dim=2):
        start, end = max(end - span + 1, 0), end + some.shape[2]
        near = _visible(some.shape[2], end - start, q.device)
        near = near.triu(end - start - some.shape[2] - span + 1)
        outputs.append(attention(some, k[:, :, start:end], v[:, :, start:end], near))
    return torch.cat(outputs, dim=2)


def _visible(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def _for_each_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)


def products_are_faster(q: Tensor, k: Tensor) -> bool:
    """A CPU multiplies bfloat16 fast, and its fused kernel does not. Long rows need that kernel's
    small memory."""
    return k.is_cpu and k.dtype == torch.bfloat16 and 64 < q.shape[2] <= k.shape[2] <= 512


def product_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, block: int = 128) -> Tensor:
    """Causal attention as plain products, with `bias` (..., queries, keys) added to the scores.

    Each block of queries leaves out the keys after it.
    """
    queries, keys = q.shape[2], k.shape[2]
    bias = bias.to(v.dtype).masked_fill(~_visible(queries, keys, q.device), -torch.inf)
    if queries <= block:
        return _by_products(q, k, v, bias)
    end, outputs = keys - queries, []
    for some, their_bias in zip(q.split(block, dim=2), bias.split(block, dim=-2), strict=True):
        end += some.shape[2]
        outputs.append(_by_products(some, k[:, :, :end], v[:, :, :end], their_bias[..., :end]))
    return torch.cat(outputs, dim=2)


def _by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """The heads that share their keys are stacked as more queries, so that no key is repeated."""
    (batch, heads, queries, size), groups, keys = q.shape, k.shape[1], k.shape[2]
    stacked = (batch * groups, heads // groups * queries)
    if bias.ndim > 2 or heads > groups:
        bias = bias.expand(batch, heads, queries, keys).reshape(*stacked, keys)
    q, k = q.reshape(*stacked, size), k.flatten(0, 1)
    shares = torch.baddbmm(bias, q, k.mT, alpha=size**-0.5).softmax(dim=-1)
    return (shares @ v.flatten(0, 1)).view(batch, heads, queries, -1)


def sentence_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """With `bias` added to the scores, or else causal. On rows as short as sentences, plain
    products train about twice as fast as a CPU's fused kernel."""
    if bias is not None and bias.dtype == torch.bool:  # a mask, the released form of `bias`
        return attention(q, k, v, bias)
    if not (v.is_cpu and v.requires_grad and k.shape[2] <= _LONGEST_SENTENCE):
        return causal_attention(q, k, v) if bias is None else attention(q, k, v, bias)
    if bias is None:
        return product_attention(q, k, v, q.new_zeros(q.shape[2], k.shape[2]))
    return _by_products(q, k, v, bias.to(v.dtype))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    if q.shape[1] != k.shape[1] and q.shape[2] > 1 and not q.is_cpu:
        # The only fused kernel for float32 or an older card takes no grouped queries, and torch
        # would fall back to one that keeps every score.
        k, v = _for_each_head(q, k, v)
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
