import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from smallforge.config.settings import LoraSettings
from smallforge.models.adapters.lean_adapter import LeanAdapter
from smallforge.models.adapters.lora import add_adapters
from smallforge.models.huggingface.lean_norm import LeanNorm, replace_frozen_norms
from smallforge.models.huggingface.packing import FAMILIES, Packing
from smallforge.models.huggingface.pretrained import Pretrained


def tiny(family, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 4}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "vocab_size": 23}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = AutoConfig.for_model(family, initializer_range=0.3, **sizes | ids | options)
    return Pretrained(AutoModelForCausalLM.from_config(config), 0.0).train()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=6))
def test_each_distinct_beginning_is_one_packed_token(rows):
    ids = torch.tensor([row + [1] * (5 - len(row)) for row in rows])
    packing = Packing.of(ids, torch.tensor([[t == len(r) - 1 for t in range(5)] for r in rows]))
    packed = [ids[at // 5, : at % 5 + 1].tolist() for at in packing.origins.tolist()]
    assert len(packed) == len({tuple(row[: t + 1]) for row in rows for t in range(len(row))})
    for row, places in zip(rows, packing.places.tolist(), strict=True):
        assert all(packed[places[t]] == row[: t + 1] for t in range(len(row)))


@pytest.mark.parametrize(
    ("family", "options", "tokens"),
    [
        *((family, {}, 4 + 5 + 1 + 3) for family in FAMILIES),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 4 + 5 + 1 + 3),
        ("mistral", {"sliding_window": 3}, 3 * 9),
    ],
)
def test_packed_rows_get_the_gradient_of_the_librarys_padded_ones(family, options, tokens):
    model, read, gradients = tiny(family, **options), [], []
    ids = torch.tensor([[1, 2, 3, 4, *rest] for rest in ([5] * 5, [6] * 5, [5, 5, 7, 8, 9])])
    scored = torch.arange(9) < torch.tensor([[9], [5], [9]])
    model.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0]))
    for logits in (model.head(model.features(ids, None, scored).states), model.core(ids).logits):
        loss = logits[scored].square().mean()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert read[0].numel() == tokens
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "dropout", "tolerance"),
    [(torch.bfloat16, 0, 0.1), (torch.float32, 0, 1e-5), (torch.float32, 0.3, 1e-5)],
)
def test_the_lean_adapter_learns_what_pefts_does(dtype, dropout, tolerance):
    model, ids, gradients = tiny("llama", attention_bias=True), torch.randint(23, (1, 9)), []
    settings, cpu = LoraSettings(enabled=True, rank=4, dropout=dropout), torch.device("cpu")
    add_adapters(model.core, settings, 23, cpu, [], range(0), dtype)
    model.train()
    for name, weight in model.named_parameters():
        if "lora_B" in name or name.endswith("bias"):
            weight.data.normal_(std=0.05)
    plain = copy.deepcopy(model.core)
    lean = [layer for layer in plain.modules() if isinstance(layer, LeanAdapter)]
    for layer in lean:
        layer.__class__ = LeanAdapter.__base__
    for each in (model, plain):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            each(ids).logits.float().square().mean().backward()
        gradients.append(
            torch.cat([w.grad.flatten() for w in each.parameters() if w.requires_grad])
        )
    assert len(lean) == 14
    assert (gradients[0] - gradients[1]).norm() < tolerance * gradients[1].norm()


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3"])
def test_a_lean_norm_gives_the_output_and_gradient_of_the_librarys(family):
    stock = tiny(family).core.requires_grad_(False)
    stock.model.norm.weight.normal_()
    replace_frozen_norms(lean := copy.deepcopy(stock))
    x, weights = torch.randn(2, 5, 16, requires_grad=True), torch.randn(2, 5, 16)
    outputs = [each.model.norm(x) for each in (lean, stock)]
    assert isinstance(lean.model.norm, LeanNorm)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, weights) for out in outputs))
