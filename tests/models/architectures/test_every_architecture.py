"""Every registered architecture is held to these, with random weights."""

import pytest
import torch
import torch.nn.functional as F
from helpers import random_model, takes_ngram_embeddings
from torch.testing import assert_close

from smallforge.config.settings import OptimizerSettings
from smallforge.layers.cache import Cache
from smallforge.models.architectures.registry import ARCHITECTURES
from smallforge.runs.tensors import load_into, read_tensors, weights_of, write_tensors
from smallforge.training.optim.optimizer import Optimizer

SWITCHES = {
    "tmt": ["mesh", "temporal_decay", "two_streams", "early_exit", "memory_anchors", "local"],
    "lumia": ["rpw", "gpp", "vcr"],
}
WITH_TABLES = [name for name in ARCHITECTURES if takes_ngram_embeddings(name)]
VARIANTS = [
    *((name, {}) for name in ARCHITECTURES),
    *((name, {"ngram_order": 4, "ngram_rows": 64}) for name in WITH_TABLES),
    *((name, {switch: 0}) for name, switches in SWITCHES.items() for switch in switches),
    *((name, {"recall": 16}) for name in ("cozet", "ripple", "tmt", "lumia")),
    *((name, {"recall": 32, "context": 8}) for name in ("gpt", "llama")),
    ("tmt", {"layers": 4, "exit_threshold": 0.3}),
    ("llama", {"heads": 4, "kv_heads": 2, "qk_norm": False}),
    ("gpt", {"attention_gate": True, "embedding_skips": True, "context": 8, "read_length": 64}),
    ("gpt", {"recall": 64, "neural_cache": True}),
    ("ripple", {"learned_positions": True}),
    ("cozet", {"heads": 4, "kv_heads": 2, "tie_embeddings": True}),
]


@pytest.fixture(params=VARIANTS, ids=lambda variant: "-".join([variant[0], *variant[1]]))
def model(request):
    return random_model(request.param[0], **request.param[1])


@pytest.fixture
def ids():
    return torch.randint(1, 23, (3, 40), generator=torch.Generator().manual_seed(1))


def cache_for(model, rows):
    return model.read(torch.tensor([[5, 6, 7, 0]] * rows)) if model.translates else Cache()


def logits_of(model, ids, cache=None):
    return model.head(model.features(ids, cache or cache_for(model, len(ids))).states)


@pytest.mark.parametrize("training", [False, True])
def test_no_position_sees_a_later_token_or_the_length(model, ids, training):
    whole = logits_of(model.train(training), ids)
    for cut in (1, 13, 39):
        changed = torch.cat([ids[:, :cut], ids[:, cut:] % 22 + 1], dim=1)
        assert_close(logits_of(model, changed)[:, :cut], whole[:, :cut], atol=1e-4, rtol=0)
        assert_close(logits_of(model, ids[:, :cut]), whole[:, :cut], atol=1e-4, rtol=0)


def test_no_row_sees_another(model, ids):
    assert_close(logits_of(model, ids[1:2]), logits_of(model, ids)[1:2], atol=1e-4, rtol=0)


def test_cached_decoding_equals_the_forward_pass(model, ids):
    cache = cache_for(model, len(ids))
    pieces = [logits_of(model, piece, cache) for piece in ids.split([1, 9, 1, 1, 28], dim=1)]
    assert_close(torch.cat(pieces, dim=1), logits_of(model, ids), atol=1e-4, rtol=0)


def loss_of(model, ids):
    features = model.features(ids[:, :-1], cache_for(model, len(ids)) if model.translates else None)
    loss = F.cross_entropy(model.head(features.states).float().flatten(0, 1), ids[:, 1:].flatten())
    if hasattr(model, "members"):  # each learns alone
        return loss, sum(loss_of(member, ids)[1] for member in model.members.values())
    return loss, loss if features.aux_loss is None else loss + features.aux_loss


@pytest.mark.parametrize("bf16", [False, True])
def test_every_parameter_gets_a_finite_gradient(model, ids, bf16):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        logits_of(model, ids)
        _, total = loss_of(model.train(), ids)
    total.backward()
    for name, weight in model.named_parameters():
        assert weight.grad.isfinite().all(), name
        assert weight.grad.any(), name


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_overfits_one_batch(name, ids):
    model = random_model(name, spread=0).train()
    optimizer = Optimizer(model, OptimizerSettings(lr=0.02), 23, torch.float32)
    for step in range(80):
        loss, total = loss_of(model, ids[:1])
        total.backward()
        optimizer.step(1 - step / 100, 0)
        optimizer.zero_grad()
    assert loss < 0.1


def test_it_saves_and_loads_to_the_same_logits(model, ids, tmp_path):
    write_tensors(tmp_path / "weights", weights_of(model))
    other = type(model)(model.config).eval()
    load_into(weights_of(other), read_tensors(tmp_path / "weights")[0], "the file")
    assert logits_of(other, ids).equal(logits_of(model, ids))
