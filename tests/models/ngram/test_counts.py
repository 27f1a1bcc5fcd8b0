"""The counting head against dictionaries of counts, and the other aids of a time budget."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from smallforge.data.batching.windows import Remainder
from smallforge.layers.attention import sliding_attention
from smallforge.layers.sampled_softmax import sampled_cross_entropy, sampling_probabilities
from smallforge.models.ngram.counts import CODE_BITS, TOKEN_BITS
from smallforge.models.ngram.fitting import count_ngrams
from smallforge.models.ngram.head import NgramHead

TEXTS = st.lists(st.integers(0, 4), min_size=1, max_size=60)


def head_that_trusts(expert, counted=(), order=0, recall=0):
    head = NgramHead(4, 5, order, 1000, recall, 3).eval()
    if counted:
        keys = count_ngrams(torch.tensor(counted), order, 1000)
        head.counts[: len(keys)] = torch.from_numpy(keys)
    head.gate_out[:, -1] = -50
    head.gate_out[0, -1], head.gate_out[expert, -1] = 0, 50
    return head


@torch.no_grad()
def predictions(head, text):
    return head.blend(torch.zeros(1, len(text), 4), torch.tensor([text]), None)[0].exp()


def by_hand(counted, context):
    """Discounted counts, or else the network's even guess."""
    followers = defaultdict(Counter)
    for at in range(len(context), len(counted)):
        followers[tuple(counted[at - len(context) : at])][counted[at]] += 1
    seen = followers[tuple(context)]
    weights = torch.tensor([max(seen[token] - 0.7, 0.0) if seen else 1.0 for token in range(5)])
    return weights / weights.sum()


@given(TEXTS, TEXTS, st.integers(1, 3))
def test_the_table_gives_the_discounted_counts_of_the_training_text(counted, text, length):
    found = predictions(head_that_trusts(length, counted, order=4), text)
    for end in range(length, len(text) + 1):
        # Counts are stored to within 4.4%.
        assert_close(found[end - 1], by_hand(counted, text[end - length : end]), atol=0.04, rtol=0)


@given(TEXTS, st.integers(1, 2))
def test_recall_gives_the_discounted_counts_of_the_text_so_far(text, length):
    found = predictions(head_that_trusts(1 + length, recall=64), text)
    for end in range(length, len(text) + 1):
        assert_close(found[end - 1], by_hand(text[:end], text[end - length : end]))


def test_recall_forgets_what_is_past_its_reach():
    text = [1, 2, *[0] * 10, 1]
    near, far = (predictions(head_that_trusts(2, recall=n), text)[-1, 2] for n in (12, 11))
    assert (float(near), float(far)) == pytest.approx((1, 0.2))


@given(TEXTS, TEXTS)
def test_any_gate_gives_probabilities_that_add_up_to_one(counted, text):
    torch.manual_seed(0)
    head = head_that_trusts(0, counted, order=4, recall=8)
    head.gate_in.normal_(), head.gate_out.normal_(std=0.2)
    assert_close(predictions(head, text).sum(dim=1), torch.ones(len(text)))


def test_a_full_table_keeps_the_commonest_ngrams():
    keys = count_ngrams(torch.tensor([1, 2, 1, 2, 3, 1, 2, 4, 0, 3, 1]), order=2, rows=2)
    assert sorted((keys >> CODE_BITS) % 2**TOKEN_BITS) == [1, 2]  # of (3, 1) and (1, 2)


@given(st.integers(2, 20_000), st.integers(1, 3000))
def test_a_token_is_either_set_aside_or_trained_on(length, piece):
    rest = Remainder(np.arange(length), piece)
    kept = rest[:]
    assert np.array_equal(np.sort(np.concatenate([kept, *rest.pieces()])), np.arange(length))
    assert len(kept) >= 0.9 * length


@pytest.mark.parametrize("queries", [1, 5, 23])
def test_sliding_attention_equals_a_banded_mask(queries):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 23, 8)
    gap = torch.arange(23)[:, None] - torch.arange(23)
    expected = F.scaled_dot_product_attention(q, k, v, (gap >= 0) & (gap < 6))
    assert_close(sliding_attention(q[:, :, -queries:], k, v, 6), expected[:, :, -queries:])


def test_a_sample_of_every_token_gives_the_full_loss_and_gradients():
    torch.manual_seed(0)
    inputs = torch.randn(9, 4, requires_grad=True), torch.randn(30, 4, requires_grad=True)
    targets = torch.randint(30, (9,))
    expected = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
    total, plain = sampled_cross_entropy(*inputs, targets, torch.ones(30, dtype=torch.float64))
    assert_close((total, plain), (expected, expected))
    assert_close(torch.autograd.grad(total, inputs), torch.autograd.grad(expected, inputs))


def test_a_target_is_left_out_of_the_sample_only_where_it_was_drawn():
    torch.manual_seed(0)
    states, weight, targets = torch.randn(6, 4), torch.randn(6, 4), torch.arange(6)
    chances = torch.tensor([1, 1e-9, 1, 1, 1e-9, 1e-9], dtype=torch.float64)
    logits = F.linear(states, weight)
    counted = (chances == 1) | torch.eye(6, dtype=torch.bool)
    expected = F.cross_entropy(logits.masked_fill(~counted, -1e9), targets, reduction="sum")
    assert_close(sampled_cross_entropy(states, weight, targets, chances)[1], expected)


def test_a_sampled_softmax_learns_the_true_frequencies():
    torch.manual_seed(0)
    truth = F.normalize(1 / torch.arange(1.0, 201), p=1, dim=0)
    weight, chances = (
        torch.zeros(200, 1, requires_grad=True),
        sampling_probabilities(1e4 * truth, 40),
    )
    for _ in range(400):
        targets = torch.multinomial(truth, 256, replacement=True)
        total, _ = sampled_cross_entropy(torch.ones(256, 1), weight, targets, chances)
        weight.data -= 0.03 * torch.autograd.grad(total, weight)[0]
    rare = weight.detach()[:, 0].softmax(dim=0)[100:].sum()
    assert float(rare) == pytest.approx(float(truth[100:].sum()), rel=0.15)


@given(TEXTS, st.integers(1, 2), st.integers(2, 64))
def test_counting_the_followers_of_a_frequent_context_equals_listing_them(text, length, reach):
    head = head_that_trusts(1 + length, recall=reach)
    listed = predictions(head, text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("smallforge.models.ngram.counts._MOST_LISTED", 0)
        assert_close(predictions(head, text), listed)
