"""Projections, and the feed-forward networks built from them."""

import torch.nn.functional as F
from torch import Tensor, nn


def projection(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    """A linear map without bias. One that starts at zero lets its block start as the identity."""
    layer = nn.Linear(inputs, outputs, bias=False)
    if zero:
        nn.init.zeros_(layer.weight)
    return layer


class SquaredReLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = projection(width, hidden)
        self.down = projection(hidden, width, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        active = F.relu(self.up(x))
        out: Tensor = self.down(active * active)
        return out


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int, *, zero: bool = True) -> None:
        super().__init__()
        self.up = projection(width, 2 * hidden)
        self.down = projection(hidden, width, zero=zero)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.up(x).chunk(2, dim=-1)
        out: Tensor = self.down(value * F.silu(gate))
        return out
