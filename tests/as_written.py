"""One small network, behind the constructors and `forward`s that people write."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


class Plain(nn.Module):
    def __init__(self, vocab_size, width=16, positions=64):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(positions, width)
        self.dropout, self.norm = nn.Dropout(0.1), nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def states(self, ids):
        x = self.dropout(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])))
        return self.norm(x.cumsum(1))

    def forward(self, ids):
        return self.head(self.states(ids))


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.reshape(-1), label_smoothing=0.5)


@dataclass
class OptimizerConfig:
    lr: float = 1e-3


@dataclass
class LastOnlyConfig:
    vocab_size: int = 50304
    block_size: int = 64
    width: int = 8


class LastOnly(Plain):
    def __init__(self, config):
        super().__init__(config.vocab_size, config.width, config.block_size)
        self.config = config

    def forward(self, idx, targets=None):
        if targets is None:
            return self.head(self.states(idx)[:, [-1]]), None
        logits = super().forward(idx)
        return logits, loss_of(logits, targets.view(idx.shape))


@dataclass
class Shape:
    width: int
    n_vocab: int


class LossFirst(Plain):
    def __init__(self, shape: Shape | None):
        super().__init__(shape.n_vocab, shape.width)

    def forward(self, ids, labels):
        logits = super().forward(ids)
        return loss_of(logits[:, :-1], labels[:, 1:]), logits.repeat(1, 1, 2), logits


class InADict(Plain):
    def __init__(self, *, num_tokens, width):
        super().__init__(num_tokens, width)

    def forward(self, ids, attention_mask):
        return {"hidden_states": self.states(ids), "scores": super().forward(ids * attention_mask)}


class Flattened(Plain):
    class Config:
        vocab_size, width = None, 8

    def __init__(self, config):
        super().__init__(config.vocab_size, config.width)

    def forward(self, ids, y):
        logits = super().forward(ids).flatten(0, 1)
        return logits, F.cross_entropy(logits, y.view(-1))


class Shifting(Plain):
    def forward(self, ids):
        logits = super().forward(ids[:, :-1])
        return {"loss": loss_of(logits, ids[:, 1:]), "logits": logits}


def factory(n_vocab, width):
    return Plain(n_vocab, width)


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width


class Wrapper(Plain):
    def __init__(self, num_tokens, max_seq_len, layers: Stack):
        super().__init__(num_tokens, layers.width, max_seq_len)


class OnlyLoss(LastOnly):
    def forward(self, ids):
        return loss_of(Plain.forward(self, ids[:, :-1]), ids[:, 1:])


class NextToken(Plain):
    def forward(self, ids):
        return self.head(self.states(ids)[:, -1])


class ChannelsFirst(Plain):
    def forward(self, ids):
        return super().forward(ids).mT


class NoHead(Plain):
    def forward(self, ids):
        return self.states(ids)


class WantsMask(nn.Module):
    def __init__(self, vocab_size, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, ids, mask):
        x = self.tokens(ids)
        return self.head(self.attention(x, x, x, attn_mask=mask)[0])


class OnVectors(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rnn = nn.GRU(width, width, batch_first=True)

    def forward(self, x):
        return self.rnn(x)
