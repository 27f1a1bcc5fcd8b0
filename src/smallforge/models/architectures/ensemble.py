"""Translators that learn apart from different first weights, and translate together."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...layers.cache import Cache, advance
from ..language_model import Decoder, Features, LanguageModel, Output, ParameterGroups, require
from .translator import SIZES, Translator, TranslatorConfig

MOST_MEMBERS = 16


@dataclass(kw_only=True)
class EnsembleConfig(TranslatorConfig):
    members: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(2 <= self.members <= MOST_MEMBERS, f"members must be from 2 to {MOST_MEMBERS}")


class MeanHead(nn.Module):
    """From the members' states, side by side, to the log of their mean probabilities."""

    def __init__(self, members: list[Translator]) -> None:
        super().__init__()
        self.members = members  # a plain list, so that each weight has one name

    def forward(self, states: Tensor) -> Tensor:
        pairs = zip(self.members, states.chunk(len(self.members), dim=-1), strict=True)
        log_p = torch.stack([member.head(own).float().log_softmax(-1) for member, own in pairs])
        return log_p.logsumexp(dim=0) - math.log(len(self.members))


class Ensemble(Decoder):
    Config, sizes = EnsembleConfig, SIZES
    config: EnsembleConfig
    head: MeanHead
    translates = True

    def __init__(self, config: EnsembleConfig) -> None:
        LanguageModel.__init__(self)  # the input layers and the heads are the members' own
        self.config, self.window = config, config.context
        members = [Translator(config) for _ in range(config.members)]
        # What a `ModuleList` holds would be taken for blocks, to shard or to compile.
        self.members = nn.ModuleDict({str(index): each for index, each in enumerate(members)})
        self.head = MeanHead(members)

    def read(self, source: Tensor) -> Cache:
        cache = Cache()
        for index, member in enumerate(self.head.members):
            _store(member.read(source), cache, f"{index}.")
        return cache

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        assert cache is not None, "a translator goes on from `read(source)`"
        states = []
        for index, member in enumerate(self.head.members):
            own = _part_of(cache, f"{index}.")
            states.append(member.features(ids, own, scored).states)
            _store(own, cache, f"{index}.")
        advance(cache, ids.shape[1])
        return Features(torch.cat(states, dim=-1))

    def forward(self, source: Tensor, target: Tensor) -> Output:  # type: ignore[override]
        return Output(self.head(self.features(target, self.read(source)).states))

    def parameter_groups(self) -> ParameterGroups:
        groups = ParameterGroups({}, {}, {}, {})
        for index, member in enumerate(self.head.members):
            for kind, group in vars(member.parameter_groups()).items():
                vars(groups)[kind] |= {f"members.{index}.{name}": w for name, w in group.items()}
        return groups


def _store(part: Cache, whole: Cache, prefix: str) -> None:
    """One flat cache holds every member's, so that beam search reorders them all."""
    whole.source |= {prefix + name: tensor for name, tensor in part.source.items()}
    whole.states |= {prefix + name: state for name, state in part.states.items()}


def _part_of(whole: Cache, prefix: str) -> Cache:
    part, start = Cache(), len(prefix)
    part.length = whole.length
    part.source = {name[start:]: t for name, t in whole.source.items() if name.startswith(prefix)}
    part.states |= {name[start:]: s for name, s in whole.states.items() if name.startswith(prefix)}
    return part
