"""The neural baseline: a plain transformer in the manner of nanochat (Karpathy, 2025).

Rotary positions, normed queries and keys, a squared ReLU, value embeddings on every other layer,
capped logits, Muon on the matrices and Adam on the rest. It uses nothing from smallforge.
"""

import time
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_SIZE, LOGIT_CAP = 32, 15


@dataclass
class Shape:
    layers: int
    width: int
    batch_size: int
    seq_len: int
    rate: float
    """A multiple of nanochat's rates."""
    weight_decay: float = 0.0


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])  # rms_norm has no fused kernel on a CPU


def linear(inputs: int, outputs: int, zero: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0 if zero else inputs**-0.5)
    return layer


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = linear(width, 3 * width), linear(width, width, zero=True)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width, zero=True)

    def forward(self, x: Tensor, values: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        qk, v = self.qkv(norm(x)).split([2 * x.shape[-1], x.shape[-1]], dim=-1)
        v = v if values is None else v + values.to(v.dtype)
        qk, v = (part.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for part in (qk, v))
        q, k = norm(qk * cos + qk.roll(HEAD_SIZE // 2, -1) * sin).chunk(2, dim=1)
        with torch.autocast("cpu", enabled=False):  # the CPU's kernel is faster in float32
            mixed = F.scaled_dot_product_attention(q, k, v.to(q.dtype), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        active = F.relu(self.up(norm(x)))
        return x + self.down(active * active)


class Transformer(nn.Module):
    def __init__(self, vocab_size: int, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, shape.width)
        self.values = nn.ModuleDict(
            {str(n): nn.Embedding(vocab_size, shape.width) for n in range(shape.layers)[::-2]}
        )
        self.blocks = nn.ModuleList(Block(shape.width) for _ in range(shape.layers))
        self.head = linear(shape.width, vocab_size, zero=True)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target, 0 where it is -100."""
        turns = 1e4 ** -(torch.arange(0, HEAD_SIZE, 2, device=ids.device) / HEAD_SIZE)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * turns
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)
        x = norm(self.tokens(ids))
        for n, block in enumerate(self.blocks):
            x = block(x, self.values[str(n)](ids) if str(n) in self.values else None, cos, sin)
        logits = LOGIT_CAP * self.head(norm(x) / LOGIT_CAP).tanh()
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets)


class Optimizer:
    def __init__(self, model: Transformer, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.matrices = shape, dtype, defaultdict(list)
        for weight in model.blocks.parameters():
            self.matrices[weight.shape].append(weight)
        self.momenta = [torch.zeros_like(torch.stack(same)) for same in self.matrices.values()]
        scale, device = shape.rate * (768 / shape.width) ** 0.5, model.head.weight.device
        lookups = [model.tokens.weight, *model.values.parameters()]
        groups = [
            {"params": weights, "peak": peak * scale, "lr": torch.zeros((), device=device)}
            for weights, peak in ((lookups, 0.2), ([model.head.weight], 0.004))
        ]
        self.adam = torch.optim.Adam(
            groups, betas=(0.8, 0.95), eps=1e-10, fused=True, capturable=device.type == "cuda"
        )

    @torch.no_grad()
    def step(self, factor: Tensor) -> None:
        for group in self.adam.param_groups:
            group["lr"].copy_(group["peak"] * factor)
        self.adam.step()
        self.adam.zero_grad()
        rate = 0.02 * self.shape.rate * factor
        for weights, momentum in zip(self.matrices.values(), self.momenta, strict=True):
            grads = torch.stack([weight.grad for weight in weights])
            updates = self._orthogonal(grads.lerp_(momentum.lerp_(grads, 0.05), 0.95)).float()
            updates *= rate * max(grads.shape[1] / grads.shape[2], 1) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - rate * self.shape.weight_decay).sub_(update).grad = None

    def _orthogonal(self, x: Tensor) -> Tensor:
        if x.shape[1] > x.shape[2]:
            return self._orthogonal(x.mT).mT
        x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(self.dtype)
        for _ in range(5):
            gram = x @ x.mT
            x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x


def rate_factor(progress: Tensor) -> Tensor:
    return torch.minimum((progress + 0.002) / 0.02, (1 - progress) / 0.6).clamp(max=1)


def train(ids: Tensor, vocab_size: int, shape: Shape, seconds: float, bf16: bool) -> Transformer:
    """In shuffled passes over the text."""
    deadline = time.monotonic() + seconds
    model = Transformer(vocab_size, shape)
    optimizer = Optimizer(model, shape, torch.bfloat16 if bf16 else torch.float32)
    length, started = shape.seq_len, time.monotonic()
    while True:
        starts = torch.randperm(len(ids) // length - 2) * length + torch.randint(length, ())
        for some in starts.split(shape.batch_size):
            if (progress := (time.monotonic() - started) / (deadline - started)) >= 1:
                return model
            windows = ids[some[:, None] + torch.arange(length + 1)]
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = model(windows[:, :-1], windows[:, 1:]).mean()
            loss.backward()
            optimizer.step(rate_factor(torch.tensor(progress)))
