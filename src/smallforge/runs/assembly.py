"""From a run's settings and record to its model, and from that model to what is stored of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from smallforge.config.settings import Settings
from smallforge.data.vocabulary import Vocabulary
from smallforge.models import registry
from smallforge.models.language_model import LanguageModel
from smallforge.models.lora import add_adapters, merged_weights
from smallforge.models.own_class import OwnModel
from smallforge.models.pretrained import from_description, load_pretrained
from smallforge.runs.checkpoints import list_checkpoints
from smallforge.runs.custom_code import CustomCode, trusted_settings
from smallforge.runs.folder import WEIGHTS, RunFolder
from smallforge.runs.tensors import Damaged, Tensors, checksum, load_into, read_tensors, weights_of
from smallforge.system.errors import InputError


def stored_tensors(model: LanguageModel, settings: Settings) -> Tensors:
    """What a weights file holds: everything, or under LoRA only what can change."""
    tensors = weights_of(model.core)
    if not settings.lora.enabled:
        return tensors
    buffers = dict(model.core.named_buffers())
    return {name: t for name, t in tensors.items() if t.requires_grad or name in buffers}


def build_plain(
    settings: Settings,
    vocabulary: Vocabulary,
    record: dict[str, Any],
    module: nn.Module | None = None,
) -> LanguageModel:
    """The architecture with fresh weights, or `module` as it is."""
    seq_len, translates = settings.training.seq_len, settings.data.source_lang is not None
    if module is not None:
        if isinstance(module, LanguageModel):
            return module
        return OwnModel(module, vocabulary.size, seq_len, translates=translates)
    if settings.model.name == registry.TRANSFORMERS:
        return from_description(record["transformers"], settings.model.options.get("dropout", 0.0))
    pad_id = vocabulary.pad_id if translates else None
    return registry.build(settings.model, vocabulary.size, seq_len, pad_id)


def assemble(
    folder: RunFolder,
    settings: Settings,
    vocabulary: Vocabulary,
    record: dict[str, Any],
    device: torch.device,
    trust: CustomCode,
) -> LanguageModel:
    """The run's model, ready for `stored_tensors` to be loaded into it."""
    settings = trusted_settings(folder, settings, trust)
    if not settings.lora.enabled:
        return build_plain(settings, vocabulary, record, trust.module).to(device)
    model: LanguageModel
    if "base_checksum" in record:
        assert settings.base.path
        model = pretrained = load_pretrained(settings.base.path, settings.model.options["dropout"])
        if checksum(weights_of(model.core)) != record["base_checksum"]:
            raise InputError(
                f"{settings.base.path} has changed since {folder.path} was trained on top of it. "
                "Set base.path in its settings.yaml to a copy of the earlier weights."
            )
        pretrained.grow_vocabulary(vocabulary.size)
    else:
        model = build_plain(settings, vocabulary, record, trust.module)
        load_into(weights_of(model.core), read_tensors(folder.base)[0], folder.base)
    return adapt(model, settings, vocabulary, record, device)


def adapt(
    model: LanguageModel,
    settings: Settings,
    vocabulary: Vocabulary,
    record: dict[str, Any],
    device: torch.device,
) -> LanguageModel:
    new_tokens = range(record.get("first_new_token", vocabulary.size), vocabulary.size)
    add_adapters(
        model.core, settings.lora, vocabulary.size, device, record.get("fresh", ()), new_tokens
    )
    return model.to(device)


@dataclass
class Loaded:
    folder: RunFolder
    settings: Settings
    record: dict[str, Any]
    vocabulary: Vocabulary
    model: LanguageModel

    def merged(self, trust: CustomCode) -> "Loaded":
        """The same model with its adapters folded in."""
        if not self.settings.lora.enabled:
            return self
        lora = self.settings.lora.model_copy(update={"enabled": False, "quantize": False})
        settings = self.settings.model_copy(update={"lora": lora})
        plain = assemble(
            self.folder, settings, self.vocabulary, self.record, torch.device("cpu"), trust
        )
        own, merged = weights_of(plain.core), merged_weights(self.model.core)
        load_into(own, {name: merged[name] for name in own}, "The merged model")
        plain.to(next(self.model.parameters()).device)
        return Loaded(self.folder, settings, self.record, self.vocabulary, plain.eval())


def find_weights(path: Path) -> tuple[Path, Path | None]:
    """The run folder that `path` is or lies in, and the weights that it singles out."""
    inner = path / WEIGHTS if path.is_dir() else path
    if inner.is_file() and inner.name == WEIGHTS and not RunFolder(path).holds_run:
        for parent in inner.absolute().parents[1:3]:
            if RunFolder(parent).holds_run:
                return parent, inner
    return path, None


def open_run(path: Path, device: torch.device, trust: CustomCode) -> Loaded:
    """A run's best weights, or those of the folder inside it that `path` names."""
    root, chosen = find_weights(path)
    folder = RunFolder.existing(root)
    record, settings = folder.read_record(), folder.read_settings()
    candidates = [folder.best, folder.final, *(c / WEIGHTS for c in list_checkpoints(folder)[::-1])]
    found = [file for file in candidates if file.is_file()]
    if not (file := chosen or next(iter(found), None)):
        raise InputError(f"{folder.path} has saved no weights yet. Run: {folder.resume_command}")
    vocabulary = Vocabulary.load(folder.path)
    with torch.random.fork_rng([]):
        model = assemble(folder, settings, vocabulary, record, device, trust)
    try:
        weights, _ = read_tensors(file)
    except Damaged as error:
        others = " or ".join(str(other.parent) for other in found if other != file)
        raise Damaged(
            f"{error} Restore it from a copy{others and f', or open {others}'}."
        ) from None
    load_into(stored_tensors(model, settings), weights, file)
    return Loaded(folder, settings, record, vocabulary, model.eval())
