"""A smallforge architecture as a `transformers` model.

Export copies this file beside the architecture's own source, and names the architecture in the
import below. It imports nothing from smallforge's trainer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput, Seq2SeqLMOutput

from ..layers.cache import Cache, window_start
from ..models.gpt import GPT as Architecture


class SmallforgeConfig(PreTrainedConfig):
    model_type = "smallforge"

    def __init__(self, shape: dict[str, Any] | None = None, **others: Any) -> None:
        self.shape = shape or {}
        super().__init__(**others)


class _Base(PreTrainedModel, GenerationMixin):
    config_class = SmallforgeConfig

    def __init__(self, config: SmallforgeConfig) -> None:
        super().__init__(config)
        self.inner: Any = Architecture(Architecture.Config(**config.shape))
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        """The architecture has set its own."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


class SmallforgeForCausalLM(_Base):
    """Generating reads the text anew for each token, which works with any version of the
    library."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        logits: Any
        if attention_mask is None or attention_mask[:, 0].all():
            logits = self.inner(input_ids).logits
        else:  # padding on the left is turned round to the right, where nothing sees it
            shifts = attention_mask.int().argmax(dim=1).tolist()
            logits = _rolled(self.inner(_rolled(input_ids, [-n for n in shifts])).logits, shifts)
        loss: Any = (
            None if labels is None else F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        )
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        start, mask = (
            window_start(input_ids.shape[1], self.inner.window),
            kwargs.get("attention_mask"),
        )
        return {
            "input_ids": input_ids[:, start:],
            "attention_mask": None if mask is None else mask[:, start:],
        }


def _rolled(rows: Tensor, shifts: list[int]) -> Tensor:
    return torch.stack([row.roll(n, 0) for row, n in zip(rows, shifts, strict=True)])


class _Encoder(torch.nn.Module):
    main_input_name = "input_ids"

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: Tensor, **_: Any) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=self.inner.read(input_ids).source["states"])


class SmallforgeForSeq2SeqLM(_Base):
    def get_encoder(self, modality: str | None = None) -> _Encoder:
        return _Encoder(self.inner)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        encoder_outputs: Any = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Seq2SeqLMOutput:
        if decoder_input_ids is None and labels is not None:
            decoder_input_ids = F.pad(
                labels[:, :-1].clamp(min=0), (1, 0), value=self.config.decoder_start_token_id
            )
        if encoder_outputs is None:
            cache = self.inner.read(input_ids)
        else:
            cache, states = Cache(), encoder_outputs[0]
            real = states.new_ones(states.shape[:2]) if attention_mask is None else attention_mask
            cache.source = {"states": states, "real": real.bool()[:, None, None, :]}
        logits = self.inner.head(self.inner.features(decoder_input_ids, cache).states)
        loss: Any = None if labels is None else F.cross_entropy(logits.float().mT, labels)
        return Seq2SeqLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        kept = {name: kwargs.get(name) for name in ("attention_mask", "encoder_outputs")}
        return {"decoder_input_ids": input_ids, **kept}
