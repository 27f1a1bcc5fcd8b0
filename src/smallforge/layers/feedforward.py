"""Projections, and the feed-forward networks built from them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Projection(nn.Linear):
    """`F.linear`, by a faster route where a CPU has one."""

    convolves = False
    """Whether large float32 products go through `convolved_linear`. Set from outside."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and self.weight.numel() >= 2**17 and not torch.compiler.is_compiling():
            rows = input.numel() // self.in_features
            if rows == 1:
                return sliced_linear(input, self.weight)
            full = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            # Each new shape costs oneDNN milliseconds, so ragged batches are left out.
            large = rows % 256 == 0 and rows * self.weight.numel() >= 2**28
            if full and large and self.convolves:
                return convolved_linear(input, self.weight)
        return F.linear(input, self.weight)


def sliced_linear(x: Tensor, weight: Tensor) -> Tensor:
    """One token, as in decoding. The CPU's matrix-vector kernel leaves all cores but one idle, and
    a batch of slices of the matrix does not."""
    parts = math.gcd(len(weight), torch.get_num_threads())
    slices = weight.view(parts, -1, weight.shape[1])
    return torch.bmm(slices, x.reshape(1, -1).T.expand(parts, -1, -1)).view(*x.shape[:-1], -1)


def convolved_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A 1 x 1 convolution, which torch gives to oneDNN. It gives a float32 product to MKL."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) < len(weight):  # the filter is repacked on every call, so it is the smaller one
        return convolved_linear(weight, rows).T.contiguous().view(*x.shape[:-1], -1)
    image = rows[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None]).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def projection(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    """A linear map without bias. One that starts at zero lets its block start as the identity."""
    layer = Projection(inputs, outputs, bias=False)
    if zero:
        nn.init.zeros_(layer.weight)
    return layer


class _SquaredReLU(torch.autograd.Function):
    """`F.relu(x) ** 2`, whose backward pass takes two sweeps where autograd's takes four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(active := x.relu())
        return active * active

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        scaled: Tensor = grad * ctx.saved_tensors[0]
        return scaled.add_(scaled)


def squared_relu(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return (active := x.relu()) * active
    squared: Tensor = _SquaredReLU.apply(x)
    return squared


class SquaredReLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = projection(width, hidden)
        self.down = projection(hidden, width, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(squared_relu(self.up(x)))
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
