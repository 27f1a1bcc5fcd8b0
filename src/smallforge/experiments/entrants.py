"""The entrants of a comparison, brought to one size."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch

from smallforge.config.layering import parse_overrides
from smallforge.config.settings import ModelSettings, Settings
from smallforge.data.vocabulary import Vocabulary
from smallforge.experiments.subject import Subject, is_trained
from smallforge.models import registry
from smallforge.runs.assembly import build_plain
from smallforge.runs.custom_code import CustomCode, trusted_settings
from smallforge.runs.folder import RunFolder
from smallforge.system.errors import InputError

_NGRAMS = ("ngram_order", "ngram_rows", "ngram_dropout")


@dataclass
class Entrant:
    label: str
    settings: Settings
    fixed: bool
    """Whether its size is not ours to choose."""

    def subject(self, vocabulary: Vocabulary) -> Subject:
        seq_len = self.settings.training.seq_len
        return Subject(lambda: build_plain(self.settings, vocabulary, {}), vocabulary, seq_len)

    def parameters(self, vocabulary: Vocabulary) -> int:
        """Without n-gram tables, whose size follows the width and which cost no arithmetic."""
        with torch.device("cpu" if registry.is_own(self.settings.model.name) else "meta"):
            model = self.subject(vocabulary).build()
        return sum(w.numel() for name, w in model.named_parameters() if ".ngrams." not in name)


def parse_entrant(label: str, shared: Settings, trust_code: bool) -> Entrant:
    """`NAME` or `NAME,key=value,...`. A run enters with its architecture, and is trained afresh."""
    name, *changes = label.split(",")
    given: dict[str, Any] = {
        k.removeprefix("model."): v
        for k, v in parse_overrides(f"model.{c}" for c in changes).items()
    }
    common = shared.model.options
    if set(given) & set(_NGRAMS):
        raise InputError(
            f"{label}: n-grams go to all entrants or to none. Use --set model.ngram_order=N."
        )
    if is_trained(name):
        folder = RunFolder(name)
        if not folder.holds_run or folder.read_settings().model.name == registry.TRANSFORMERS:
            raise InputError(
                f"{name} cannot enter: compare trains built-in models and your own classes from "
                "scratch."
            )
        earlier = trusted_settings(folder, folder.read_settings(), CustomCode(trust_code)).model
        values = {k: v for k, v in earlier.model_dump().items() if k not in (*_NGRAMS, "context")}
        name, fixed = earlier.name, True
    elif registry.is_own(name):
        values, fixed = {"name": name}, True
    else:
        sizes = registry.architecture(name.lower()).sizes
        values = {
            "name": name.lower(),
            "size": shared.model.size if shared.model.size in sizes else None,
        }
        fixed = bool({"size", "width"} & set(given))
    if not registry.is_own(name):
        values = {"ngram_order": 0} | values | common
    elif common.get("ngram_order"):
        raise InputError(f"{label} cannot have n-grams, and they go to all entrants or to none.")
    settings = shared.model_copy(deep=True)
    settings.model = ModelSettings(**values | given)
    return Entrant(label, settings, fixed)


def match_sizes(entrants: list[Entrant], vocabulary: Vocabulary) -> None:
    """Each gets the first one's depth and heads, and the width that comes nearest to its count."""
    first = entrants[0]
    target, shape = first.parameters(vocabulary), {"layers": 2, "heads": 2}
    if not registry.is_own(first.settings.model.name):
        config = registry.configure(first.settings.model, vocabulary.size, 1)
        shape = {"layers": config.layers, "heads": config.heads}
    for entrant in entrants[1:]:
        if not entrant.fixed and entrant.parameters(vocabulary) != target:
            _fit_width(entrant, shape, target, vocabulary)


def _fit_width(
    entrant: Entrant, shape: dict[str, int], target: int, vocabulary: Vocabulary
) -> None:
    model = entrant.settings.model
    base: dict[str, Any] = {"name": model.name, "size": "tiny", **shape, **model.options}
    widths = range(2 * base["heads"], 16384, 2 * base["heads"])

    def count(width: int) -> int:
        entrant.settings.model = ModelSettings.model_validate(base | {"width": width})
        return entrant.parameters(vocabulary)

    above = bisect_left(widths, target, key=count)
    count(min(widths[max(above - 1, 0) : above + 1], key=lambda width: abs(count(width) - target)))
