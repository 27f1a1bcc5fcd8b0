"""What the trainer expects of a language model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.cache import Cache, state_of
from ..layers.embedding import InputLayer
from ..layers.feedforward import projection
from .ngram.head import NgramHead
from .ngram.options import NgramOptions

Sizes = dict[str, dict[str, Any]]


@dataclass(kw_only=True)
class ModelConfig(NgramOptions):
    """The settings that every built-in architecture has."""

    vocab_size: int
    context: int = 256
    width: int = 128
    layers: int = 4
    heads: int = 0  # 0 follows the width
    dropout: float = 0.0
    tie_embeddings: bool = False
    ngram_order: int = 0  # the longest n-gram that has a learnt embedding
    ngram_rows: int = 16384
    ngram_dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "width", "layers", "ngram_rows"):
            require(getattr(self, name) > 0, f"{name} must be above 0")
        for name in ("dropout", "ngram_dropout"):
            require(0 <= getattr(self, name) < 1, f"{name} must be at least 0 and below 1")
        super().__post_init__()
        if not self.heads:
            self.heads = max(
                self.width // (64 if self.width % 64 == 0 and self.width > 64 else 32), 1
            )
        require(
            self.heads > 0 and self.width % (2 * self.heads) == 0,
            f"width {self.width} must split into {self.heads} heads of even size",
        )

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


@dataclass
class Features:
    """What a model makes of its input, short of the logits."""

    states: Tensor
    """(batch, time, width). `head` turns any of them into logits."""
    aux_loss: Tensor | None = None
    """A mean over the scored positions, added to the training loss."""
    figures: dict[str, Tensor] = field(default_factory=dict)
    """The released name of `metrics`."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """Sums that are added up over a step and handed to `absorb`."""
    hidden: Tensor | None = None
    """The last hidden states, where `states` are already logits."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Scalars to log."""

    def __post_init__(self) -> None:
        self.figures = self.metrics = self.metrics | self.figures if self.metrics else self.figures

    def logged(self) -> dict[str, Tensor]:
        """The two names share one dictionary, unless a model has since assigned to either."""
        return self.figures | self.metrics


@dataclass
class ParameterGroups:
    """A model's trainable parameters by name, under the rule that updates them."""

    matrices: dict[str, nn.Parameter]
    """The weights of hidden linear layers."""
    decayed: dict[str, nn.Parameter]
    """Embeddings, heads and other weights with more than one dimension."""
    undecayed: dict[str, nn.Parameter]
    """Norms, gains, biases and adapters."""
    tables: dict[str, nn.Parameter]


class Output(NamedTuple):
    logits: Tensor


class HuggingFaceTask(NamedTuple):
    """How the Hugging Face libraries load and call a model."""

    name: str
    """The end of its auto class's name, after `AutoModelFor`."""
    peft_type: str
    inputs: tuple[str, ...]
    """The arguments that take token ids, in the order of the model's own `forward`."""


class LanguageModel(nn.Module):
    """`features` then `head`. They are apart so that logits are built only where needed."""

    head: nn.Module
    window: int | None = None
    """The most positions that decoding should hold at once; None has no limit."""
    longest: int | None = None
    """The most positions that it can read at all, where that is known."""
    declared: int | None = None
    """The most positions that a custom model says it is meant for. It may run on more."""
    caches: bool = True
    """Whether `features` can go on from a cache."""
    translates: bool = False
    """Whether it is an encoder-decoder, which takes a source through `read`."""
    recurrent: bool = False
    """Whether the cache has a constant size, so that training can carry it along a text."""
    may_pack: bool = False
    """Whether it may read a batch as one row, whose length then differs from step to step."""
    uniform: bool = False
    """Whether it is a stack of blocks that all take part in every step."""

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        """Read `ids` (batch, time). `scored` marks the positions that have a target."""
        raise NotImplementedError

    def packs(self, ids: Tensor) -> bool:
        """Whether padding in `ids`, and beginnings that rows share, cost it next to nothing."""
        return False

    def read(self, source: Tensor) -> Cache:
        """For a translator: the cache from which `features` decodes a translation."""
        raise NotImplementedError

    @property
    def huggingface_task(self) -> HuggingFaceTask:
        if self.translates:
            return HuggingFaceTask("Seq2SeqLM", "SEQ_2_SEQ_LM", ("input_ids", "decoder_input_ids"))
        return HuggingFaceTask("CausalLM", "CAUSAL_LM", ("input_ids",))

    @property
    def core(self) -> nn.Module:
        """The module whose tensor names go into files: an adapter's own names stay out."""
        return self

    def count_entries(self) -> int:
        """How many n-gram counts it stores. They are reported among its parameters."""
        return len(self.head.counts) if isinstance(self.head, NgramHead) else 0

    def absorb(self, statistics: dict[str, Tensor]) -> None:
        """Update whatever is not learned by gradient. Called after each good step."""

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Output:
        return Output(self.head(self.features(ids, cache).states))


class Decoder(LanguageModel):
    """The input layer and head that the built-in architectures share.

    The class attributes declare what an architecture supports, and a subclass inherits them.
    """

    Config: ClassVar[type[ModelConfig]]
    sizes: ClassVar[Sizes]
    default_size: ClassVar[str] = "mini"
    slides: ClassVar[bool] = False
    """Whether its attention slides along a text that is longer than its context."""
    takes_ngrams: ClassVar[bool] = True
    """Whether it can have an n-gram model, and n-gram embeddings unless its config refuses."""
    budget_feed_forward: ClassVar[int | None] = None
    """The `feed_forward` that a time budget gives it, in widths. None leaves it to the config."""
    budget_text_options: ClassVar[tuple[str, ...]] = ()
    """The switches that a time budget turns on when it chooses a shape for running text."""
    starts_from_counts: ClassVar[bool] = False
    """Whether it takes `training.embedding_init=counts`. Its last norm is then called `norm`."""
    uniform = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.window = max(config.context, config.recall * self.slides)
        self.embedding = InputLayer(
            config.vocab_size,
            config.width,
            config.ngram_order,
            config.ngram_rows,
            config.ngram_dropout,
        )
        if config.counts:
            sizes = config.count_order, config.count_rows, config.recall, config.recall_order
            self.head = NgramHead(config.width, config.vocab_size, *sizes, config.neural_cache)
        else:
            self.head = projection(config.width, config.vocab_size, zero=True)
        if config.tie_embeddings:
            self.head.weight = self.embedding.tokens.weight

    def blended(self, features: Features, ids: Tensor, cache: Cache | None) -> Features:
        """The last step of `features`: outside training, the n-gram model is blended in."""
        if isinstance(self.head, NgramHead) and not self.head.training:
            features.hidden = features.states
            features.states = self.head.blend(features.hidden, ids, state_of(cache, "head"))
        return features

    def parameter_groups(self) -> ParameterGroups:
        groups = ParameterGroups({}, {}, {}, {})
        for name, weight in self.named_parameters():
            layer, group = self.get_submodule(name.rpartition(".")[0]), groups.undecayed
            if layer is self.embedding.ngrams:
                group = groups.tables
            elif layer is self.head or isinstance(layer, nn.Embedding):
                group = groups.decayed
            elif isinstance(layer, nn.Linear) and weight.ndim == 2 and 1 not in weight.shape:
                group = groups.matrices
            if weight.requires_grad:
                group[name] = weight
        return groups


def final_gain(norm: nn.RMSNorm | nn.LayerNorm, config: ModelConfig) -> nn.Module:
    """Start a tied head's input small, or each token would begin by predicting itself."""
    if config.tie_embeddings:
        with torch.no_grad():
            norm.weight.fill_(2 / config.width**0.5)
    return norm
