"""Projections, and the feed-forward networks built from them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Projection(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.numel() > self.in_features or not input.is_cpu or self.weight.numel() < 2**17:
            return F.linear(input, self.weight)
        # One token, as in decoding. The CPU's matrix-vector kernel leaves all cores but one idle,
        # and a batch of slices of the matrix does not.
        parts = math.gcd(self.out_features, torch.get_num_threads())
        slices = self.weight.view(parts, -1, self.in_features)
        product = torch.bmm(slices, input.reshape(1, -1).T.expand(parts, -1, -1))
        return product.view(*input.shape[:-1], -1)


def projection(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    """A linear map without bias. One that starts at zero lets its block start as the identity."""
    layer = Projection(inputs, outputs, bias=False)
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
