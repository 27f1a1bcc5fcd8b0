from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from smallforge.layers import attention, cross_entropy
from smallforge.layers.attention import causal_attention, product_attention, sentence_attention
from smallforge.layers.cross_entropy import compiled_prediction_sums, linear_cross_entropy
from smallforge.layers.dropout import Dropout
from smallforge.layers.fading_attention import fading_attention, written_out_attention
from smallforge.layers.feedforward import convolved_linear, projection, squared_relu
from smallforge.layers.matrix_memory import chunked_memory, recurrent_memory
from smallforge.layers.rotary import rotary_frequencies, rotate, rotation


def randoms(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(outputs, inputs):
    total = sum((output * torch.linspace(-1, 1, output.shape[-1])).sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(total, inputs)]


@given(
    st.integers(1, 40),
    st.integers(1, 16),
    st.sampled_from([-60.0, -8.0, 0.0, 8.0, 60.0]),
    st.sampled_from([1, 30]),
    st.booleans(),
)
def test_chunked_memory_equals_the_recurrence(length, chunk, offset, spread, starts_empty):
    *inputs, memory = randoms(*[(2, length, 6)] * 3, (2, length), (2, 6, 6))
    arguments = (*inputs[:3], inputs[3] * spread + offset, None if starts_empty else memory)
    inputs += [] if starts_empty else [memory]
    expected = with_gradients(recurrent_memory(*arguments), inputs[:3] + inputs[4:])
    found = with_gradients(chunked_memory(*arguments, chunk=chunk), inputs[:3] + inputs[4:])
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("offset", [-12, 0, 12])
def test_the_gradient_of_the_gates_equals_that_of_the_recurrence(offset):
    inputs = randoms(*[(2, 21, 6)] * 3, (2, 21), dtype=torch.float64)
    expected = with_gradients(recurrent_memory(*inputs[:3], inputs[3] + offset, None), inputs)
    assert_close(
        with_gradients(chunked_memory(*inputs[:3], inputs[3] + offset, None, chunk=8), inputs),
        expected,
    )


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.0, 0.05, 3.0]))
def test_fading_attention_equals_the_written_out_bias(queries, earlier, lowest):
    q, k, v = randoms((2, 2, queries, 8), *[(2, 2, queries + earlier - 1, 8)] * 2)
    inputs = [q, k, v, torch.tensor([lowest, 2.0], requires_grad=True)]
    expected = with_gradients([written_out_attention(*inputs)], inputs)
    assert_close(
        with_gradients([fading_attention(*inputs, block=8)], inputs), expected, atol=3e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-6), (torch.float16, 2**-9)]
)
@pytest.mark.parametrize("rates", [(0.8, 3.0), (0.001, 0.8)])
@torch.no_grad()
def test_fading_attention_holds_at_length_4096(dtype, tolerance, rates):
    q, k, v = (x.to(dtype) for x in randoms(*[(1, 2, 4096, 16)] * 3))
    rates = torch.tensor(rates)
    # The reference takes the queries in pieces, because its whole matrix would need gigabytes.
    pieces = (
        (q[:, :, end - 128 : end], k[:, :, :end], v[:, :, :end], rates)
        for end in range(128, 4097, 128)
    )
    expected = torch.cat([written_out_attention(*(x.double() for x in p)) for p in pieces], dim=2)
    assert (fading_attention(q, k, v, rates) - expected).abs().max() < tolerance


@given(st.integers(1, 30), st.integers(0, 20), st.integers(1, 12), st.sampled_from([1, 2, 4]))
def test_attention_by_products_equals_torchs(queries, earlier, block, kv_heads):
    keys = queries + earlier
    inputs = q, k, v, bias = randoms(
        (2, 4, queries, 8), *[(2, kv_heads, keys, 8)] * 2, (4, queries, keys)
    )
    mask = bias + torch.full((queries, keys), -torch.inf).triu(earlier + 1)
    expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    assert_close(
        with_gradients([product_attention(*inputs, block)], inputs),
        with_gradients([expected], inputs),
    )


@pytest.mark.parametrize("length", [64, 200, 512, 600])
@pytest.mark.parametrize("rates", [None, (0.01, 3.0)])
def test_attention_in_bfloat16_is_close_on_either_route(length, rates):
    inputs = [x.bfloat16() for x in randoms(*[(1, 2, length, 16)] * 3)]
    expected = written_out_attention(
        *(x.float() for x in inputs), torch.tensor(rates or (0.0, 0.0))
    )
    found = fading_attention(*inputs, torch.tensor(rates)) if rates else causal_attention(*inputs)
    assert (found - expected).abs().max() < 2**-5


@given(st.integers(1, 30), st.integers(1, 12), st.sampled_from([0.0, 0.1]))
def test_chunked_cross_entropy_equals_torchs(count, rows, smoothing):
    inputs = states, weight, offsets = randoms((count, 5), (11, 5), (2, 5))
    targets = torch.randint(11, (count,))
    moved = torch.tensor([3, 9])
    logits = states @ weight.index_add(0, moved, offsets).T
    expected = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    total, plain = linear_cross_entropy(states, weight, targets, smoothing, (moved, offsets), rows)
    assert_close(plain, F.cross_entropy(logits, targets, reduction="sum"))
    assert_close(
        with_gradients([total[None]], inputs),
        with_gradients([expected[None]], inputs),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("sureness", [0, 1, 3])
@pytest.mark.parametrize("count", [1, 64, 150])
def test_cross_entropy_in_bfloat16_loses_little_beyond_its_logits(count, sureness, smoothing):
    """At a sureness of 3 a target's probability rounds to 1, and its gradient must not vanish."""
    noise, weight = randoms((count, 64), (1000, 64))
    weight, targets = F.normalize(weight).detach(), torch.randint(1000, (count,))
    states = noise.detach() / 4 + 5 * sureness * weight[targets]
    inputs = states, weight = [x.bfloat16().float().requires_grad_() for x in (states, weight)]
    logits = (states @ weight.T).double()
    logits = logits + (logits.bfloat16() - logits).detach()
    expected = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    with torch.autocast("cpu", torch.bfloat16):
        total, plain = linear_cross_entropy(states, weight, targets, smoothing, rows=64)
    assert plain == pytest.approx(F.cross_entropy(logits, targets, reduction="sum").item(), 0.01)
    found, wanted = (with_gradients([loss[None]], inputs) for loss in (total, expected))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_padding_that_a_gpu_adds_to_the_vocabulary_changes_nothing(
    compiled, smoothing, monkeypatch
):
    monkeypatch.setattr(cross_entropy, "_aligned", lambda matrix: F.pad(matrix, (0, 0, 0, 5)))
    monkeypatch.setattr(cross_entropy, "_compiled", lambda function: function)
    inputs = states, weight = randoms((30, 5), (3, 5))
    logits, targets = states @ weight.T, torch.arange(30) % 3
    expected = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    total, _ = linear_cross_entropy(states, weight, targets, smoothing, rows=8, compiled=compiled)
    assert_close(with_gradients([total[None]], inputs), with_gradients([expected[None]], inputs))
    sums = compiled_prediction_sums(states, weight, targets)
    assert sums["accuracy"] == (logits.argmax(dim=1) == targets).sum()
    assert_close(sums["entropy"], torch.distributions.Categorical(logits=logits).entropy().sum())


def test_attention_stays_causal_where_torchs_flag_leaks(monkeypatch):
    inputs, fused = randoms(*[(1, 2, 9, 8)] * 3), F.scaled_dot_product_attention
    expected = fused(*inputs, is_causal=True)
    monkeypatch.setattr(attention, "LEAKING_DEVICES", ("cpu",))
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *qkv, is_causal, **rest: fused(*qkv, **rest)
    )
    assert_close(causal_attention(*inputs), expected)


@pytest.mark.parametrize("length", [300, 1100])
def test_off_the_cpu_fading_attention_reads_nothing_back(length, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    q, rates = (torch.empty(s, device="meta", requires_grad=True) for s in ((1, 2, length, 8), 2))
    fading_attention(q, q, q, rates).sum().backward()  # meta tensors have no values to read
    assert rates.grad.shape == (2,)


@pytest.mark.parametrize("start", [0, 7, 10**8])
def test_rotary_scores_depend_on_distance_alone(start):
    q, k = randoms((5, 8), (5, 8))
    here, there = (rotation(rotary_frequencies(8), at, 5) for at in (3, start))
    assert_close(
        rotate(q, here) @ rotate(k, here).T,
        rotate(q, there) @ rotate(k, there).T,
        atol=1e-4,
        rtol=0,
    )
    assert not torch.allclose(rotate(q, here) @ rotate(k, here).T, q @ k.T, atol=1e-2)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    found = Dropout(0.3)(torch.ones(50_001, 4))
    assert (found == 0).float().mean(dim=0).tolist() == pytest.approx([0.3] * 4, abs=0.01)
    assert found.max().item() == pytest.approx(1 / 0.7, abs=1e-4)


def test_a_projection_of_one_token_equals_the_plain_product():
    layer, [x] = projection(256, 512), randoms((1, 1, 256))
    torch.set_num_threads(2)
    found = layer(x)
    torch.set_num_threads(1)
    assert_close(found, x @ layer.weight.T)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 30))
def test_a_convolved_projection_equals_the_plain_product(length, width, outputs):
    inputs = randoms((2, length, width), (outputs, width))
    assert_close(
        with_gradients([convolved_linear(*inputs)], inputs),
        with_gradients([F.linear(*inputs)], inputs),
    )


def test_the_squared_relu_and_its_gradient_equal_torchs():
    x = torch.linspace(-2, 2, 9, requires_grad=True)
    ours, theirs = squared_relu(x), F.relu(x) ** 2
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y, x, x + 3) for y in (ours, theirs)))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_a_sentence_matches_the_fused_kernel(causal):
    q, k, v = inputs = [torch.randn(2, 3, 7, 4, requires_grad=True) for _ in range(3)]
    bias = None if causal else torch.randn(2, 1, 7, 7).index_fill(3, torch.tensor(6), -torch.inf)
    ours = sentence_attention(q, k, v, bias)
    theirs = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal)
    found = [(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in (ours, theirs)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
