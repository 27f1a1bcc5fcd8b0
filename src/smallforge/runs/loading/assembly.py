"""Builds a run's model from its settings and record, and selects the weights that are stored."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import ValidationError

from smallforge.config.model_names import names_code
from smallforge.config.settings import Settings
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.models.adapters.lora import add_adapters, merged_weights, non_text_layers
from smallforge.models.architectures.registry import architecture
from smallforge.models.huggingface.encoder import Encoder, Head
from smallforge.models.huggingface.lookahead import describe_leak, sees_the_future
from smallforge.models.huggingface.model import config_of
from smallforge.models.huggingface.pretrained import load_pretrained
from smallforge.models.language_model import LanguageModel
from smallforge.models.specs import ModelSpec
from smallforge.models.subclasses import stored_spec
from smallforge.runs.checkpoints import list_checkpoints
from smallforge.runs.custom_code import CustomCode, trusted_settings
from smallforge.runs.folder import WEIGHTS, RunFolder
from smallforge.runs.loading.stacked import Beneath
from smallforge.runs.record import Origin, RunRecord
from smallforge.runs.tensors import Damaged, Tensors, checksum, load_into, read_tensors, weights_of
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import log
from smallforge.system.downloads import model_revision
from smallforge.system.errors import InputError


def stored_tensors(model: LanguageModel, settings: Settings) -> Tensors:
    """What a weights file holds: everything, or under LoRA only what can change."""
    tensors = weights_of(model.core)
    if not settings.lora.enabled:
        return tensors
    buffers = dict(model.core.named_buffers())
    return {name: t for name, t in tensors.items() if t.requires_grad or name in buffers}


def spec_of_run(
    folder: RunFolder, settings: Settings, record: RunRecord, code: CustomCode
) -> ModelSpec:
    settings = trusted_settings(folder, settings, code)
    name = settings.model.name
    if not (record.transformers or names_code(name)):
        architecture(name)  # a run that has begun never sends us to a config outside it
    return stored_spec(settings, code.module, record.transformers)


def assemble(
    folder: RunFolder,
    settings: Settings,
    spec: ModelSpec,
    vocabulary: Vocabulary,
    origin: Origin,
    device: torch.device,
    held: torch.dtype = torch.float32,
) -> LanguageModel:
    """The run's model, ready for `stored_tensors` to be loaded into it."""
    if not settings.lora.enabled:
        return spec.build(settings, vocabulary).to(device)
    model: LanguageModel
    if origin.base_checksum and spec.is_encoder:
        model = _encoder_on_its_base(folder, settings, origin)
    elif origin.base_checksum:
        dropout = settings.model.options.get("dropout", 0.0)
        name = settings.base.path or ""
        revision = origin.base_revision and model_revision(name, origin.base_revision)
        # A file of mixed precisions loads in one of them, and smallforge 0.1.0 took float32.
        for as_stored in (True, False):
            pretrained = load_pretrained(name, dropout, as_stored=as_stored, revision=revision)
            if checksum(weights_of(pretrained.core), widened=True) == origin.base_checksum:
                break
        else:
            raise _changed_base(folder, settings)
        pretrained.grow_vocabulary(vocabulary.size)
        model = pretrained
    else:
        model = spec.build(settings, vocabulary)
        _load_stored_base(weights_of(model.core), folder, settings, spec, vocabulary)
    return adapt(model, settings, vocabulary, origin, device, held)


def _load_stored_base(
    own: Tensors, folder: RunFolder, settings: Settings, spec: ModelSpec, vocabulary: Vocabulary
) -> None:
    """Load the frozen weights in `base/`. If it holds an earlier run's adapters, merge those."""
    tensors, note = read_tensors(folder.base)
    if note is None:
        load_into(own, tensors, folder.base)
        return
    try:
        beneath = Beneath.model_validate(note)
    except ValidationError:
        beneath = None
    if not (beneath and beneath.lora.enabled and beneath.origin.base_checksum):
        raise Damaged(f"{folder.base} does not name the model that its adapters belong to.")
    base = settings.base.model_copy(update={"path": beneath.base})
    earlier = settings.model_copy(update={"base": base, "lora": beneath.lora})
    model = assemble(folder, earlier, spec, vocabulary, beneath.origin, torch.device("cpu"))
    load_into(stored_tensors(model, earlier), tensors, folder.base)
    merged = merged_weights(model.core)
    load_into(own, {name: merged[name] for name in own.keys() & merged.keys()}, folder.base)


def _encoder_on_its_base(folder: RunFolder, settings: Settings, origin: Origin) -> Encoder:
    name = settings.base.path or ""
    revision = origin.base_revision and model_revision(name, origin.base_revision)
    body = load_pretrained(name, 0.0, revision=revision, encoder="body")
    head = Head.of(config_of(origin.transformers or {}))
    if not (head and isinstance(body, Encoder)):
        raise _changed_base(folder, settings)
    if checksum(body.body_weights()) != origin.base_checksum:
        raise _changed_base(folder, settings)
    model = body.with_head(head)
    model.set_dropout(settings.model.options.get("dropout", 0.0))
    return model


def _changed_base(folder: RunFolder, settings: Settings) -> InputError:
    return InputError(
        f"{settings.base.path} has changed since {folder.path} was trained on top of it. "
        "Set base.path in its settings.yaml to a copy of the earlier weights."
    )


def held_precision(settings: Settings, accelerator: Accelerator) -> torch.dtype:
    """The dtype of frozen layers. A time budget chooses bfloat16 before the accelerator is set."""
    is_bf16 = accelerator.dtype == torch.bfloat16 or (
        settings.training.precision == "bf16" and accelerator.device.type == "cpu"
    )
    return torch.bfloat16 if is_bf16 else torch.float32


def adapt(
    model: LanguageModel,
    settings: Settings,
    vocabulary: Vocabulary,
    origin: Origin,
    device: torch.device,
    held: torch.dtype,
) -> LanguageModel:
    new_tokens = range(origin.first_new_token or vocabulary.size, vocabulary.size)
    tokens = [*new_tokens, *vocabulary.tokenizer.ids_of(settings.lora.trained_tokens)]
    spared = non_text_layers(model.core) if origin.text_adapters_only else []
    add_adapters(
        model.core, settings.lora, vocabulary.size, device, origin.fresh, tokens, held, spared
    )
    return model.to(device)


@dataclass
class Loaded:
    folder: RunFolder
    settings: Settings
    record: RunRecord
    vocabulary: Vocabulary
    spec: ModelSpec
    model: LanguageModel

    def merged(self) -> "Loaded":
        """The same model with its adapters folded in."""
        if not self.settings.lora.enabled:
            return self
        lora = self.settings.lora.model_copy(update={"enabled": False, "quantize": False})
        settings = self.settings.model_copy(update={"lora": lora})
        plain = assemble(
            self.folder, settings, self.spec, self.vocabulary, self.record, torch.device("cpu")
        )
        own, merged = weights_of(plain.core), merged_weights(self.model.core)
        load_into(own, {name: merged[name] for name in own}, "The merged model")
        plain.to(next(self.model.parameters()).device)
        return replace(self, settings=settings, model=plain.eval())


def find_weights(path: Path) -> tuple[Path, Path | None]:
    """The run folder that `path` is or lies in, and the weights that it singles out."""
    inner = path / WEIGHTS if path.is_dir() else path
    if inner.is_file() and inner.name == WEIGHTS and not RunFolder(path).holds_run:
        for parent in inner.absolute().parents[1:3]:
            if RunFolder(parent).holds_run:
                return parent, inner
    return path, None


def open_run(path: Path, device: torch.device, code: CustomCode) -> Loaded:
    """A run's best weights, or those of the folder inside it that `path` names."""
    root, chosen = find_weights(path)
    folder = RunFolder.existing(root)
    record, settings = folder.read_record(), folder.read_settings()
    candidates = [folder.best, folder.final, *(c / WEIGHTS for c in list_checkpoints(folder)[::-1])]
    found = [file for file in candidates if file.is_file()]
    if not (file := chosen or next(iter(found), None)):
        raise InputError(f"{folder.path} has saved no weights yet. Run: {folder.resume_command}")
    vocabulary, spec = Vocabulary.load(folder.path), spec_of_run(folder, settings, record, code)
    with torch.random.fork_rng([]):
        model = assemble(folder, settings, spec, vocabulary, record, device)
    try:
        weights, _ = read_tensors(file)
    except Damaged as error:
        others = " or ".join(str(other.parent) for other in found if other != file)
        raise Damaged(
            f"{error} Restore it from a copy{others and f', or open {others}'}."
        ) from None
    load_into(stored_tensors(model, settings), weights, file)
    if sees_the_future(model):
        log.warning("%s", describe_leak(f"The model of {folder.path}"))
    return Loaded(folder, settings, record, vocabulary, spec, model.eval())
