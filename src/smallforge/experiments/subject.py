"""The model that an experiment is about: a name, a class, a run or a Hub model."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from smallforge.config.paths import absolute
from smallforge.config.request import Request
from smallforge.config.settings import Settings
from smallforge.data.tokenizer import Tokenizer
from smallforge.data.tokenizer_specs import full_hub_name
from smallforge.data.vocabulary import Vocabulary
from smallforge.models.language_model import LanguageModel
from smallforge.models.registry import ARCHITECTURES
from smallforge.models.specs import ModelSpec, ReadyModule, Transformers, spec_of
from smallforge.runs.bases import open_base
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.tensors import Tensors, load_into, weights_of
from smallforge.system import downloads
from smallforge.system.errors import InputError

UNTRAINED_VOCABULARY = 101


@dataclass
class Subject:
    spec: ModelSpec
    settings: Settings
    """What it is built by."""
    vocabulary: Vocabulary
    seq_len: int
    weights: Tensors | None = None
    folder: RunFolder | None = None
    run_settings: Settings | None = None

    @classmethod
    def of_module(cls, module: nn.Module, settings: Settings, vocabulary: Vocabulary) -> "Subject":
        return cls(_Copies(module), settings, vocabulary, settings.training.seq_len)

    def build(self) -> LanguageModel:
        """The architecture with fresh weights."""
        return self.spec.build(self.settings, self.vocabulary)

    def copy(self, seed: int = 0) -> LanguageModel:
        """The model with its trained weights, if it has any, on the CPU and in eval mode."""
        torch.manual_seed(seed)
        model = self.build()
        if self.weights is not None:
            load_into(weights_of(model.core), self.weights, "The model's weights")
        return model.eval()


class _Copies(ReadyModule):
    """Experiments change a model, so each gets its own."""

    def module_for(self, arguments: dict[str, Any]) -> nn.Module:
        return copy.deepcopy(self.module).cpu()


def is_trained(name: str) -> bool:
    if name.lower() in ARCHITECTURES or (":" in name and not Path(name).exists()):
        return False
    return Path(name).expanduser().exists() or downloads.could_be_repository(full_hub_name(name))


def open_subject(request: Request, trust_code: bool = False) -> Subject:
    name, seq_len = request.model.name, request.training.seq_len
    if not is_trained(name):
        request = absolute(request)
        ids = Vocabulary(Tokenizer.of_ids(request.data.vocab_size or UNTRAINED_VOCABULARY))
        return Subject(spec_of(request.model.name), request, ids, seq_len)
    base = open_base(request.replace({"base.path": name}), CustomCode(trust_code))
    earlier, vocabulary = base.settings, base.vocabulary
    if vocabulary is None or not (earlier or base.pretrained):
        raise InputError(f"{name} comes without its architecture or tokenizer. Name a run instead.")
    path = Path(name).expanduser()
    folder = RunFolder(path) if RunFolder(path).holds_run else None
    if earlier and request.training.is_open("seq_len"):
        seq_len = earlier.training.seq_len
    if loaded := base.pretrained:
        spec, weights = Transformers(loaded.description), weights_of(loaded.core)
        return Subject(spec, Settings(), vocabulary, seq_len, weights, folder, earlier)
    assert earlier
    built_by = spec_of(earlier.model.name), earlier
    return Subject(*built_by, vocabulary, seq_len, base.weights, folder, earlier)
