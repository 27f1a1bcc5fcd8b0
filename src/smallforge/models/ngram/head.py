"""A head that blends the network's prediction with n-gram counts, through a small gate.

The network trains alone. The counts and the gate are buffers, which `fitting.py` sets.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.cache import State, extend
from ...layers.feedforward import Projection
from .counts import NO_KEY, Followers, NgramCache, contexts_of, in_table
from .neural_cache import directions_of, recall, with_signs

RECALLED_LENGTHS = 3
NGRAM_MODEL_TENSORS = ("head.counts", "head.gate_")
"""How the names of a model's tensors begin that are fitted from the data and not trained."""
_GATE_WIDTH = 32
_POSITIONS_AT_ONCE = 256


class NgramHead(Projection):
    """In training it is a plain head. Otherwise `blend` gives logits, which it passes through.

    The gate shares each prediction out among experts: the network, the training text's counts
    for each length of context, the n-gram cache for each of three lengths, and the neural cache.
    """

    counts: Tensor
    gate_in: Tensor
    gate_out: Tensor

    def __init__(
        self,
        width: int,
        vocab_size: int,
        order: int,
        rows: int,
        recall: int,
        recall_order: int,
        neural_cache: bool = False,
    ) -> None:
        super().__init__(width, vocab_size, bias=False)
        torch.nn.init.zeros_(self.weight)
        self.order, self.recall, self.recall_order = max(order, 1), recall, recall_order
        self.neural_cache = neural_cache and recall > 0
        counters = self.order - 1 + RECALLED_LENGTHS * (recall > 0) + self.neural_cache
        self.register_buffer("counts", torch.full((rows if order > 1 else 0,), NO_KEY))
        # The last column of each is its bias. Until it is fitted the gate all but ignores counts.
        self.register_buffer("gate_in", torch.zeros(_GATE_WIDTH, 3 * counters + 3))
        self.register_buffer("gate_out", torch.zeros(1 + counters, _GATE_WIDTH + 1))
        self.gate_out[1:, -1] = -5

    @property
    def exact(self) -> torch.dtype:
        """Half precision cannot add up counts."""
        return torch.promote_types(self.weight.dtype, torch.float32)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if self.training else input

    def blend(self, states: Tensor, ids: Tensor, state: State | None) -> Tensor:
        """Log-probabilities (batch, time, vocabulary)."""
        texts = extend(state, "ids", ids[..., None])[..., 0]
        blended = states.new_empty(*ids.shape, self.out_features, dtype=self.exact)
        first = texts.shape[1] - ids.shape[1]
        if self.neural_cache:
            directions = extend(state, "directions", directions_of(states, self.exact))
        for row, text in enumerate(texts):
            for span, found in self.followers(text, ids.shape[1]):
                log_p, p = self.network(states[row, span])
                signs = signs_of_counts(found, len(p))
                if self.neural_cache:
                    start, end = first + span.start, first + span.stop
                    recalled = recall(directions[row], text, start, end, self.recall)
                    signs = with_signs(signs, recalled.signs)
                signs = torch.cat([signs, signs_of_network(log_p, p)], dim=1)
                shares = log_shares(signs, self.gate_in, self.gate_out).exp()
                p = p * shares[:, :1]
                if self.neural_cache:
                    tokens = recalled.tokens.expand_as(recalled.shares)
                    p.scatter_add_(1, tokens, recalled.shares * shares[:, -1:])
                    shares = shares[:, :-1]
                widths = [len(each.totals) // len(p) for each in found]
                for each, share in zip(found, shares[:, 1:].split(widths, dim=1), strict=True):
                    scale = share.flatten() / each.totals.clamp(min=1e-6)
                    starts = torch.arange(len(scale), device=p.device) // share.shape[1] * len(p.T)
                    places = starts.index_select(0, each.context).add_(each.token)
                    added = scale.index_select(0, each.context) * each.weight
                    p.view(-1).scatter_add_(0, places, added)
                blended[row, span] = p.clamp_(min=1e-30).log_()
        return blended

    def network(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The network's own log-probabilities and probabilities."""
        log_p = F.linear(states, self.weight).log_softmax(dim=1, dtype=self.exact)
        return log_p, log_p.exp()

    def followers(self, text: Tensor, last: int) -> Iterator[tuple[slice, list[Followers]]]:
        """The followers in the counts and the cache, for a few `last` positions at a time."""
        contexts, first = (
            contexts_of(text, max(self.order - 1, self.recall_order)),
            len(text) - last,
        )
        cached = contexts[self.recall_order - RECALLED_LENGTHS : self.recall_order + 1]
        cache = NgramCache(text, cached, self.recall, self.exact) if self.recall else None
        for at in range(first, len(text), _POSITIONS_AT_ONCE):
            end = min(at + _POSITIONS_AT_ONCE, len(text))
            found = []
            if self.order > 1:
                counted = contexts[1 : self.order, at:end].T.flatten()
                found.append(in_table(self.counts, counted, self.exact))
            if cache:
                found.append(cache.at(torch.arange(at, end, device=text.device)))
            yield slice(at - first, end - first), found


def signs_of_counts(found: list[Followers], positions: int) -> Tensor:
    """For each n-gram expert: whether it knows the context, how well, and how it branches."""
    totals = torch.cat([each.totals.view(positions, -1) for each in found], dim=1)
    distinct = torch.cat([each.distinct.view(positions, -1) for each in found], dim=1)
    return torch.cat([totals.sign(), totals.log1p() / 3, distinct.log1p() / 3], dim=1)


def signs_of_network(log_p: Tensor, p: Tensor) -> Tensor:
    """How sure the network is."""
    entropy = -torch.linalg.vecdot(p, log_p)
    return torch.stack([entropy / 3 - 1, log_p.amax(dim=1) / 2 + 1], dim=1)


def log_shares(signs: Tensor, gate_in: Tensor, gate_out: Tensor) -> Tensor:
    """The experts' log-shares (positions, experts). One that lacks the context gets no share."""
    gate_in, gate_out = gate_in.to(signs.dtype), gate_out.to(signs.dtype)
    with torch.autocast(signs.device.type, enabled=False):
        hidden = F.linear(signs, gate_in[:, :-1], gate_in[:, -1]).relu()
        scores = F.linear(hidden, gate_out[:, :-1], gate_out[:, -1])
    unknown = F.pad(1 - signs[:, : len(gate_out) - 1], (1, 0))
    return (scores - 1e4 * unknown).log_softmax(dim=1)
