"""A causal model of the `transformers` library, behind the interface of the built-in ones."""

import inspect
import json
from typing import Any

import torch
from torch import Tensor, nn

from smallforge.layers.cache import Cache, advance
from smallforge.models.hub_kernels import forbid_hub_kernels
from smallforge.models.language_model import Features, LanguageModel
from smallforge.models.library_attention import guard_attention
from smallforge.system.errors import InputError, first_line


def load_pretrained(name: str, dropout: float, trusted: bool = False) -> "Pretrained":
    """Only a `trusted` model may use kernels from the Hub. None brings code of its own."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not trusted:
            forbid_hub_kernels(config)
        module = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise InputError(f"{name} cannot be loaded as a causal language model: {cause}") from None
    return Pretrained(module, dropout)


def from_description(description: dict[str, Any], dropout: float) -> "Pretrained":
    """The architecture that `Pretrained.description` recorded, with random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**_without_code(description))
    forbid_hub_kernels(config)
    module = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return Pretrained(module, dropout)


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys by which a configuration can name code to fetch."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).startswith("_") and key != "auto_map" and "implementation" not in str(key)
    }


class Pretrained(LanguageModel):
    def __init__(self, module: Any, dropout: float) -> None:
        super().__init__()
        guard_attention()
        self.module = module.eval()
        self.longest = self.window = getattr(module.config, "max_position_embeddings", None)
        self.caches = "past_key_values" in inspect.signature(module.forward).parameters
        self.identity = nn.Identity()
        self._apart = self._head_is_last()
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = dropout
            if isinstance(getattr(layer, "attention_dropout", None), float):
                layer.attention_dropout = dropout
            if type(getattr(layer, "act", None)).__name__ == "NewGELUActivation":
                layer.act = nn.GELU(approximate="tanh")  # the same function, as one kernel

    @torch.no_grad()
    def _head_is_last(self) -> bool:
        """Some models scale or cap their logits, and then the head cannot be applied apart."""
        ids, head = torch.arange(1, 5)[None], self.module.get_output_embeddings()
        body = self.module.base_model
        if head is None or body is self.module:
            return False
        apart, whole = head(body(input_ids=ids)[0]), self.module(input_ids=ids).logits
        softened = getattr(self.module.config, "final_logit_softcapping", None)
        return (
            not softened and apart.shape == whole.shape and torch.allclose(apart, whole, atol=1e-6)
        )

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        head: nn.Module = self.module.get_output_embeddings() if self._apart else self.identity
        return head

    @property
    def core(self) -> nn.Module:
        core: nn.Module = self.module
        return core

    @property
    def description(self) -> dict[str, Any]:
        return _without_code(json.loads(self.module.config.to_json_string(use_diff=False)))

    def grow_vocabulary(self, size: int) -> None:
        """New tokens start as the mean of the old, which leaves every prediction nearly as it
        was."""
        old = len(self.module.get_input_embeddings().weight)
        if size > old:
            self.module.resize_token_embeddings(size, mean_resizing=False)
            for layer in (self.module.get_input_embeddings(), self.module.get_output_embeddings()):
                layer.weight.data[old:] = layer.weight.data[:old].mean(dim=0)

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        new, keywords = ids.shape[1], dict[str, Any](use_cache=False)
        advance(cache, new)
        if cache is not None and self.caches:
            keywords = {"use_cache": True, "past_key_values": cache.foreign}
        elif cache is not None:
            ids = cache.reread(ids)
        output = (self.module.base_model if self._apart else self.module)(input_ids=ids, **keywords)
        if cache is not None and self.caches:
            cache.foreign = output.past_key_values
        return Features((output[0] if self._apart else output.logits)[:, -new:])
