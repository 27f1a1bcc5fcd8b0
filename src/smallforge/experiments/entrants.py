"""The entrants of a comparison, brought to one size."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import torch

from smallforge.config.layering import parse_overrides
from smallforge.config.paths import absolute
from smallforge.config.request import Request, under
from smallforge.data.vocabulary import Vocabulary
from smallforge.experiments.subject import Subject, is_trained
from smallforge.models.language_model import COUNTING_OPTIONS
from smallforge.models.parameter_groups import parameter_groups
from smallforge.models.specs import TRANSFORMERS, ModelSpec, spec_of
from smallforge.runs.custom_code import CustomCode, trusted_settings
from smallforge.runs.folder import RunFolder
from smallforge.system.errors import InputError

_NGRAMS = ("ngram_order", "ngram_rows", "ngram_dropout", *COUNTING_OPTIONS)


@dataclass(frozen=True)
class Entrant:
    label: str
    spec: ModelSpec
    request: Request
    fixed: bool
    """Whether its size is not ours to choose."""

    def subject(self, vocabulary: Vocabulary) -> Subject:
        return Subject(self.spec, self.request, vocabulary, self.request.training.seq_len)

    def parameters(self, vocabulary: Vocabulary) -> int:
        """Without n-gram tables, whose size follows the width and which cost no arithmetic."""
        with torch.device("cpu" if self.spec.runs_code else "meta"):
            model = self.subject(vocabulary).build()
        tables = parameter_groups(model.core, vocabulary.size).tables.values()
        return sum(w.numel() for w in model.parameters()) - sum(w.numel() for w in tables)


def parse_entrant(label: str, shared: Request, trust_code: bool) -> Entrant:
    """`NAME` or `NAME,key=value,...`. A run enters with its architecture, and is trained afresh."""
    name, *changes = label.split(",")
    given = parse_overrides(f"model.{change}" for change in changes)
    common, values = shared.model.options, dict[str, Any](name=name)
    if any(f"model.{key}" in given for key in _NGRAMS):
        raise InputError(
            f"{label}: n-grams go to all entrants or to none. Use --set model.ngram_order=N."
        )
    if trained := is_trained(name):
        folder = RunFolder(name)
        if not folder.holds_run or folder.read_settings().model.name == TRANSFORMERS:
            raise InputError(
                f"{name} cannot enter: compare trains built-in models and your own classes from "
                "scratch."
            )
        earlier = trusted_settings(folder, folder.read_settings(), CustomCode(trust_code)).model
        values = {k: v for k, v in earlier.model_dump().items() if k not in (*_NGRAMS, "context")}
    request = absolute(shared.without("model.").replace(under("model", **values)))
    spec = spec_of(request.model.name)
    if spec.takes_ngrams:
        request = request.replace(under("model", **{"ngram_order": 0} | common))
    elif any(map(common.get, ("ngram_order", "count_order", "recall"))):
        raise InputError(f"{label} cannot have n-grams, and they go to all entrants or to none.")
    if shared.model.size in spec.sizes and not trained:
        request = request.replace({"model.size": shared.model.size})
    fixed = trained or not spec.sizes or bool({"model.size", "model.width"} & set(given))
    return Entrant(label, spec, request.replace(given), fixed)


def match_sizes(entrants: list[Entrant], vocabulary: Vocabulary) -> list[Entrant]:
    """Each gets the first one's depth and heads, and the width that comes nearest to its count."""
    first = entrants[0]
    target, config = first.parameters(vocabulary), first.spec.shape(first.request)
    shape = (
        {"layers": config.layers, "heads": config.heads} if config else {"layers": 2, "heads": 2}
    )
    return [
        entrant
        if entrant.fixed or entrant.parameters(vocabulary) == target
        else _fit_width(entrant, shape, target, vocabulary)
        for entrant in entrants
    ]


def _fit_width(
    entrant: Entrant, shape: dict[str, int], target: int, vocabulary: Vocabulary
) -> Entrant:
    unsized = entrant.request.without("model.size").without("model.width")
    step = 2 * unsized.model.options.get("heads", shape["heads"])
    widths = range(step, 16384, step)

    def at(width: int) -> Entrant:
        options = under("model", **entrant.spec.resized(unsized, **shape, width=width))
        return replace(entrant, request=unsized.replace({"model.size": None} | options))

    above = bisect_left(widths, target, key=lambda width: at(width).parameters(vocabulary))
    nearest = map(at, widths[max(above - 1, 0) : above + 1])
    return min(nearest, key=lambda sized: abs(sized.parameters(vocabulary) - target))
