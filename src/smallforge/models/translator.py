"""An encoder-decoder, with a deep encoder and a shallow decoder for fast decoding."""

from dataclasses import dataclass

from torch import Tensor, nn

from ..layers.attention import attention, causal_attention, merge_heads, split_heads
from ..layers.cache import Cache, State, advance, extend
from ..layers.dropout import Dropout
from ..layers.embedding import InputLayer
from ..layers.feedforward import SquaredReLU, projection
from ..layers.rotary import Rotation, rotary_frequencies, rotate, rotation
from .language_model import Decoder, Features, ModelConfig, Output, Sizes, final_gain, require

SIZES: Sizes = {
    "tiny": {"layers": 2, "decoder_layers": 1, "width": 64},
    "mini": {"layers": 3, "width": 128, "heads": 4},
    "small": {"layers": 4, "width": 256, "heads": 4},
    "base": {"layers": 6, "width": 512, "heads": 8, "feed_forward": 2048},
}


@dataclass(kw_only=True)
class TranslatorConfig(ModelConfig):
    pad_id: int = 0
    tie_embeddings: bool = True
    shared_vocabulary: bool = True
    decoder_layers: int = 2
    feed_forward: int = 0  # 0 is four times the width

    def __post_init__(self) -> None:
        super().__post_init__()
        self.feed_forward = self.feed_forward or 4 * self.width
        require(self.decoder_layers > 0, "decoder_layers must be above 0")


class SelfAttention(nn.Module):
    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = projection(config.width, 3 * config.width)
        self.out = projection(config.width, config.width, zero=True)

    def forward(
        self, x: Tensor, rope: Rotation, real: Tensor | None, state: State | None
    ) -> Tensor:
        """Over the `real` positions of a source, or else causal."""
        qk, v = split_heads(self.qkv(x), 3 * self.heads).split([2 * self.heads, self.heads], dim=1)
        q, k = rotate(qk, rope).chunk(2, dim=1)
        k, v = extend(state, "keys", k), extend(state, "values", v)
        mixed = causal_attention(q, k, v) if real is None else attention(q, k, v, real)
        out: Tensor = self.out(merge_heads(mixed))
        return out


class CrossAttention(nn.Module):
    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.norm = nn.LayerNorm(config.width, bias=False)
        self.query = projection(config.width, config.width)
        self.key_value = projection(config.width, 2 * config.width)
        self.out = projection(config.width, config.width, zero=True)

    def forward(self, x: Tensor, source: State, index: int) -> Tensor:
        if (name := f"keys_values_{index}") not in source:
            source[name] = split_heads(self.key_value(source["states"]), 2 * self.heads)
        k, v = source[name].chunk(2, dim=1)
        # Beams that share a source sit side by side, and attend to one copy of it.
        q = split_heads(self.query(self.norm(x)).reshape(len(k), -1, x.shape[-1]), self.heads)
        out: Tensor = self.out(merge_heads(attention(q, k, v, source["real"])).reshape(x.shape))
        return out


class Block(nn.Module):
    def __init__(self, config: TranslatorConfig, *, decodes: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, bias=False)
        self.attention = SelfAttention(config)
        self.cross = CrossAttention(config) if decodes else None
        self.feed_forward_norm = nn.LayerNorm(config.width, bias=False)
        self.feed_forward = SquaredReLU(config.width, config.feed_forward)
        self.dropout = Dropout(config.dropout)

    def forward(
        self, x: Tensor, rope: Rotation, source: State, index: int, state: State | None
    ) -> Tensor:
        real = source["real"] if self.cross is None else None
        x = x + self.dropout(self.attention(self.attention_norm(x), rope, real, state))
        if self.cross is not None:
            x = x + self.dropout(self.cross(x, source, index))
        out: Tensor = x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        return out


class Translator(Decoder):
    Config, sizes = TranslatorConfig, SIZES
    config: TranslatorConfig
    translates = True

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__(config)
        self.source_embedding = (
            None
            if config.shared_vocabulary
            else InputLayer(config.vocab_size, config.width, 0, 0, 0)
        )
        self.blocks = nn.ModuleList(Block(config, decodes=False) for _ in range(config.layers))
        self.encoder_norm = nn.LayerNorm(config.width, bias=False)
        self.decoder = nn.ModuleList(
            Block(config, decodes=True) for _ in range(config.decoder_layers)
        )
        self.norm = final_gain(nn.LayerNorm(config.width, bias=False), config)
        self.dropout = Dropout(config.dropout)

    def _rope(self, ids: Tensor, start: int) -> Rotation:
        # Sentences are short, so a small base spends the dimensions on near positions.
        frequencies = rotary_frequencies(self.config.head_size, ids.device, base=1000.0)
        return rotation(frequencies, start, ids.shape[1])

    def read(self, source: Tensor) -> Cache:
        cache, rope = Cache(), self._rope(source, 0)
        cache.source["real"] = (source != self.config.pad_id)[:, None, None, :]
        x = self.dropout((self.source_embedding or self.embedding)(source))
        for index, block in enumerate(self.blocks):
            x = block(x, rope, cache.source, index, None)
        cache.source["states"] = self.encoder_norm(x)
        return cache

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        assert cache is not None, "a translator goes on from `read(source)`"
        rope = self._rope(ids, advance(cache, ids.shape[1]))
        x = self.dropout(self.embedding(ids, cache.states["embedding"]))
        for index, block in enumerate(self.decoder):
            x = block(x, rope, cache.source, index, cache.states[str(index)])
        return Features(self.norm(x))

    def forward(self, source: Tensor, target: Tensor) -> Output:  # type: ignore[override]
        return Output(self.head(self.features(target, self.read(source)).states))
