import copy
from functools import partial

import pytest
import torch
from helpers import LANGUAGE_MODELS, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from smallforge.config.settings import OptimizerSettings
from smallforge.models.parameter_groups import parameter_groups
from smallforge.training.optim.newton_schulz import orthogonalise
from smallforge.training.optim.optimizer import Optimizer
from smallforge.training.optim.schedule import Schedule, warmup_steps


@pytest.mark.parametrize(("name", "tolerance"), [("adamw", 1e-6), ("muon", 2e-4)])
def test_updates_match_those_of_torch(name, tolerance, monkeypatch):
    torch.manual_seed(0)
    ours = nn.Linear(16, 24, bias=False)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours, OptimizerSettings(name=name, lr=0.01), 999, torch.float32)
    if name == "adamw":
        peer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1)
    else:  # the two use other polynomials, so both are run until they converge
        converged = partial(orthogonalise, steps=8)
        monkeypatch.setattr("smallforge.training.optim.optimizer.orthogonalise", converged)
        options = {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 20}
        peer = torch.optim.Muon(
            theirs.parameters(), 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw", **options
        )
    for gradient in torch.randn(4, 24, 16):
        ours.weight.grad, theirs.weight.grad = gradient.clone(), gradient.clone()
        optimizer.step(1, 1)
        peer.step()
    assert_close(ours.weight, theirs.weight, atol=tolerance, rtol=0)


def first_update(model, name, /, **settings):
    optimizer = Optimizer(model, OptimizerSettings(lr=0.01, **settings), 999, torch.float32)
    weight = model.get_parameter(name)
    weight.data.zero_()
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    optimizer.step(1, 1)
    return weight.detach().clone()


def test_embeddings_move_by_their_share_of_the_learning_rate():
    model = nn.ModuleDict({"tokens": nn.Embedding(9, 4)})
    slower = first_update(model, "tokens.weight", embedding_lr_ratio=0.25)
    assert_close(4 * slower, first_update(model, "tokens.weight"))


def test_muon_moves_an_adapter_equally_in_each_of_its_directions():
    model = nn.ModuleDict({"lora_A": nn.Linear(64, 4, bias=False)})
    update = first_update(model, "lora_A.weight", name="adamw", adapters="muon")
    expected = torch.full((4,), 4 * 0.01 * 0.2 * 64**0.5)
    assert_close(torch.linalg.svdvals(update), expected, rtol=0.2, atol=0)
    assert_close(first_update(model, "lora_A.weight").abs(), torch.full((4, 64), 0.01))


@given(
    st.sampled_from([(8, 8), (20, 16), (64, 16), (16, 64), (1, 9)]),
    st.sampled_from([(torch.float32, 0.19), (torch.bfloat16, 0.3)]),
    st.floats(-2, 0),
    st.sampled_from([1e-8, 1.0, 1e6]),
)
def test_singular_values_end_near_one_and_keep_their_vectors(shape, precision, smallest, scale):
    torch.manual_seed(0)
    (dtype, tolerance), (u, _, v) = precision, torch.linalg.svd(torch.randn(3, *shape), False)
    matrices = u * torch.logspace(0, smallest, min(shape)) * scale @ v
    error = orthogonalise(matrices, dtype).float() - u @ v
    assert torch.linalg.matrix_norm(error, 2).max() < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rank", [0, 1, 4])
def test_a_matrix_of_low_rank_does_not_blow_up(rank, dtype):
    torch.manual_seed(0)
    found = orthogonalise(torch.randn(4, 128, rank) @ torch.randn(4, rank, 512), dtype)
    assert torch.linalg.matrix_norm(found.float(), 2).max() <= (1.25 if rank else 0)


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
    starts = [n for n in range(steps) if schedule.resets_table(n / steps, steps / per_pass)]
    lengths = [end - start for start, end in zip(starts, [*starts[1:], steps], strict=True)]
    assert max(lengths) <= 1.02 * per_pass + 1
    assert len(lengths) == 1 or lengths[-1] == per_pass


def test_a_matrix_as_long_as_the_vocabulary_is_not_taken_for_a_head():
    groups = parameter_groups(random_model("translator", vocab_size=64), 64)
    assert set(groups.decayed) == {"embedding.tokens.weight"}
    assert any(name.startswith("decoder.") and len(w) == 64 for name, w in groups.matrices.items())
