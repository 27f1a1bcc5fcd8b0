"""A model set up so that two calls differ only by their input, and by rounding of a known size."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from smallforge.layers.cache import Cache
from smallforge.models.language_model import Features, LanguageModel

_COMPARED_LOGITS = 512
_DROPOUTS = {
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
}
_MEANS = {"rand": 0.5, "rand_like": 0.5, "randn": 0.0, "randn_like": 0.0}


class WithoutNoise(TorchFunctionMode):
    """Dropout does nothing, and other noise is replaced by its mean.

    Fixing the seed is not enough: a router that sends a different number of tokens to an expert
    shifts every later draw, and an innocent model would seem to leak.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif name == "scaled_dot_product_attention":
            kwargs["dropout_p"] = 0.0
        result = function(*args, **kwargs)
        if name in ("bernoulli", "bernoulli_"):
            return result.fill_(1)
        return result.fill_(_MEANS[name]) if name in _MEANS else result


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            module.dropout = 0.0
        elif isinstance(module, nn.Dropout):
            module.p = 0.0


@torch.no_grad()
def shake(model: nn.Module, seed: int) -> None:
    """Give every weight a random part, so that nothing hides behind one that starts at zero."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            spread = float(weight.std(correction=0))
            fan_in = weight[0].numel() if weight.ndim else 1
            size = 0.3 * min(spread, 1) if spread else min(0.3, fan_in**-0.5)
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=size)


def features_of(model: LanguageModel, ids: Tensor, cache: Cache | None = None) -> Features:
    return model.features(ids, source_cache(model, len(ids)) if cache is None else cache)


def source_cache(model: LanguageModel, rows: int) -> Cache | None:
    """For a translator, a source that is the same in every row and call."""
    return model.read(torch.arange(4, 11).expand(rows, -1)) if model.translates else None


def _break_ties(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    """Rounding decides an exact tie in a top-k, and does so differently at another length."""
    if output.ndim != 3:
        return output
    wobble = (
        torch.arange(output[0].numel(), dtype=torch.float64).square().sin().view(output.shape[1:])
    )
    return output * (1 + 0.01 * wobble.to(output.dtype))


class Bench:
    def __init__(self, model: LanguageModel, vocab_size: int, *, training: bool) -> None:
        self.model, self.vocab_size = model.train(training), vocab_size
        self.generator = torch.Generator().manual_seed(0)
        self.dtype = torch.float32
        switch_off_dropout(model)
        self.length = next((n for n in (67, 64, 32, 16) if self.accepts(n)), 8)
        self.logits(self.ids(1, self.length))  # if it takes no length at all, this says why
        if not is_large(model):
            self._set_dtype(torch.float64)
            if not self.accepts(self.length):
                self._set_dtype(torch.float32)
        self.tolerance = min(
            max(200 * self._rounding(), 1e-9 if self.dtype == torch.float64 else 1e-4), 0.02
        )

    def _set_dtype(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.model._apply(lambda t: t.to(dtype) if t.is_floating_point() else t)

    def ids(self, rows: int, length: int) -> Tensor:
        return torch.randint(self.vocab_size, (rows, length), generator=self.generator)

    def accepts(self, length: int) -> bool:
        if self.model.longest and length > self.model.longest:
            return False
        try:
            self.logits(torch.arange(length)[None] % self.vocab_size)
        except Exception:  # a table of positions that is too short, or a length it cannot split
            return False
        return True

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """What a call leaves in the model, such as running statistics, is undone."""
        attributes = [(m, dict(vars(m)), dict(m._buffers)) for m in self.model.modules()]
        contents = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        default, python_random = torch.get_default_dtype(), random.getstate()
        try:
            torch.set_default_dtype(self.dtype)
            with (
                torch.random.fork_rng([]),
                WithoutNoise() if self.model.training else nullcontext(),
            ):
                yield
        finally:
            torch.set_default_dtype(default)
            random.setstate(python_random)
            for module, before, buffers in attributes:
                vars(module).clear()
                vars(module).update(before)
                module._buffers.update(buffers)
            for buffer, content in contents:
                buffer.data = content

    @torch.no_grad()
    def logits(self, ids: Tensor, *, ties: bool = False) -> Tensor:
        """Unless `ties`, equal tokens get slightly different embeddings at different positions."""
        embeddings = [m for m in self.model.modules() if isinstance(m, nn.Embedding) and not ties]
        with self.isolated(), ExitStack() as hooks:
            for embedding in embeddings:
                hooks.enter_context(embedding.register_forward_hook(_break_ties))
            return self.thinned(features_of(self.model, ids))

    def thinned(self, features: Features) -> Tensor:
        stride = -(-self.vocab_size // _COMPARED_LOGITS)
        parts = features.states.split(256, dim=1)
        return torch.cat([self.model.head(part)[..., ::stride].clone() for part in parts], dim=1)

    @torch.no_grad()
    def _rounding(self) -> float:
        """The second difference under a tiny change of the weights. A smooth function has none,
        so what is left is rounding, in whatever precision the model uses inside."""
        ids, step = self.ids(2, self.length), 1e-7 if self.dtype == torch.float64 else 1e-6
        weights = [(w, w.data) for w in self.model.parameters() if w.is_floating_point()]
        found = []
        for factor in (1 + step, 1 - step, 1):
            for weight, original in weights:
                weight.data = original if factor == 1 else original * factor
            found.append(self.logits(ids))
        return difference((found[0] + found[1]) / 2, found[2])

    def differs(self, first: Tensor, second: Tensor) -> bool:
        return difference(first, second) > self.tolerance


def is_large(model: LanguageModel) -> bool:
    """Whether checks have to go easy on time and memory."""
    return sum(weight.numel() for weight in model.parameters()) > 2e7


def difference(first: Tensor, second: Tensor) -> float:
    """The largest gap, as a share of the largest value. What is not finite is left to
    `numerics`."""
    gap = (first - second).abs().nan_to_num(0, 0, 0)
    return (
        float(gap.max() / first.abs().nan_to_num(0, 0, 0).max().clamp(min=1e-30))
        if gap.numel()
        else 0.0
    )
