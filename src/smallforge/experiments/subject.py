"""The model that an experiment is about: a name, a class, a run or a Hub model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from smallforge.config.settings import Settings
from smallforge.data.tokenizer import Tokenizer
from smallforge.data.tokenizer_specs import full_hub_name
from smallforge.data.vocabulary import Vocabulary
from smallforge.models import registry
from smallforge.models.language_model import LanguageModel
from smallforge.models.pretrained import Pretrained, from_description
from smallforge.runs.assembly import build_plain
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.tensors import Tensors, load_into, weights_of
from smallforge.system import downloads
from smallforge.system.errors import InputError
from smallforge.training.bases import open_base

UNTRAINED_VOCABULARY = 101


@dataclass
class Subject:
    build: Callable[[], LanguageModel]
    """Makes the architecture with fresh weights."""
    vocabulary: Vocabulary
    seq_len: int
    weights: Tensors | None = None
    folder: RunFolder | None = None
    settings: Settings | None = None
    """Those of its run."""

    def copy(self, seed: int = 0) -> LanguageModel:
        """The model with its trained weights, if it has any, on the CPU and in eval mode."""
        torch.manual_seed(seed)
        model = self.build()
        if self.weights is not None:
            load_into(weights_of(model.core), self.weights, "The model's weights")
        return model.eval()


def is_trained(name: str) -> bool:
    if name.lower() in registry.ARCHITECTURES or (
        registry.is_own(name) and not Path(name).exists()
    ):
        return False
    return Path(name).expanduser().exists() or downloads.could_be_repository(full_hub_name(name))


def open_subject(settings: Settings, trust_code: bool = False) -> Subject:
    name, seq_len = settings.model.name, settings.training.seq_len
    if not is_trained(name):
        if not registry.is_own(name):
            settings.model.name = name = name.lower()
            if registry.architecture(name).translates:
                settings.data.fill(source_lang="source")
        ids = Vocabulary(Tokenizer.of_ids(settings.data.vocab_size or UNTRAINED_VOCABULARY))
        return Subject(lambda: build_plain(settings, ids, {}), ids, seq_len)
    settings.base.path = name
    base = open_base(settings, CustomCode(trust_code))
    earlier, vocabulary = base.settings, base.vocabulary
    if vocabulary is None or not (earlier or base.pretrained):
        raise InputError(f"{name} comes without its architecture or tokenizer. Name a run instead.")
    path = Path(name).expanduser()
    folder = RunFolder(path) if RunFolder(path).holds_run else None
    if earlier and settings.training.is_open("seq_len"):
        seq_len = earlier.training.seq_len
    if isinstance(base.pretrained, Pretrained):
        description, weights = base.pretrained.description, weights_of(base.pretrained.core)
        return Subject(
            lambda: from_description(description, 0.0),
            vocabulary,
            seq_len,
            weights,
            folder,
            earlier,
        )
    assert earlier
    return Subject(
        lambda: build_plain(earlier, vocabulary, {}),
        vocabulary,
        seq_len,
        base.weights,
        folder,
        earlier,
    )
