"""The decoder that every runtime knows: rotary attention and SwiGLU.

It trains with LayerNorms that have no weights, each one fused kernel on a CPU. That is the
family's RMSNorm on a vector whose mean is zero, so `stock_weights` takes the mean out of whatever
feeds a norm, and the stock class computes the same function. An n-gram model, if the run has one,
is no part of that function, and stays behind on export.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers.attention import causal_attention, merge_heads, sliding_attention, split_heads
from ...layers.cache import Cache, State, advance, extend, state_of
from ...layers.dropout import Dropout
from ...layers.feedforward import SwiGLU, projection
from ...layers.rotary import Rotation, rotary_frequencies, rotate, rotation
from ..language_model import Decoder, Features, ModelConfig, Sizes, final_gain, require

SIZES: Sizes = {
    "tiny": {"layers": 2, "width": 64},
    "mini": {"layers": 4, "width": 128},
    "small": {"layers": 6, "width": 384, "feed_forward": 1024},
    "medium": {"layers": 12, "width": 768, "feed_forward": 2048, "context": 1024},
    "large": {"layers": 24, "width": 1024, "feed_forward": 2816, "context": 1024},
}
EPSILON = 1e-5


@dataclass(kw_only=True)
class LlamaConfig(ModelConfig):
    kv_heads: int = 0  # 0 is as many as heads
    feed_forward: int = 0  # 0 is twice the width
    qk_norm: bool = True
    """With it the stock class is Qwen3's, and without it Llama's."""
    rope_base: float = 1e4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kv_heads = self.kv_heads or self.heads
        self.feed_forward = self.feed_forward or 2 * self.width
        require(self.heads % self.kv_heads == 0, "heads must be a multiple of kv_heads")
        require(self.rope_base > 1, "rope_base must be above 1")
        require(
            self.ngram_order < 2,
            "llama has no n-gram embeddings, because no other runtime could read them. "
            "Leave model.ngram_order out, or use --model gpt",
        )


def normalise(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPSILON)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.heads, self.qk_norm = [config.heads, config.kv_heads], config.qk_norm
        self.widths = [sum(self.heads) * config.head_size, config.kv_heads * config.head_size]
        self.span = config.context if config.recall > config.context else None
        self.qkv = projection(config.width, sum(self.widths))
        self.out = projection(config.width, config.width, zero=True)

    def forward(self, x: Tensor, rope: Rotation, state: State | None) -> Tensor:
        qk, v = self.qkv(x).split(self.widths, dim=-1)
        qk, v = split_heads(qk, sum(self.heads)), split_heads(v, self.heads[1])
        if self.qk_norm:
            qk = normalise(qk).to(v.dtype)
        q, k = rotate(qk, rope).split(self.heads, dim=1)
        k, v = extend(state, "keys", k), extend(state, "values", v)
        mixed = sliding_attention(q, k, v, self.span) if self.span else causal_attention(q, k, v)
        out: Tensor = self.out(merge_heads(mixed))
        return out


class Block(nn.Module):
    def __init__(
        self,
        config: LlamaConfig,
        attention: nn.Module | None = None,
        feed_forward: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.attention = Attention(config) if attention is None else attention
        if feed_forward is None:
            feed_forward = SwiGLU(config.width, config.feed_forward)
        self.feed_forward = feed_forward
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, rope: Rotation, state: State | None) -> Tensor:
        x = x + self.dropout(self.attention(normalise(x), rope, state))
        out: Tensor = x + self.dropout(self.feed_forward(normalise(x)))
        return out


class Llama(Decoder):
    Config, sizes, slides = LlamaConfig, SIZES, True
    starts_from_counts = True
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(
            Block(config, self.build_attention(config), self.build_feed_forward(config))
            for _ in range(config.layers)
        )
        self.norm = final_gain(nn.LayerNorm(config.width, EPSILON, bias=False), config)

    def build_attention(self, config: LlamaConfig) -> nn.Module:
        """One block's attention, called as `(x, rope, state)`. A subclass may build another."""
        return Attention(config)

    def build_feed_forward(self, config: LlamaConfig) -> nn.Module:
        """One block's feed-forward network, called as `(x)`. A subclass may build another."""
        return SwiGLU(config.width, config.feed_forward)

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        frequencies = rotary_frequencies(self.config.head_size, ids.device, self.config.rope_base)
        rope = rotation(frequencies, advance(cache, ids.shape[1]), ids.shape[1])
        x = self.embedding(ids)
        for index, block in enumerate(self.blocks):
            x = block(x, rope, state_of(cache, index))
        return self.blended(Features(self.norm(x)), ids, cache)

    def stock_config(self) -> dict[str, Any]:
        config = self.config
        return {
            "model_type": "qwen3" if config.qk_norm else "llama",
            "vocab_size": config.vocab_size,
            "hidden_size": config.width,
            "intermediate_size": config.feed_forward,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_size,
            "max_position_embeddings": config.context,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base},
            "tie_word_embeddings": False,  # the embedding is centred, and the head is not
        }

    def stock_weights(self) -> dict[str, Tensor]:
        own, config = self.state_dict(), self.config
        embedding = own["embedding.tokens.weight"] * self.embedding.scale
        weights = {
            "model.embed_tokens.weight": _centred(embedding, 1),
            "model.norm.weight": own["norm.weight"],
            "lm_head.weight": own["head.weight"],
        }
        for index in range(config.layers):
            qkv, out, up, down = (
                own[f"blocks.{index}.{name}.weight"]
                for name in (
                    "attention.qkv",
                    "attention.out",
                    "feed_forward.up",
                    "feed_forward.down",
                )
            )
            by_head = qkv.unflatten(0, (-1, config.head_size))
            q, k, v = by_head.split([config.heads, config.kv_heads, config.kv_heads])
            layer = {
                "input_layernorm": torch.ones(config.width),
                "self_attn.v_proj": v.flatten(0, 1),
                "self_attn.o_proj": _centred(out, 0),
                "post_attention_layernorm": torch.ones(config.width),
                "mlp.up_proj": up[: config.feed_forward],
                "mlp.gate_proj": up[config.feed_forward :],
                "mlp.down_proj": _centred(down, 0),
            }
            for name, heads in (("q", q), ("k", k)):
                if config.qk_norm:
                    heads = _centred(heads, 1)
                    layer[f"self_attn.{name}_norm"] = torch.ones(config.head_size)
                layer[f"self_attn.{name}_proj"] = heads.flatten(0, 1)
            weights |= {f"model.layers.{index}.{name}.weight": w for name, w in layer.items()}
        return weights


def _centred(weight: Tensor, dim: int) -> Tensor:
    return weight - weight.mean(dim, keepdim=True)
