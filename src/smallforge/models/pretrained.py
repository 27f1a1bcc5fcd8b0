"""Loading a model of the `transformers` library, and a causal one behind our own interface."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from smallforge.layers.cache import Cache, advance
from smallforge.models.encoder_decoder import EncoderDecoder, refuse_other_type
from smallforge.models.hub_kernels import forbid_hub_kernels
from smallforge.models.language_model import Features
from smallforge.models.library_model import CACHE_NAMES, LibraryModel, config_of
from smallforge.models.packing import Packing, longest_packed
from smallforge.system.errors import InputError, first_line

_ATTENTION = {"full_attention", "sliding_attention"}


def load_pretrained(
    name: str, dropout: float, trusted: bool = False, *, as_stored: bool = False
) -> LibraryModel:
    """Only a `trusted` model may use kernels from the Hub. None brings code of its own.

    `as_stored` is for adapters, which convert a layer at a time: the weights keep the precision of
    their file, so that a float32 copy of all of them never exists.
    """
    from transformers import AutoConfig
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not trusted:
            forbid_hub_kernels(config)
        config.dtype = None  # so that `auto` goes by the weights themselves
        module = _auto_class(name, config).from_pretrained(
            name,
            config=config,
            dtype="auto" if as_stored else torch.float32,
            trust_remote_code=False,
        )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise InputError(
            f"{name} cannot be loaded as a causal language model or a translator: {cause}"
        ) from None
    module.config.dtype = torch.float32  # what it computes in
    return wrap(module, dropout)


def from_description(description: dict[str, Any], dropout: float) -> LibraryModel:
    """The architecture that `LibraryModel.description` recorded, with random weights."""
    config = config_of(description)
    auto = _auto_class("The run's base", config)
    module = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if config.is_encoder_decoder:
        return EncoderDecoder.described(module, description, dropout)
    return Pretrained(module, dropout)


def wrap(module: Any, dropout: float) -> LibraryModel:
    return (EncoderDecoder if module.config.is_encoder_decoder else Pretrained)(module, dropout)


def _auto_class(name: str, config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    if not config.is_encoder_decoder:
        return AutoModelForCausalLM
    refuse_other_type(name, config.model_type)
    return AutoModelForSeq2SeqLM


class Pretrained(LibraryModel):
    def __init__(self, module: Any, dropout: float) -> None:
        super().__init__(module)
        accepted = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "")
        self.caches = bool(self._cache_name)
        kinds = set(getattr(module.config, "layer_types", None) or ["full_attention"])
        self._stateful = getattr(module, "_is_stateful", False) or not kinds <= _ATTENTION
        self.may_pack = not dropout
        self.identity = nn.Identity()
        self._apart = self._head_is_last()
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = dropout
            if isinstance(getattr(layer, "attention_dropout", None), float):
                layer.attention_dropout = dropout

    @torch.no_grad()
    def _head_is_last(self) -> bool:
        """Some models scale or cap their logits, and then the head cannot be applied apart."""
        ids, head = torch.arange(1, 5)[None], self.module.get_output_embeddings()
        body = self.module.base_model
        if head is None or body is self.module:
            return False
        states = body(input_ids=ids, use_cache=False)[0]
        if states.shape[-1] != head.weight.shape[-1]:  # a further layer lies between them
            return False
        apart, whole = head(states), self.module(input_ids=ids, use_cache=False).logits
        softened = getattr(self.module.config, "final_logit_softcapping", None)
        return (
            not softened and apart.shape == whole.shape and torch.allclose(apart, whole, atol=1e-6)
        )

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        head: nn.Module = self.module.get_output_embeddings() if self._apart else self.identity
        return head

    def grow_vocabulary(self, size: int) -> None:
        """New tokens start as the mean of the old, which leaves every prediction nearly as it
        was."""
        old = len(self.module.get_input_embeddings().weight)
        if size > old:
            for layer in (self.module.get_input_embeddings(), self.module.get_output_embeddings()):
                layer.float()
            self.module.resize_token_embeddings(size, mean_resizing=False)
            for layer in (self.module.get_input_embeddings(), self.module.get_output_embeddings()):
                layer.weight.data[old:] = layer.weight.data[:old].mean(dim=0)

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        if cache is None and self.packs(ids):
            packing = Packing.of(ids, scored)
            body = self.module.base_model if self._apart else self.module
            return Features(packing.unpacked(body(**packing.inputs(ids), use_cache=False)[0]))
        if cache is not None and cache.foreign is not None and self._stateful and ids.shape[1] > 1:
            # The library's recurrent layers may go on from their state by one token only.
            states = [self.features(column, cache).states for column in ids.split(1, dim=1)]
            return Features(torch.cat(states, dim=1))
        new, keywords = ids.shape[1], dict[str, Any](use_cache=False)
        advance(cache, new)
        if cache is not None and self.caches:
            keywords = {"use_cache": True, self._cache_name: cache.foreign}
        elif cache is not None:
            ids = cache.reread(ids)
        output = (self.module.base_model if self._apart else self.module)(input_ids=ids, **keywords)
        if cache is not None and self.caches:
            cache.foreign = getattr(output, self._cache_name)
        return Features((output[0] if self._apart else output.logits)[:, -new:])

    def packs(self, ids: Tensor) -> bool:
        # A GPU would have to stop for the layout, and gains little on rows so few and short.
        fits = ids.shape[1] <= longest_packed(self.module.config)
        return self.may_pack and fits and ids.is_cpu and len(ids) > 1
