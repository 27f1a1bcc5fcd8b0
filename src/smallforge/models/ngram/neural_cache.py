"""A cache that looks tokens up by the network's hidden state (Grave et al., 2017).

The n-gram cache offers a name again only after the very same words. This one offers it wherever
the network is in a similar state, such as whenever it expects a name.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = 12
"""Multiplies the cosine between two states."""


class Recalled(NamedTuple):
    """What some positions make of the earlier positions within their reach."""

    tokens: Tensor
    """(earlier): the token that followed each of those."""
    shares: Tensor
    """(positions, earlier). A row adds up to 1, or to 0 at the start of a text."""
    signs: Tensor
    """(positions, 3), for the gate: whether any position is within reach, how similar the nearest
    is, and how much of the row it takes."""


def directions_of(states: Tensor, dtype: torch.dtype) -> Tensor:
    return F.normalize(states.to(dtype), dim=-1)


def recall(directions: Tensor, text: Tensor, start: int, end: int, reach: int) -> Recalled:
    """For the positions from `start` to `end` of a text, whose states have those `directions`."""
    first = max(start - reach, 0)
    positions = torch.arange(first, end, device=text.device)
    seen = torch.ones(end - start, end - first, dtype=torch.bool, device=text.device)
    seen = seen.tril_(start - first - 1).triu_(start - first - reach)
    cosines = (directions[start:end] @ directions[first:end].T).to(directions.dtype)
    scores = cosines.mul_(_SHARPNESS).masked_fill_(~seen, -1e4)
    known = (positions[start - first :] > 0).to(scores.dtype)
    shares = scores.softmax(dim=1).mul_(known[:, None])
    nearest = scores.amax(dim=1) / _SHARPNESS * known
    signs = torch.stack([known, 4 * nearest - 3, shares.amax(dim=1)], dim=1)
    # The last position has no follower yet, and no position looks at it.
    return Recalled(text[(positions + 1).clamp(max=len(text) - 1)], shares, signs)


def with_signs(of_counts: Tensor, signs: Tensor) -> Tensor:
    """The signs of the n-gram experts, with the neural cache as one more expert."""
    return torch.cat([of_counts.unflatten(1, (3, -1)), signs[..., None]], dim=2).flatten(1)
