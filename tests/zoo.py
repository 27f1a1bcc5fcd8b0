"""Small models for `check`: sound ones that look suspicious, and ones that see the future."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 24


class Net(nn.Module):
    """An embedding, a mixer along time, and a head."""

    def __init__(self, vocab_size, kind):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.before = nn.Linear(WIDTH, WIDTH)
        self.mixer = (SOUND | LEAKING | FLAWED)[kind]()
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, ids):
        x = self.before(self.embedding(ids))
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
