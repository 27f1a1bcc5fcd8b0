"""Rotary positions."""

import math

import torch
from torch import Tensor

from .renamed import renamed

Rotation = tuple[Tensor, Tensor]
"""Cosines and signed sines, each (..., time, size)."""


def rotary_frequencies(size: int, device: torch.device | None = None, base: float = 1e4) -> Tensor:
    return base ** -(torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


def rotation(frequencies: Tensor, start: int, length: int) -> Rotation:
    """The rotation of each position from `start` on, for `frequencies` (..., size / 2)."""
    positions = torch.arange(length, device=frequencies.device, dtype=torch.float32)
    angles = positions[:, None] * frequencies[..., None, :]
    if start:
        # Far into a text float32 no longer resolves an angle, and MPS has no float64.
        exact = (frequencies.cpu() if frequencies.is_mps else frequencies).double()
        turned = (exact * start % math.tau).float()
        angles = angles + turned.to(angles.device)[..., None, :]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


@renamed(turn="rope")
def rotate(x: Tensor, rope: Rotation) -> Tensor:
    """Turn each pair (i, i + size / 2) of `x` (..., time, size)."""
    cos, sin = rope
    x = x.contiguous() if x.is_cpu else x  # or each pass runs in loops as short as one head
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))
