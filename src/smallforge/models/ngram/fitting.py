"""Fits an `NgramHead`: its counts to the training text, and its gate to text that is set aside.

Neither the network nor the counts have seen that text, so the gate learns how far each is to be
trusted on new text, however well they have memorised the rest.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.adamw import adamw

from smallforge.data.batching.batches import Examples
from smallforge.data.batching.texts import first_tokens, texts_of
from smallforge.data.batching.windows import Windows
from smallforge.models.ngram import counts, neural_cache
from smallforge.models.ngram.head import NgramHead, log_shares, signs_of_counts, signs_of_network
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import log

MOST_COUNTED_TOKENS = 16_000_000
_GATE_BATCH, _GATE_EPOCHS, _GATE_LR = 2048, 16, 0.03
_FEWEST_GATE_STEPS = 60
_evidence: WeakKeyDictionary[NgramHead, tuple[Tensor, Tensor]] = WeakKeyDictionary()
"""What the counts say of the text set aside, which stays the same throughout a run."""


def set_aside(train: Examples) -> list[Tensor]:
    return [row for text in texts_of(train) for row in text.set_aside()]


def gate_tokens(train: Examples) -> int:
    """How many tokens the gate is fitted on before each evaluation."""
    return sum(len(row) for row in set_aside(train))


def prepare_ngram_model(model: nn.Module, train: Examples, accelerator: Accelerator) -> None:
    """Count the text before the first step. Counts from a base or a checkpoint are kept."""
    if not isinstance(head := model.head, NgramHead):
        return
    if head.order > 1 and head.counts[0] == counts.NO_KEY:
        _fill_table(head, texts_of(train))
        log.info(
            "The n-gram model stores the commonest runs of up to %d tokens of your text, which "
            "can be read out of it. To leave it out, pass --no-ngram-model.",
            head.order,
        )
    if rows := [row.to(accelerator.device) for row in set_aside(train)]:
        _evidence[head] = _count_evidence(head, rows)


def _fill_table(head: NgramHead, texts: list[Windows]) -> None:
    ids = first_tokens(texts, MOST_COUNTED_TOKENS)
    keys = count_ngrams(torch.from_numpy(ids.astype(np.int32)), head.order, len(head.counts))
    head.counts[: len(keys)] = torch.from_numpy(keys)


def count_ngrams(ids: Tensor, order: int, rows: int) -> NDArray[np.int64]:
    """The sorted keys of the `rows` most frequent n-grams. Among equals the shorter win."""
    kept, hashes = [np.zeros(0, np.int64)], torch.zeros(len(ids), dtype=torch.int64)
    mask = 2**counts.CODE_BITS - 1
    for length in range(1, min(order, len(ids))):
        hashes = hashes[1:]  # those of the contexts before ids[length:]
        keys = np.empty(len(hashes), np.int64)
        for at in range(0, len(hashes), 2**16):  # pieces that fit the processor's cache
            span = slice(at, min(at + 2**16, len(hashes)))
            hashes[span] = counts.extended(hashes[span], ids[span].long())
            following = ids[length:][span].long() << counts.CODE_BITS
            keys[span] = (counts.context_key(hashes[span]) | following).numpy()
        keys.sort()
        firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        codes = np.log2(np.diff(firsts), dtype=np.float32) * counts.CODES_PER_DOUBLING
        found = np.concatenate([kept.pop(), keys[firsts[:-1]] | codes.round().astype(np.int64)])
        if len(found) > rows:
            found = found[np.argsort(mask - (found & mask).astype(np.uint8), kind="stable")[:rows]]
        kept.append(found)
    return np.sort(kept[0])


def fit_gate(model: Any, train: Examples, accelerator: Accelerator) -> dict[str, float]:
    """Fit the gate anew to a `LanguageModel` that is in evaluation mode.

    Returns the loss of the network alone on the text that was set aside.
    """
    head = model.head
    rows = [row.to(accelerator.device) for row in set_aside(train)]
    if not isinstance(head, NgramHead) or not rows:
        return {}
    signs, network, cache_signs, cached = [], [], [], []
    with torch.no_grad(), accelerator.autocast():
        head.train()  # so that `features` stops at the hidden states
        for row in rows:
            states = model.features(row[None, :-1]).states[0]
            for some, targets in zip(states.split(256), row[1:, None].split(256), strict=True):
                log_p, p = head.network(some)
                signs.append(signs_of_network(log_p, p))
                network.append(log_p.gather(1, targets))
            for its_signs, log_p in _cache_evidence(head, states, row):
                cache_signs.append(its_signs)
                cached.append(log_p)
        head.eval()
    of_counts, counted = _evidence.get(head) or _count_evidence(head, rows)
    if cached:
        of_counts = neural_cache.with_signs(of_counts, torch.cat(cache_signs))
        counted = torch.cat([counted, torch.cat(cached)], dim=1)
    experts = torch.cat([torch.cat(network), counted], dim=1).cpu()
    if experts.isfinite().all():
        _descend(head, torch.cat([of_counts, torch.cat(signs)], dim=1).cpu(), experts)
    return {"network_loss": -float(experts[:, 0].mean())}


def _cache_evidence(head: NgramHead, states: Tensor, row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """What the gate sees of the neural cache, and the log-probability that it gives the target."""
    directions = neural_cache.directions_of(states, head.exact)
    for start in range(0, len(states) if head.neural_cache else 0, 256):
        end = min(start + 256, len(states))
        found = neural_cache.recall(directions, row, start, end, head.recall)
        right = found.shares * (found.tokens == row[start + 1 : end + 1, None])
        yield found.signs, right.sum(dim=1, keepdim=True).clamp(min=1e-30).log()


def _count_evidence(head: NgramHead, rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """What the gate sees of the counts, and the log-probability that each gives the target."""
    signs, probabilities = [], []
    for row in rows:
        for span, found in head.followers(row[:-1], len(row) - 1):
            targets, columns = row[1:][span], []
            for each in found:
                wanted = targets.repeat_interleave(len(each.totals) // len(targets))
                right = each.weight * (each.token == wanted.index_select(0, each.context))
                sums = torch.zeros_like(each.totals).scatter_add_(0, each.context, right)
                columns.append((sums / each.totals.clamp(min=1e-6)).view(len(targets), -1))
            signs.append(signs_of_counts(found, len(targets)))
            probabilities.append(torch.cat(columns, dim=1))
    return torch.cat(signs), torch.cat(probabilities).clamp(min=1e-30).log()


@torch.enable_grad()
def _descend(head: NgramHead, signs: Tensor, experts: Tensor) -> None:
    start = torch.randn(head.gate_in.shape, generator=torch.Generator().manual_seed(0))
    weights = [start * 0.6 / start.shape[1] ** 0.5, torch.zeros(head.gate_out.shape)]
    weights[1][1:, -1] = -2
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    taken = [torch.zeros(()) for _ in weights]
    parts = max(len(signs) // _GATE_BATCH, 1)
    batches = [(signs[n::parts].contiguous(), experts[n::parts].contiguous()) for n in range(parts)]
    steps = max(_GATE_EPOCHS * parts, _FEWEST_GATE_STEPS)
    for step in range(steps):
        some, theirs = batches[step % parts]
        live = [weight.detach().requires_grad_() for weight in weights]
        loss = -(log_shares(some, *live) + theirs).logsumexp(dim=1).mean()
        grads, decay = list(torch.autograd.grad(loss, live)), min(2 - 2 * step / steps, 1)
        adamw(
            *(weights, grads, means, squares, [], taken),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=_GATE_LR * decay,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
    head.gate_in.copy_(weights[0])
    head.gate_out.copy_(weights[1])
