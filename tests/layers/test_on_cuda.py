"""The routes that only a GPU takes, against the references in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from smallforge.layers.attention import causal_attention
from smallforge.layers.cross_entropy import compiled_prediction_sums, linear_cross_entropy
from smallforge.layers.fading_attention import fading_attention, written_out_attention
from smallforge.layers.matrix_memory import chunked_memory, recurrent_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TOLERANCES = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def normal(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device="cuda") for shape in shapes]


def relative_errors(function, reference, inputs, dtype):
    """Of the output and of each input's gradient."""
    results = []
    for call, precision in ((function, torch.float32), (reference, torch.float64)):
        leaves = [x.to(precision).requires_grad_() for x in map(torch.clone, inputs)]
        with torch.autocast("cuda", dtype, enabled=call is function and dtype != torch.float32):
            output = call(*leaves)
        weights = torch.arange(output.numel(), device="cuda").cos().view_as(output)
        results.append([output, *torch.autograd.grad((output * weights).sum(), leaves)])
    return [((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True)]


def kernels_of_a_t4():
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def added_bytes(function, *inputs):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*(x.requires_grad_() for x in inputs)).sum().backward()
    return torch.cuda.max_memory_allocated() - before


@each_dtype
def test_grouped_queries_attend_as_torchs_do(dtype):
    errors = relative_errors(
        lambda *qkv: causal_attention(*(x.to(dtype) for x in qkv)),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        normal((2, 8, 300, 16), *[(2, 2, 300, 16)] * 2),
        dtype,
    )
    assert max(errors) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_grouped_queries_keep_no_scores_without_the_flash_kernel(dtype):
    inputs = [x.to(dtype) for x in normal((1, 8, 4096, 16), *[(1, 4, 4096, 16)] * 2)]
    with kernels_of_a_t4():
        assert added_bytes(causal_attention, *inputs) < 8 * 4096**2 / 2


@each_dtype
@pytest.mark.parametrize("length", [200, 700, 1500])
def test_fading_attention_equals_the_written_out_bias(length, dtype):
    *errors, of_rates = relative_errors(
        lambda q, k, v, rates: fading_attention(q.to(dtype), k.to(dtype), v.to(dtype), rates),
        written_out_attention,
        [*normal(*[(4, 3, length, 64)] * 3), torch.tensor([0.01, 0.1, 0.8], device="cuda")],
        dtype,
    )
    assert max(errors) < TOLERANCES[dtype]
    assert of_rates < 10 * TOLERANCES[dtype]


def test_fading_attention_takes_memory_in_proportion_to_the_length():
    short, long = (
        added_bytes(fading_attention, *normal(*[(2, 4, length, 64)] * 3, (4,)))
        for length in (2048, 8192)
    )
    assert long < 5 * short


@each_dtype
def test_chunked_memory_equals_the_recurrence(dtype):
    errors = relative_errors(
        lambda q, k, v, gates: chunked_memory(q, k, v, gates + 3, None)[0],
        lambda q, k, v, gates: recurrent_memory(q, k, v, gates + 3, None)[0],
        normal(*[(2, 1100, 16)] * 3, (2, 1100)),
        dtype,
    )
    assert max(errors) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("compiled", [False, True])
def test_cross_entropy_over_an_odd_vocabulary_equals_torchs(compiled, smoothing, dtype):
    states, weight = normal((512, 32), (1001, 32))
    targets = torch.arange(512, device="cuda") * 2 % 1001
    errors = relative_errors(
        lambda x, w: linear_cross_entropy(x, w, targets, smoothing, rows=256, compiled=compiled)[0],
        lambda x, w: F.cross_entropy(x @ w.T, targets, reduction="sum", label_smoothing=smoothing),
        [states, weight / 4],
        dtype,
    )
    assert max(errors) < TOLERANCES[dtype]


def test_the_compiled_accuracy_and_entropy_equal_torchs():
    states, weight = normal((512, 32), (1001, 32))
    logits = states.double() @ weight.double().T
    targets = torch.cat([logits[:100].argmax(dim=1), logits[100:].argmin(dim=1)])
    sums = compiled_prediction_sums(states, weight, targets)
    entropy = torch.distributions.Categorical(logits=logits).entropy().sum()
    assert sums["accuracy"] == 100
    assert sums["entropy"].item() == pytest.approx(entropy.item(), rel=2e-3)
