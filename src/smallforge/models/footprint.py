"""A model's size and the memory that training it needs, without allocating it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from smallforge.config.settings import ModelSettings
from smallforge.layers.cross_entropy import chunk_rows
from smallforge.models.architectures import registry
from smallforge.models.language_model import ModelConfig

BYTES_PER_PARAMETER = 16
"""In float32: the weight, its gradient and two moments of the optimiser."""
_FLOATS_PER_UNIT = 24
"""About how many activations a block keeps for each token and unit of width."""


def parameter_count(build: Callable[[], nn.Module]) -> int:
    with torch.device("meta"):
        model = build()
    return sum(parameter.numel() for parameter in model.parameters())


def parameter_bound(config: ModelConfig) -> int:
    """More than the count. It spares small models the second that the meta device takes to
    start."""
    sizes = {key: value for key, value in vars(config).items() if isinstance(value, int)}
    widest = max(
        sizes.get(key, 0) for key in ("width", "feed_forward", "stream_width", "code_width")
    )
    rows = 3 * config.vocab_size + config.context + config.ngram_order * config.ngram_rows
    rows += (config.layers + sizes.get("decoder_layers", 0)) * 20 * widest
    return config.width * rows * sizes.get("members", 1)


def activation_bytes(config: ModelConfig, tokens: int, *, checkpointing: bool = False) -> int:
    """An estimate for one micro-batch of `tokens`."""
    blocks = config.layers + getattr(config, "decoder_layers", 0)
    per_unit = blocks + _FLOATS_PER_UNIT if checkpointing else blocks * _FLOATS_PER_UNIT
    logits = 2 * min(tokens, chunk_rows(config.vocab_size, torch.device("cpu"))) * config.vocab_size
    return 4 * (tokens * config.width * per_unit * getattr(config, "members", 1) + logits)


def guessed_activation_bytes(model: nn.Module, tokens: int, vocab_size: int) -> int:
    """For a model of unknown shape, from what goes into and out of its hidden matrices."""
    shapes = (getattr(getattr(w, "quant_state", w), "shape", ()) for w in model.parameters())
    units = sum(sum(shape) for shape in shapes if len(shape) == 2 and max(shape) < vocab_size)
    logits = 2 * min(tokens, chunk_rows(vocab_size, torch.device("cpu"))) * vocab_size
    return 4 * (tokens * units + logits)


def catalogue(vocab_size: int) -> list[dict[str, Any]]:
    entries = []
    for name in registry.ARCHITECTURES:
        for size, shape in registry.architecture(name).sizes.items():
            settings = ModelSettings(name=name, size=size)
            config = registry.configure(settings, vocab_size, shape.get("context", 128))
            count = parameter_count(partial(registry.architecture(name), config))
            entries.append(
                {
                    "model": name,
                    "size": size,
                    "layers": config.layers + getattr(config, "decoder_layers", 0),
                    "width": config.width,
                    "parameters": count,
                    "training_bytes": count * BYTES_PER_PARAMETER
                    + activation_bytes(config, 16 * 128),
                }
            )
    return entries
