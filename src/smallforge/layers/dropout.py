"""Dropout that is cheap on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """torch's CPU kernel draws a number for each unit, on one core. This gets four from a draw."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p) or not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        bits = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        kept = bits.view(torch.int16)[: input.numel()].view(input.shape) >= dropped - 2**15
        return input * kept * (2**16 / (2**16 - dropped))
