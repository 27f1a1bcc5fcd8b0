"""The RMSNorm of Llama and its relatives, with half the passes over memory while it is frozen."""

from typing import Any

import torch
from torch import Tensor, nn

from smallforge.layers.autocast import product_dtype

_FAMILIES = ("Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
"""Their norms compute the same function. Gemma's, for one, adds 1 to its weight."""


class LeanNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = original.weight, original.variance_epsilon
        self.train(original.training)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():
            return torch.rms_norm(x.float(), x.shape[-1:], self.weight, self.variance_epsilon)
        out: Tensor = _FrozenRMSNorm.apply(x.float(), self.weight, self.variance_epsilon)
        # Up to three projections read it, and each would make a cast of its own.
        return out.to(product_dtype(out))


class _FrozenRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1]
        factor = mean_square.add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, factor = ctx.saved_tensors
        grad = grad * weight
        along = (grad * x).mean(dim=-1, keepdim=True) * factor.square()
        return grad.addcmul_(x, along, value=-1).mul_(factor), None, None


def replace_frozen_norms(module: nn.Module) -> None:
    names = [f"{family}RMSNorm" for family in _FAMILIES]
    layer: Any
    for name, layer in list(module.named_modules()):
        if type(layer).__name__ in names and not layer.weight.requires_grad:
            module.set_submodule(name, LeanNorm(layer))
