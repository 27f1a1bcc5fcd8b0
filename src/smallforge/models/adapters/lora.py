"""LoRA and QLoRA on any model, through `peft` and `bitsandbytes`."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smallforge.config.settings import LoraSettings
from smallforge.layers.feedforward import Projection
from smallforge.models.adapters.token_rows import ADDED, added_rows, train_rows
from smallforge.models.huggingface.hub_kernels import import_bitsandbytes
from smallforge.models.huggingface.lean_norm import replace_frozen_norms
from smallforge.system.errors import InputError, suggestion
from smallforge.system.heap import trim_heap

_PLAIN_LINEARS = ("Conv1D", "FalconLinear")
"""Of `transformers`. Its other subclasses of `nn.Linear` compute something else."""
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""Their fused kernels read the weight of `out_proj`, and so peft refuses to adapt it."""


def vocabulary_layers(core: nn.Module, vocab_size: int) -> dict[str, nn.Embedding | nn.Linear]:
    """The embeddings and heads: the layers with a row for each token."""
    if hasattr(core, "get_input_embeddings"):
        ends = [core.get_input_embeddings(), core.get_output_embeddings()]  # type: ignore[operator]
        return {
            name: layer for name, layer in core.named_modules() if any(layer is e for e in ends)
        }
    fitting = {
        name: layer
        for name, layer in core.named_modules()
        if isinstance(layer, nn.Embedding | nn.Linear) and len(layer.weight) == vocab_size
    }
    if hasattr(core, "sizes"):  # a built-in model, whose hidden sizes may equal the vocabulary's
        return {name: layer for name, layer in fitting.items() if name.endswith(("tokens", "head"))}
    return fitting


def non_text_layers(core: Any) -> list[str]:
    """The layers outside the language model, if `core` also reads images or sound."""
    config = getattr(core, "config", None)
    if not getattr(config, "text_config", None) or getattr(config, "is_encoder_decoder", False):
        return []
    text = set(core.get_decoder().modules())
    return [name for name, layer in core.named_modules() if layer not in text]


def _is_linear(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, Projection) or type(layer).__name__ in _PLAIN_LINEARS


def _is_mamba(core: nn.Module) -> bool:
    return getattr(getattr(core, "config", None), "model_type", None) in _MAMBAS


def add_adapters(
    core: nn.Module,
    settings: LoraSettings,
    vocab_size: int,
    device: torch.device,
    in_full: Collection[str],
    tokens: Collection[int],
    held: torch.dtype = torch.float32,
    spared: Collection[str] = (),
) -> None:
    """Freeze `core` and adapt it. The tensors `in_full` and the rows of `tokens` still train.

    The frozen linear layers are `held` in that precision. All else becomes float32. The layers
    that `spared` names get no adapter.
    """
    import_bitsandbytes()
    from peft import LoraConfig, inject_adapter_in_model

    from smallforge.models.adapters.lean_adapter import LeanAdapter

    ends = vocabulary_layers(core, vocab_size)
    fresh = [weight for name, weight in core.named_parameters() if name in in_full]
    hidden = [
        name
        for name, layer in core.named_modules()
        if _is_linear(layer) and name not in ends and f"{name}.weight" not in in_full
    ]
    # A Mamba layer of `transformers` never calls `dt_proj`, and multiplies by its weight itself.
    is_huggingface = hasattr(core, "get_input_embeddings")
    bypassed = {name for name in hidden if is_huggingface and name.endswith(".dt_proj")}
    barred = {
        n for n in hidden if n.endswith(".out_proj") or (n in bypassed and not settings.targets)
    }
    usable = [name for name in hidden if not (_is_mamba(core) and name in barred)]
    usable = [name for name in usable if name not in spared]
    targets = _choose_targets(usable, settings.targets)
    for name in hidden:
        how = (
            (False, device, torch.float32)
            if name in bypassed
            else (settings.quantize, device, held)
        )
        core.set_submodule(name, _frozen(core.get_submodule(name), *how))
        trim_heap()  # converting a layer leaves a hole several times its size
    core.is_loaded_in_4bit = settings.quantize  # type: ignore[assignment]
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=targets,
    )
    # peft reads `config` as a `transformers` configuration, which that of a built-in model is not.
    own_config = None if is_huggingface else vars(core).pop("config", None)
    inject_adapter_in_model(config, core)
    for layer in map(core.get_submodule, targets):
        if type(layer.base_layer) in (nn.Linear, _HalfLinear):
            layer.__class__ = LeanAdapter
    if own_config is not None:
        core.config = own_config
    frozen = {id(m.weight) for m in core.modules() if hasattr(m, "was_transposed")}
    for tensor in (*core.parameters(), *core.buffers()):
        if id(tensor) not in frozen and tensor.dtype in (torch.bfloat16, torch.float16):
            tensor.data = tensor.data.float()  # adapters too, which peft makes like their layer
    for weight in fresh:
        weight.requires_grad_()
    if device.type == "cpu":
        replace_frozen_norms(core)
    if tokens:
        train_rows([layer for layer in ends.values() if not layer.weight.requires_grad], tokens)


def _choose_targets(hidden: list[str], endings: list[str]) -> list[str]:
    if not hidden:
        raise InputError("This model has no hidden nn.Linear layer to adapt. Fine-tune it in full.")
    for ending in endings:
        if not any(f".{name}".endswith(f".{ending}") for name in hidden):
            known = {name.rpartition(".")[2] for name in hidden}
            raise InputError(
                f"lora.targets: no adaptable layer is named {ending}. {suggestion(ending, known)}"
            )
    return [n for n in hidden if not endings or f".{n}".endswith(tuple(f".{e}" for e in endings))]


class _HalfLinear(nn.Linear):
    """Holds what autocast would make of a float32 weight on every call, and works without it."""

    def forward(self, x: Tensor) -> Tensor:
        cast = torch.is_autocast_enabled(x.device.type)
        return F.linear(x, self.weight if cast else self.weight.to(x.dtype), self.bias)


def _frozen(layer: Any, quantize: bool, device: torch.device, held: torch.dtype) -> nn.Module:
    """`layer` as an `nn.Linear`, in 4 bits if asked. GPT-2's layers hold their weights
    transposed."""
    transposed = not isinstance(layer, nn.Linear)
    weight = layer.weight.data.T.contiguous() if transposed else layer.weight.data
    outputs, inputs = weight.shape
    new: Any
    # The CPU kernel of bitsandbytes misreads rows that end inside a block, so those stay float32.
    block = next((size for size in (64, 32) if inputs % size == 0), None)
    if quantize and block and outputs > 1:
        from bitsandbytes.nn import Linear4bit, Params4bit

        new = Linear4bit(inputs, outputs, False, torch.float32, False, "nf4", device="meta")
        new.weight = Params4bit(
            weight.float(),
            False,
            blocksize=block,
            compress_statistics=False,
            quant_type="nf4",
            module=new,
        )
        new.support_avx512bf16_for_cpu = False  # it would repack the weights for inference only
        new.bias = layer.bias
        new = new.to(device)
    else:
        new = (nn.Linear if held == torch.float32 else _HalfLinear)(inputs, outputs, False, "meta")
        new.weight, new.bias = nn.Parameter(weight.to(held)), layer.bias
    new.was_transposed = transposed
    return new


def merged_weights(core: nn.Module) -> dict[str, Tensor]:
    """Tensors for the plain model that computes the same, with tied ones under every name.

    A 4-bit layer is merged into its dequantised weights, and is not quantised again.
    """
    merged = {}
    for name, tensor in core.state_dict().items():
        if "lora_" not in name and ".weight." not in name and not name.endswith(ADDED):
            merged[name.replace(".base_layer", "")] = tensor
    layer: Any
    for name, layer in core.named_modules():
        key = f"{name}.weight"
        if hasattr(base := getattr(layer, "base_layer", layer), "was_transposed") and key in merged:
            weight = _dequantised(base.weight)
            weight = weight if base is layer else weight + layer.get_delta_weight("default")
            merged[key] = weight.T if base.was_transposed else weight
        elif found := added_rows(layer):
            merged[key] = merged[key].index_add(0, *found)
    return {name: tensor.detach() for name, tensor in merged.items()}


def _dequantised(weight: Any) -> Tensor:
    if getattr(weight, "quant_state", None) is None:
        return weight.data
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).float()


def count_parameters(core: nn.Module) -> tuple[int, int]:
    """Count all parameters and the trainable ones. A 4-bit weight counts by its shape."""
    sizes = [
        (
            state.shape.numel() if (state := getattr(p, "quant_state", None)) else p.numel(),
            p.requires_grad,
        )
        for p in core.parameters()
    ]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
