import copy

import pytest
import torch
from helpers import LANGUAGE_MODELS, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from smallforge.config.settings import OptimizerSettings
from smallforge.training.optimizer import Optimizer, orthogonalise
from smallforge.training.schedule import Schedule, warmup_steps


@pytest.mark.parametrize(("name", "tolerance"), [("adamw", 1e-6), ("muon", 1e-3)])
def test_updates_match_those_of_torch(name, tolerance):
    torch.manual_seed(0)
    ours = nn.Linear(16, 24, bias=False)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours, OptimizerSettings(name=name, lr=0.01), 999, torch.float32)
    if name == "adamw":
        peer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1)
    else:
        peer = torch.optim.Muon(theirs.parameters(), 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(4, 24, 16):
        ours.weight.grad, theirs.weight.grad = gradient.clone(), gradient.clone()
        optimizer.step(1, 1)
        peer.step()
    assert_close(ours.weight, theirs.weight, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(8, 8), (64, 16), (16, 64)])
def test_singular_values_end_near_one(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalise(torch.randn(3, *shape), torch.float32))
    assert 0.6 < values.min() < values.max() < 1.25


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_only_matrices_and_embeddings_decay(name):
    model = random_model(name)
    before = copy.deepcopy(model.state_dict())
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    Optimizer(model, OptimizerSettings(lr=0.1), 23, torch.float32).step(1, 1)
    for key, weight in model.named_parameters():
        decays = key.endswith(".weight") and weight.ndim == 2 and "blend" not in key
        assert weight.equal(before[key]) != decays, key


def test_sparse_and_dense_tables_update_alike():
    models = [random_model("gpt", ngram_order=3, ngram_rows=50) for _ in range(2)]
    models[0].embedding.ngrams.sparse = True
    for model in models:
        optimizer = Optimizer(model, OptimizerSettings(), 23, torch.float32)
        for start in range(3):
            model(torch.arange(start, start + 20)[None] % 9).logits.square().mean().backward()
            optimizer.scale_gradients(1 / optimizer.gradient_norm().item())
            optimizer.step(0, 1)
            optimizer.zero_grad()
    assert_close(*(model.embedding.ngrams.weight for model in models))


def test_the_rate_starts_above_zero_and_stays_at_its_floor():
    settings, schedule = OptimizerSettings(schedule="cosine", final_lr_ratio=0.1), Schedule(10)
    factors = [schedule.factor(settings, step, step / 110) for step in range(130)]
    assert [factors[n] for n in (0, 9, 10, 60, 110, 129)] == pytest.approx(
        [0.1, 1, 1, 0.55, 0.1, 0.1]
    )


def test_the_shorter_warmup_holds():
    settings = OptimizerSettings(warmup_steps=2000, warmup_ratio=0.1)
    assert [warmup_steps(settings, steps) for steps in (3900, 10**6)] == [390, 2000]


@given(st.integers(5, 60), st.integers(1, 400))
def test_the_table_is_emptied_about_once_a_pass_and_its_last_stretch_is_whole(per_pass, steps):
    schedule = Schedule(0)
    starts = [n for n in range(steps) if schedule.begins_stretch(n / steps, steps / per_pass)]
    lengths = [end - start for start, end in zip(starts, [*starts[1:], steps], strict=True)]
    assert max(lengths) <= 1.02 * per_pass + 1
    assert len(lengths) == 1 or lengths[-1] == per_pass


@pytest.mark.parametrize("rank", [1, 4, 16])
def test_iterating_on_the_gram_matrix_equals_the_plain_iteration(rank):
    torch.manual_seed(0)
    matrices = torch.randn(2, 16, rank) @ torch.randn(2, rank, 64)
    expected = orthogonalise(matrices, torch.float64).float()
    assert_close(orthogonalise(matrices, torch.float32), expected, atol=5e-3, rtol=0)
