"""Small models for `check`: sound ones that look suspicious, and ones that see the future."""

import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 24


class Net(nn.Module):
    """An embedding, a mixer along time, and a head."""

    def __init__(self, vocab_size, kind, noise=None, max_len=None):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.before = nn.Linear(WIDTH, WIDTH)
        self.mixer = (SOUND | LEAKING | FLAWED)[kind]()
        self.noise = NOISES[noise]() if noise else nn.Identity()
        self.head = nn.Linear(WIDTH, vocab_size)
        self.max_len = max_len

    def forward(self, ids):
        x = self.noise(self.before(self.embedding(ids)))
        return self.head(x + self.mixer(x))


class Mixer(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def mixer(function, **makers):
    return lambda: Mixer(function, **{name: make() for name, make in makers.items()})


def linear(outputs=WIDTH):
    return lambda: nn.Linear(WIDTH, outputs)


def zero(*shape):
    return lambda: nn.Parameter(torch.zeros(shape))


def steps(x):
    return torch.arange(1, x.shape[1] + 1)[:, None]


def scores(m, x, ahead=0, fill=-torch.inf):
    return (m.query(x) @ x.mT / WIDTH).masked_fill(steps(x) + ahead < steps(x).T, fill)


def attend(**mask):
    return mixer(lambda m, x: scores(m, x, **mask).softmax(-1) @ x, query=linear())


def nearest(all_scores, allowed, x):
    lowest = all_scores.topk(min(4, x.shape[1])).values[..., -1:]
    own = torch.eye(x.shape[1], dtype=torch.bool)
    return allowed.masked_fill((all_scores < lowest) & ~own, -torch.inf).softmax(-1) @ x


def by_experts(m, x, capacity=None):
    weight, choice = m.router(x).softmax(-1).max(-1)
    out = torch.zeros_like(x)
    for index, expert in enumerate(m.experts):
        chosen = choice == index
        if capacity:
            chosen &= (weight * chosen).argsort(1, descending=True).argsort(1) < capacity
        out[chosen] = F.dropout(expert(x[chosen]), 0.2, m.training) * weight[chosen, None]
    return out


def first_come(m, x, capacity):
    """An expert that is full turns later tokens away."""
    weight, choice = m.router(x).softmax(-1).max(-1)
    chosen = F.one_hot(choice, len(m.experts))
    admitted = chosen * (chosen.cumsum(1) <= capacity) * weight[..., None]
    return sum(expert(x) * admitted[..., [n]] for n, expert in enumerate(m.experts))


def experts_choose(m, x):
    weights = m.router(x).softmax(-1)
    lowest = weights.topk(min(8, x.shape[1]), dim=1).values[:, -1:]
    admitted = weights * (weights >= lowest)
    return sum(expert(x) * admitted[..., [n]] for n, expert in enumerate(m.experts))


def chunked_scan(x, own_total=False, ahead=0, size=16):
    """h[t] = 0.9 h[t - 1] + x[t], by a matrix inside each chunk and a carry between them."""
    chunks = F.pad(x, (0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size))
    at, count = torch.arange(size), torch.arange(chunks.shape[1])
    inside = (0.9 ** (at[:, None] - at)).tril(ahead).to(x.dtype) @ chunks
    distance = (count[:, None] - count - 1).clamp(min=0)
    carried = (0.9 ** (size * distance)).tril(own_total - 1).to(x.dtype) @ inside[:, :, -1]
    scanned = inside + carried[:, :, None] * (0.9 ** (at + 1))[:, None].to(x.dtype)
    return scanned.flatten(1, 2)[:, : x.shape[1]]


def hourglass(x, shift, size=4):
    """Pooled to a quarter of the length, and stretched again."""
    pooled = F.avg_pool1d(F.pad(x.mT, (shift, size)), size)
    return pooled.repeat_interleave(size, -1).mT[:, : x.shape[1]]


def in_chunks(x, shift):
    padded = F.pad(x, (0, 0, 8 * shift, -x.shape[1] % 8))
    return padded.unflatten(1, (-1, 8)).mean(2).repeat_interleave(8, 1)[:, : x.shape[1]]


def fft_convolution(x, size):
    kernel = 0.7 ** steps(x).float()
    product = torch.fft.rfft(x.float(), size, 1) * torch.fft.rfft(kernel, size, 0)
    return torch.fft.irfft(product, size, 1)[:, : x.shape[1]].to(x.dtype)


def with_memory(m, x):
    m.calls += 1
    m.last = x.detach()
    return x.cumsum(1) / steps(x)


EXPERTS = {
    "router": linear(3),
    "experts": lambda: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)),
}
SOUND = {
    "attention": attend(),
    "finite mask": attend(fill=-1e9),
    "dropout": mixer(
        lambda m, x: F.scaled_dot_product_attention(x, x, x, None, 0.3 * m.training, True)
    ),
    "noise": mixer(lambda m, x: x * (1 + m.training * 0.1 * torch.randn_like(x))),
    "gru": mixer(
        lambda m, x: m.rnn(x)[0], rnn=lambda: nn.GRU(WIDTH, WIDTH, 2, batch_first=True, dropout=0.2)
    ),
    "causal convolution": mixer(
        lambda m, x: m.conv(x.mT).mT[:, : x.shape[1]],
        conv=lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=2),
    ),
    "causal fft in float32": mixer(lambda m, x: fft_convolution(x, 2 * x.shape[1])),
    "experts with dropout": mixer(by_experts, **EXPERTS),
    "causal top-k": mixer(lambda m, x: nearest(s := scores(m, x), s, x), query=linear()),
    "earlier chunks": mixer(lambda m, x: in_chunks(x, 1)),
    "positions that end": mixer(
        lambda m, x: m.table(steps(x)[:, 0] - 1), table=lambda: nn.Embedding(32, WIDTH)
    ),
    "state between calls": mixer(with_memory, calls=int),
    "capacity in order of arrival": mixer(lambda m, x: first_come(m, x, 12), **EXPERTS),
    "chunked scan": mixer(lambda m, x: chunked_scan(x)),
    "pooling behind a full shift": mixer(lambda m, x: hourglass(x, 3)),
}
LEAKING = {
    "no mask": attend(ahead=10**6),
    "off by one": attend(ahead=1),
    "soft mask": attend(fill=-14.0),
    "mean over time": mixer(lambda m, x: x.mean(1, keepdim=True).expand_as(x)),
    "max over time": mixer(lambda m, x: x - x.amax(1, keepdim=True)),
    "softmax over time": mixer(lambda m, x: x.softmax(1)),
    "group norm": mixer(lambda m, x: F.group_norm(x.mT, 2).mT),
    "batch norm": mixer(lambda m, x: m.norm(x.mT).mT, norm=lambda: nn.BatchNorm1d(WIDTH)),
    "centred convolution": mixer(
        lambda m, x: m.conv(x.mT).mT, conv=lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
    ),
    "own chunk": mixer(lambda m, x: in_chunks(x, 0)),
    "circular fft": mixer(lambda m, x: fft_convolution(x, x.shape[1])),
    "roll": mixer(lambda m, x: x.roll(1, 1)),
    "both directions": mixer(
        lambda m, x: m.rnn(x)[0],
        rnn=lambda: nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
    ),
    "top-k before the mask": mixer(
        lambda m, x: nearest(scores(m, x, 10**6), scores(m, x), x), query=linear()
    ),
    "expert capacity": mixer(lambda m, x: by_experts(m, x, 100), **EXPERTS),
    "in training only": mixer(lambda m, x: x.flip(1) if m.training else x),
    "in long inputs only": mixer(lambda m, x: x.flip(1) if x.shape[1] > 1024 else x),
    "behind a zero gate": mixer(lambda m, x: m.gate * x.flip(1), gate=zero()),
    "behind a zero matrix": mixer(lambda m, x: x.flip(1) @ m.out, out=zero(WIDTH, WIDTH)),
    "fraction of the length": mixer(lambda m, x: x * steps(x) / x.shape[1]),
    "detached": mixer(lambda m, x: 1e-4 * x.detach().flip(1)),
    "capacity by the length": mixer(lambda m, x: first_come(m, x, x.shape[1] / 3), **EXPERTS),
    "experts choose tokens": mixer(experts_choose, **EXPERTS),
    "scan with its own carry": mixer(lambda m, x: chunked_scan(x, own_total=True)),
    "scan one step ahead": mixer(lambda m, x: chunked_scan(x, ahead=1)),
    "pooling shifted too little": mixer(lambda m, x: hourglass(x, 2)),
    "centred max pooling": mixer(lambda m, x: F.max_pool1d(x.mT, 3, 1, 1).mT),
}
FLAWED = {
    "batch_independence": mixer(lambda m, x: x.mean(0, keepdim=True).expand_as(x)),
    "gradients": mixer(lambda m, x: x, unused=linear()),
    "numerics": mixer(lambda m, x: (x * (w := (0.1 * steps(x)).exp())).cumsum(1) / w.cumsum(0)),
    "overfit": mixer(lambda m, x: -x),
    "round_trip": mixer(
        lambda m, x: x @ m.matrix.to(x.dtype), matrix=lambda: torch.randn(WIDTH, WIDTH) / 5
    ),
}
"""Each fails the check of its name."""


def jitter(draw, **makers):
    return mixer(lambda m, x: x + 0.1 * torch.as_tensor(draw(m, x.shape)).to(x.dtype), **makers)


def entropy(shape):
    return np.frombuffer(os.urandom(shape.numel()), np.uint8).reshape(shape) / 128 - 1


UNSEEDED = torch.Generator()
NOISES = {
    "dropout": mixer(lambda m, x: F.dropout(x, 0.1, training=True)),
    "torch": jitter(lambda m, shape: torch.empty(shape).normal_()),
    "numpy": jitter(lambda m, shape: np.random.standard_normal(shape)),
    "random": mixer(lambda m, x: x * random.choice([0.5, 1.0])),
    "its own generator": jitter(
        lambda m, shape: m.rng.normal(size=shape), rng=np.random.default_rng
    ),
    "a hidden generator": jitter(lambda m, shape: torch.randn(shape, generator=UNSEEDED)),
    "the system's entropy": jitter(lambda m, shape: entropy(shape)),
}
"""In eval mode too."""


class Forgetful(nn.Module):
    """Its decoding state loses the position."""

    def __init__(self, vocab_size):
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(vocab_size, vocab_size),
            nn.Embedding(128, vocab_size),
        )

    def forward(self, ids, state=None):
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1])), state


class Translator(nn.Module):
    """It averages its source, with or without the padding."""

    def __init__(self, src_vocab_size, tgt_vocab_size, pad_idx, masks):
        super().__init__()
        self.source = nn.Embedding(src_vocab_size, WIDTH)
        self.target = nn.Embedding(tgt_vocab_size, WIDTH)
        self.head = nn.Linear(WIDTH, tgt_vocab_size)
        self.ignored = pad_idx if masks else -1

    def forward(self, src, tgt):
        real = (src != self.ignored)[..., None]
        read = (self.source(src) * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
        return self.head(self.target(tgt) + read)
