"""Which tokens followed a context: in the training text, and earlier in the text being read.

Both are sorted 64-bit keys that begin with a hash of the context, so that a context's followers
are one run of keys, which two binary searches find.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

CODE_BITS, TOKEN_BITS = 8, 18
"""A key of the table is a context, then its follower, then the count on a logarithmic scale."""
CODES_PER_DOUBLING = 8
NO_KEY = 2**63 - 1
_LOW = 2 ** (CODE_BITS + TOKEN_BITS) - 1
_MULTIPLIER = 0x2545F4914F6CDD1D
_DISCOUNT = 0.7
"""Taken from each follower's count, since rare ones recur less often than they were seen."""
_MOST_LISTED = 4096
"""A context that occurs more often than this has its followers counted, and no longer listed."""


def extended(hashes: Tensor | int, tokens: Tensor) -> Tensor:
    """The hashes of contexts that reach one token further back. That of no tokens is 0."""
    mixed = (tokens + 2 + hashes) * _MULTIPLIER
    return (mixed ^ (mixed >> 29)) * _MULTIPLIER


def context_key(hashes: Tensor) -> Tensor:
    return hashes & ~_LOW


def contexts_of(ids: Tensor, longest: int) -> Tensor:
    """The keys (longest + 1, time) of the last 0 to `longest` tokens at each position."""
    padded, hashes = torch.cat([ids.new_full((longest,), -1), ids]), [torch.zeros_like(ids)]
    for back in range(longest):
        hashes.append(extended(hashes[-1], padded[longest - back : len(padded) - back]))
    return context_key(torch.stack(hashes))


class Followers(NamedTuple):
    """An entry for each follower of each of some contexts."""

    context: Tensor
    token: Tensor
    weight: Tensor
    """Its discounted count."""
    totals: Tensor
    """The sum of the weights of each context."""
    distinct: Tensor
    """How many different followers each context has."""


def _runs(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For each index from each start to its end: the number of its run, and the index."""
    sizes = ends - starts
    run = torch.repeat_interleave(sizes)
    index = (ends - sizes.cumsum(0)).index_select(0, run)
    return run, index.add_(torch.arange(len(run), device=run.device))


def _sums(run: Tensor, weight: Tensor, runs: int) -> Tensor:
    return weight.new_zeros(runs).scatter_add_(0, run, weight)


def in_table(table: Tensor, contexts: Tensor, dtype: torch.dtype) -> Followers:
    starts, ends = torch.searchsorted(table, torch.stack([contexts, contexts | _LOW]))
    run, index = _runs(starts, ends)
    keys = table.index_select(0, index)
    weight = (keys & (2**CODE_BITS - 1)).to(dtype).div_(CODES_PER_DOUBLING).exp2_().sub_(_DISCOUNT)
    token = keys.bitwise_and_(_LOW).bitwise_right_shift_(CODE_BITS)
    return Followers(run, token, weight, _sums(run, weight, len(ends)), (ends - starts).to(dtype))


class NgramCache:
    """The n-grams of one text, of which each position sees those that end within `reach` of it."""

    def __init__(self, ids: Tensor, contexts: Tensor, reach: int, dtype: torch.dtype) -> None:
        """`contexts` (lengths + 1, time) have consecutive lengths. The last only tells new
        followers from old."""
        self.contexts, self.reach = contexts[:-1], reach
        keys, order = (contexts | torch.arange(len(ids), device=ids.device)).sort(dim=1)
        repeats = context_key(keys[:, 1:]) == context_key(keys[:, :-1])
        is_new = torch.ones_like(keys).scatter_(1, order[:, 1:], (~repeats).long())
        following = (order[:-1] + 1).clamp(max=len(ids) - 1)  # the last position is never looked up
        self.keys, self.tokens = keys[:-1], ids[following].flatten()
        self.is_new = is_new[1:].gather(1, following).flatten().to(dtype)
        self._longer = order[1:], repeats[1:], following

    def at(self, positions: Tensor) -> Followers:
        """Contexts are numbered by position first, and then by length."""
        contexts = self.contexts[:, positions]
        rows = torch.arange(len(contexts), device=positions.device)[:, None] * self.keys.shape[1]
        starts, ends = (
            (torch.searchsorted(self.keys, contexts | edge) + rows).T.flatten()
            for edge in ((positions - self.reach).clamp(min=0), positions)
        )
        if self.reach > _MOST_LISTED and (ends - starts).max() > _MOST_LISTED:
            origins = (torch.searchsorted(self.keys, contexts) + rows).T.flatten()
            return self._counted(positions.repeat_interleave(len(contexts)), origins, starts, ends)
        run, index = _runs(starts, ends)
        distinct = _sums(run, is_new := self.is_new.index_select(0, index), len(ends))
        totals = (ends - starts) - _DISCOUNT * distinct
        weight = is_new.mul_(-_DISCOUNT).add_(1)
        return Followers(run, self.tokens.index_select(0, index), weight, totals, distinct)

    def _counted(
        self, positions: Tensor, origins: Tensor, starts: Tensor, ends: Tensor
    ) -> Followers:
        """An entry for each different follower, so that the work does not grow with the reach.

        A context's keys begin at `origins`, and those within reach lie from `starts` to `ends`.
        """
        firsts, ngrams, occurrences = self._first_occurrences
        run, number = _runs(*torch.searchsorted(firsts, torch.stack([origins, ends])))
        index, last = firsts[number], positions[run]
        edges = ngrams[number] + torch.stack([(last - self.reach).clamp(min=0), last])
        before, after = torch.searchsorted(occurrences, edges, right=True)
        is_new = (index >= starts[run]).to(self.is_new.dtype)
        distinct = _sums(run, is_new, len(ends))
        weight = (after - before) - _DISCOUNT * is_new
        totals = (ends - starts) - _DISCOUNT * distinct
        return Followers(run, self.tokens[index], weight, totals, distinct)

    @cached_property
    def _first_occurrences(self) -> tuple[Tensor, Tensor, Tensor]:
        """The keys at which a context first has a follower, and the n-gram that the two make.

        An n-gram is a multiple of the text's length. Last come all n-grams, sorted, each plus the
        position at which it ends.
        """
        order, repeats, following = self._longer
        begins = torch.cat([repeats.new_ones(len(repeats), 1), ~repeats], dim=1)
        ngrams = begins.flatten().cumsum(0).view_as(order) * order.shape[1]
        by_position = torch.empty_like(ngrams).scatter_(1, order, ngrams)
        firsts = self.is_new.nonzero()[:, 0]
        return (
            firsts,
            by_position.gather(1, following).flatten()[firsts],
            (ngrams + order).flatten(),
        )
