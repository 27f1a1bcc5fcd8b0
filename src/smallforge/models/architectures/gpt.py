"""The baseline: a pre-norm decoder."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers.attention import causal_attention, merge_heads, sliding_attention, split_heads
from ...layers.cache import Cache, State, advance, extend, state_of, with_history
from ...layers.dropout import Dropout
from ...layers.feedforward import SquaredReLU, projection
from ...layers.renamed import renamed
from ...layers.rotary import Rotation, rotary_frequencies, rotate, rotation
from ..language_model import Decoder, Features, ModelConfig, Sizes, final_gain, require

SIZES: Sizes = {
    "tiny": {"layers": 2, "width": 64},
    "mini": {"layers": 4, "width": 128},
    "small": {"layers": 6, "width": 384},
    "medium": {"layers": 12, "width": 768, "context": 1024, "tie_embeddings": True},
    "large": {"layers": 24, "width": 1024, "context": 1024, "tie_embeddings": True},
}
_GATE_SCALE = 0.3


@dataclass(kw_only=True)
class GPTConfig(ModelConfig):
    feed_forward: int = 0  # 0 is four times the width
    attention_gate: bool = False
    embedding_skips: bool = False
    read_length: int = 0  # how many tokens it scores at once, if its attention is to slide

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.read_length <= 2**16, f"read_length must be at most {2**16}")
        self.feed_forward = self.feed_forward or 4 * self.width


def normalise(x: Tensor) -> Tensor:
    # On CPU layer_norm is one fused kernel each way, and rms_norm is several.
    return F.layer_norm(x, x.shape[-1:])


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        slides = max(config.recall, config.read_length) > config.context
        self.span = config.context if slides else None
        self.mix = nn.Parameter(torch.linspace(0.0, 0.8, config.width))
        self.qkv = projection(config.width, 3 * config.width)
        self.out = projection(config.width, config.width, zero=True)
        gate = torch.zeros(config.heads, config.width)
        self.gate = nn.Parameter(gate) if config.attention_gate else None

    @renamed(turn="rope")
    def forward(self, x: Tensor, rope: Rotation, state: State | None) -> Tensor:
        previous = with_history(state, "input", x, 1)[:, :-1]
        qkv = self.qkv(torch.lerp(x, previous, self.mix.to(x.dtype)))
        qk, v = qkv.split([2 * x.shape[-1], x.shape[-1]], dim=-1)
        qk = normalise(split_heads(qk, 2 * self.heads)).to(v.dtype)
        q, k = rotate(qk, rope).chunk(2, dim=1)
        k, v = extend(state, "keys", k), extend(state, "values", split_heads(v, self.heads))
        mixed = sliding_attention(q, k, v, self.span) if self.span else causal_attention(q, k, v)
        if self.gate is not None:  # It starts at 1, and lets a position turn a head down or up.
            opened = 2 * torch.sigmoid(_GATE_SCALE * F.linear(x, self.gate))
            mixed = (mixed.transpose(1, 2) * opened[..., None]).transpose(1, 2)
        out: Tensor = self.out(merge_heads(mixed))
        return out


class Block(nn.Module):
    def __init__(
        self,
        config: GPTConfig,
        attention: nn.Module | None = None,
        feed_forward: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.attention = Attention(config) if attention is None else attention
        if feed_forward is None:
            feed_forward = SquaredReLU(config.width, config.feed_forward)
        self.feed_forward = feed_forward
        self.dropout = Dropout(config.dropout)

    @renamed(turn="rope")
    def forward(self, x: Tensor, rope: Rotation, state: State | None) -> Tensor:
        x = x + self.dropout(self.attention(normalise(x), rope, state))
        out: Tensor = x + self.dropout(self.feed_forward(normalise(x)))
        return out


class GPT(Decoder):
    Config, sizes, slides = GPTConfig, SIZES, True
    budget_feed_forward = 3
    budget_text_options = ("attention_gate", "embedding_skips")
    starts_from_counts = True

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config)
        self.head_size = config.head_size
        self.blocks = nn.ModuleList(
            Block(config, self.build_attention(config), self.build_feed_forward(config))
            for _ in range(config.layers)
        )
        self.norm = final_gain(nn.LayerNorm(config.width, bias=False), config)
        self.window = max(self.window or 0, config.read_length)
        # Each block reads a learnt blend of the residual stream and the token's embedding.
        shares = torch.tensor([1.0, 0.0]).repeat(config.layers, 1)
        self.skips = nn.Parameter(shares) if config.embedding_skips else None

    def build_attention(self, config: GPTConfig) -> nn.Module:
        """One block's attention, called as `(x, rope, state)`. A subclass may build another."""
        return Attention(config)

    def build_feed_forward(self, config: GPTConfig) -> nn.Module:
        """One block's feed-forward network, called as `(x)`. A subclass may build another."""
        return SquaredReLU(config.width, config.feed_forward)

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        start = advance(cache, ids.shape[1])
        rope = rotation(rotary_frequencies(self.head_size, ids.device), start, ids.shape[1])
        x = embedded = self.embedding(ids, state_of(cache, "embedding"))
        for index, block in enumerate(self.blocks):
            if self.skips is not None:
                x = torch.addcmul(x * self.skips[index, 0], embedded, self.skips[index, 1])
            x = block(x, rope, state_of(cache, index))
        return self.blended(Features(self.norm(x)), ids, cache)
