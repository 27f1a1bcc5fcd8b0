"""Does any output depend on a later token, or on how many follow?

Gradients cannot tell, since a leak through top-k has none. So later tokens are really changed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from smallforge.experiments.bench import Bench, difference, shake
from smallforge.experiments.subject import Subject

LONG_INPUTS = (2100, 2048, 1100, 1024, 520, 512, 256, 128)


@dataclass
class Leak:
    length: int
    cut: int
    change: str
    size: float
    training: bool
    module: str

    def __str__(self) -> str:
        mode = "train" if self.training else "eval"
        again = (
            f"replace ids[:, {self.cut}:]"
            if self.change == "replaced"
            else f"pass ids[:, :{self.cut}] alone"
        )
        return (
            f"The outputs before position {self.cut} change when the later tokens are "
            f"{self.change} "
            f"(by {self.size:.1e} of the largest logit). It first shows in {self.module}. "
            "To see it: "
            f"with random weights and in {mode} mode, run {self.length} random ids, then {again}, "
            f"and compare logits[:, :{self.cut}]."
        )


def longest_input(bench: Bench, most: int) -> int:
    lengths = sorted({most, *(n for n in LONG_INPUTS if n <= most)}, reverse=True)
    return next((n for n in lengths if n > bench.length and bench.accepts(n)), bench.length)


def find_leak(subject: Subject, most: int, *, quick: bool = False) -> tuple[Leak | None, int]:
    """The first leak that is found, and the longest input that was tried."""
    tried = 0
    for training in (False, True):
        for shaken in (True,) if quick else (True, False):
            model = subject.copy()
            if shaken:
                shake(model, 0)
            bench = Bench(model, subject.vocabulary.size, training=training)
            longest = longest_input(bench, most) if shaken else bench.length
            tried = max(tried, longest)
            for length in sorted({bench.length, longest}):
                if leak := _leak_at(bench, length, quick):
                    return leak, tried
    return None, tried


def _leak_at(bench: Bench, length: int, quick: bool) -> Leak | None:
    short = length == bench.length
    cuts = (
        {1, 2, 5, length // 4, length // 2 + 1, length - 1}
        if short and not quick
        else {length // 3, length - 3}
    )
    for _ in range(2 if short and not quick else 1):
        ids = bench.ids(2 if short else 1, length)
        whole = bench.logits(ids)
        for cut in sorted(cuts):
            for change, other in _variations(bench, ids, cut):
                size = difference(whole[:, :cut], bench.logits(other)[:, :cut])
                if size > bench.tolerance and _happens_again(bench, length, cut, change):
                    where = _first_leaking_module(bench, ids, other, cut)
                    return Leak(length, cut, change, size, bench.model.training, where)
    return None


def _variations(bench: Bench, ids: Tensor, cut: int) -> Iterator[tuple[str, Tensor]]:
    later = ids[:, cut:]
    different = (later + 1 + bench.ids(*later.shape) % (bench.vocab_size - 1)) % bench.vocab_size
    yield "replaced", torch.cat([ids[:, :cut], different], dim=1)
    if ids.shape[1] == bench.length:  # one token over and over overloads whatever it is routed to
        yield "replaced", torch.cat([ids[:, :cut], different[:1, :1].expand_as(later)], dim=1)
    if bench.accepts(cut):
        yield "removed", ids[:, :cut]


def _happens_again(bench: Bench, length: int, cut: int, change: str) -> bool:
    """Rounding can tip a near tie in a sound router. That is rare, and a leak is not."""
    for _ in range(12 if length == bench.length else 3):
        ids = bench.ids(2 if length == bench.length else 1, length)
        whole = bench.logits(ids)[:, :cut]
        others = (other for kind, other in _variations(bench, ids, cut) if kind == change)
        if any(bench.differs(whole, bench.logits(other)[:, :cut]) for other in others):
            return True
    return False


Call = tuple[str, str, list[Tensor], list[Tensor]]
"""A module's name, its caller's, and the tensors that went in and came out."""


def _first_leaking_module(bench: Bench, ids: Tensor, other: Tensor, cut: int) -> str:
    lengths = ids.shape[1], other.shape[1]

    def leaks(first: list[Tensor], second: list[Tensor]) -> bool:
        return any(
            _prefix_differs(bench, a, b, lengths, cut) for a, b in zip(first, second, strict=False)
        )

    core, found = bench.model.core, ""
    second_calls = _trace(bench, other)
    for name, caller, inputs, outputs in _trace(bench, ids):
        twin = next((call for call in second_calls if call[0] == name), None)
        if twin is None:
            continue
        second_calls = [call for call in second_calls if call is not twin]
        if leaks(inputs, twin[2]) or leaks(outputs, twin[3]):
            found = caller if leaks(inputs, twin[2]) else name
            break
    kind = type(core.get_submodule(found)).__name__
    return f"the module {found} ({kind})" if found else f"the forward method of {kind} itself"


def _prefix_differs(bench: Bench, a: Tensor, b: Tensor, lengths: tuple[int, int], cut: int) -> bool:
    """Which dimension is time is not known, so it has to differ along each that could be."""
    if a.ndim != b.ndim or not a.is_floating_point():
        return False
    possible = [dim for dim in range(a.ndim) if (a.shape[dim], b.shape[dim]) == lengths]
    prefixes = [(a.narrow(dim, 0, cut), b.narrow(dim, 0, cut)) for dim in possible]
    return bool(prefixes) and all(x.shape == y.shape and bench.differs(x, y) for x, y in prefixes)


def _trace(bench: Bench, ids: Tensor) -> list[Call]:
    calls: list[Call] = []
    stack: list[tuple[str, list[Tensor]]] = [("", [])]
    names = {module: name for name, module in bench.model.core.named_modules() if name}

    def enter(module: nn.Module, inputs: Any) -> None:
        stack.append((names[module], _tensors(inputs)))

    def leave(_: nn.Module, __: Any, outputs: Any) -> None:
        name, inputs = stack.pop()
        calls.append((name, stack[-1][0], inputs, _tensors(outputs)))

    hooks = [module.register_forward_pre_hook(enter) for module in names]
    hooks += [module.register_forward_hook(leave) for module in names]
    try:
        bench.logits(ids)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _tensors(value: Any) -> list[Tensor]:
    """The first tensor only: masks and attention weights, which follow it, span all of time."""
    values = value if isinstance(value, tuple | list) else [value]
    return [each.detach().clone() for each in values[:1] if isinstance(each, Tensor)]
