"""Dropout that is cheap on a CPU, and training without any."""

import re

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

_RATE = re.compile(r"(^|_)(dropout|pdrop|layerdrop)(_(p|prob|rate))?$")


class Dropout(nn.Dropout):
    """torch's CPU kernel draws a number for each unit, on one core. This gets four from a draw."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p) or not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        bits = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        kept = torch.ge(draws, dropped - 2**15, out=input.new_empty(input.shape))
        return input * kept.mul_(2**16 / (2**16 - dropped))


def zero_dropout_rates(model: nn.Module) -> None:
    """Of dropout layers, and of modules that keep a rate to pass to a function, as attention does.

    Evaluation mode would not do, since it also turns off checkpointing and auxiliary losses.
    """
    for module in model.modules():
        if isinstance(module, _DropoutNd):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and _RATE.search(name):
                setattr(module, name, 0.0)
