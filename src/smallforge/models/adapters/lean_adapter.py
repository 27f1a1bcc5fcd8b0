"""A LoRA layer that makes fewer passes over memory, which on a CPU cost as much as its products."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear
from torch import Tensor

from smallforge.layers.autocast import product_dtype


class LeanAdapter(Linear):
    """peft's own casts, scales and adds in separate passes, both forward and backward. Here the
    adapter's products are added straight into those of the frozen layer."""

    def forward(self, x: Tensor, *more: Any, **options: Any) -> Tensor:
        base: Any = self.base_layer
        dtype = base.weight.dtype
        if not x.is_cpu or dtype != product_dtype(x) or torch.compiler.is_compiling():
            return super().forward(x, *more, **options)
        rows, dropout = x.reshape(-1, x.shape[-1]).to(dtype), self.lora_dropout["default"]
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        drops = self.training and isinstance(dropout, torch.nn.Dropout)
        out: Tensor = _AdaptedLinear.apply(
            rows,
            dropout(rows) if drops else None,
            base.weight,
            None if base.bias is None else base.bias.to(dtype),
            down.to(dtype),
            up.to(dtype),
            self.scaling["default"],
        )
        return out.view(*x.shape[:-1], -1)


class _AdaptedLinear(torch.autograd.Function):
    """`x @ weight.T + bias + scale * dropped @ down.T @ up.T`, where `weight` is frozen. Without
    dropout, `dropped` is None and stands for `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        read = x if dropped is None else dropped
        narrow = (read @ down.T).mul_(scale)
        ctx.save_for_backward(read, weight, down, up, narrow)
        ctx.scale, ctx.drops = scale, dropped is not None
        return F.linear(x, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        read, weight, down, up, narrow = ctx.saved_tensors
        of_narrow = (grad @ up).mul_(ctx.scale)
        of_x = grad @ weight if ctx.needs_input_grad[0] else None
        of_dropped = of_narrow @ down if ctx.needs_input_grad[1] else None
        if of_x is not None and not ctx.drops:
            of_x.addmm_(of_narrow, down)
        of_bias = grad.sum(dim=0) if ctx.needs_input_grad[3] else None
        # A CPU multiplies faster with the rank as the rows of the result than as its columns.
        return of_x, of_dropped, None, of_bias, of_narrow.T @ read, (narrow.T @ grad).T, None
