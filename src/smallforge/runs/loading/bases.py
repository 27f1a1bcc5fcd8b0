"""Opens the base that a run starts from: a run, a file of weights or a Hugging Face model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from smallforge.config.settings import Settings
from smallforge.data.source_kinds import data_situation
from smallforge.data.tokenization.encoders import encoder_vocabulary
from smallforge.data.tokenization.huggingface import translator_vocabulary
from smallforge.data.tokenization.specs import existing_tokenizer, full_hub_name
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.models.adapters.lora import vocabulary_layers
from smallforge.models.huggingface.encoder import Encoder
from smallforge.models.huggingface.model import HuggingFaceModel
from smallforge.models.huggingface.pretrained import load_pretrained, wrap
from smallforge.models.language_model import LanguageModel
from smallforge.models.ngram.head import NGRAM_MODEL_TENSORS
from smallforge.models.specs import huggingface_spec, spec_of
from smallforge.models.subclasses import with_shape_as_built
from smallforge.runs.checkpoints import best_note
from smallforge.runs.custom_code import CustomCode, trusted_settings
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import Loaded, find_weights, open_run, stored_tensors
from smallforge.runs.loading.licences import stated_licence
from smallforge.runs.loading.stacked import Beneath, EarlierAdapters
from smallforge.runs.loading.weight_files import CUSTOM_CLASS, SUFFIXES, read_weights
from smallforge.runs.record import Origin
from smallforge.runs.tensors import (
    Tensors,
    checksum,
    load_into,
    mismatches,
    weights_of,
)
from smallforge.system import downloads
from smallforge.system.console import log
from smallforge.system.errors import InputError


@dataclass
class Base:
    name: str
    weights: Tensors = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    settings: Settings | None = None
    """Those of the earlier run."""
    pretrained: HuggingFaceModel | None = None
    from_huggingface: bool = False
    """Whether `transformers` can load it again by name, so that adapters need no copy of it."""
    val_loss: float | None = None
    """The best of the earlier run."""
    licence: str | None = None
    revision: str | None = None
    """Its commit, if `transformers` loaded it from the Hub."""
    adapters: EarlierAdapters | None = None
    """The earlier run's, if a LoRA run can store them in place of its merged weights."""

    def __post_init__(self) -> None:
        self.vocab_size = self.vocabulary.size if self.vocabulary else None
        loaded = self.pretrained
        self.spec = huggingface_spec(loaded.description, loaded) if loaded else None
        """None leaves the architecture to the settings."""


def open_base(settings: Settings, code: CustomCode, *, to_use: bool = False) -> Base:
    """`to_use` is for a model that will not be trained, so that a classifier keeps its head."""
    name = settings.base.path or ""
    path = Path(name).expanduser()
    if not path.exists():
        path = _fetch(name) or path
    dropout = settings.model.options.get("dropout", 0.0)
    if RunFolder(find_weights(path)[0]).holds_run:
        adapted = open_run(path, torch.device("cpu"), code)
        run = adapted.merged()
        earlier = trusted_settings(run.folder, run.settings, code)
        earlier = with_shape_as_built(earlier) if code.module is None else earlier
        pretrained = run.model if isinstance(run.model, HuggingFaceModel) else None
        if pretrained and not isinstance(pretrained, Encoder):
            pretrained = wrap(pretrained.core, dropout)
        weights, loss = weights_of(run.model.core), best_note(run.folder).get("val_loss")
        return Base(
            name,
            weights,
            run.vocabulary,
            earlier,
            pretrained,
            val_loss=loss,
            licence=run.record.base_licence,
            adapters=_adapters_of(adapted, weights) if settings.lora.enabled else None,
        )
    if path.is_file():
        beside = path.with_name("tokenizer.json")
        vocabulary = Vocabulary(Tokenizer.load(beside)) if beside.is_file() else None
        return Base(name, read_weights(path), vocabulary)
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(
            f"{name} is neither a run folder nor a transformers model. Check the path."
        )
    name = str(path) if path.is_dir() else full_hub_name(name)
    narrow = settings.lora.quantize or settings.training.precision == "bf16"
    as_stored = settings.lora.enabled and narrow
    revision = downloads.model_revision(name)
    pretrained = load_pretrained(
        name,
        dropout,
        code.trusted,
        as_stored=as_stored,
        revision=revision,
        encoder="classifier" if to_use else "body" if _may_be_encoder(settings) else None,
    )
    if isinstance(pretrained, Encoder):
        vocabulary = encoder_vocabulary(name, revision)
    elif pretrained.translates:
        vocabulary = translator_vocabulary(name, pretrained.module.config)
    else:
        has_tokenizer = not path.is_dir() or (path / "tokenizer.json").is_file()
        tokenizer = existing_tokenizer(name) if has_tokenizer else None
        vocabulary = Vocabulary(tokenizer) if tokenizer else None
    licence = stated_licence(name)
    return Base(
        name,
        {},
        vocabulary,
        None,
        pretrained,
        from_huggingface=True,
        licence=licence,
        revision=revision,
    )


def _adapters_of(run: Loaded, merged: Tensors) -> EarlierAdapters | None:
    """A base in a folder may move, and 4-bit weights may differ by device, so neither serves."""
    record, settings = run.record, run.settings
    is_pinned = record.base_checksum and record.base_revision
    if not is_pinned or settings.lora.quantize or run.spec.is_encoder:
        return None
    origin = Origin(**{name: getattr(record, name) for name in Origin.model_fields})
    beneath = Beneath(base=settings.base.path or "", lora=settings.lora, origin=origin)
    tensors = stored_tensors(run.model, settings)
    return EarlierAdapters(tensors, beneath, run.vocabulary.size, checksum(merged))


def _may_be_encoder(settings: Settings) -> bool:
    """False for running text, if the user insists on next tokens, and for a released run."""
    training = settings.training
    if training.task:
        return training.task in ("labels", "fields")
    if training.allow_leak or settings.data.reader_version < 3:
        return False
    return data_situation(settings.data).get("tables", bool(settings.data.datasets))


def _fetch(name: str) -> Path | None:
    """A pushed run or a single file. None leaves the name to `transformers`."""
    owner, repository, file = (*full_hub_name(name).split("/", 2), "", "")[:3]
    repository = f"{owner}/{repository}"
    if not downloads.could_be_repository(repository) or repository.endswith(SUFFIXES):
        raise InputError(
            f"There is no run, file or model {name}. Check the path, or give OWNER/NAME."
        )
    if (
        downloads.fetch_optional(repository, "run.json")
        and (path := downloads.fetch_run(repository) / file).exists()
    ):
        return path
    if not file:
        return None
    for beside in ("tokenizer.json", "tokenizer_config.json"):
        downloads.fetch_optional(repository, Path(file).with_name(beside).as_posix())
    return downloads.fetch_file(repository, file)


def load_base(
    model: LanguageModel, base: Base, settings: Settings, vocabulary: Vocabulary
) -> Origin:
    """Give `model` the base's weights, which the base then lets go of."""
    record: dict[str, Any] = {"base_licence": base.licence} if base.licence else {}
    record |= {"base_revision": base.revision} if base.revision else {}
    reset = settings.base.reset_embeddings
    if not reset and base.vocabulary and not _extends(vocabulary, base.vocabulary):
        raise InputError(
            f"The tokenizer is not that of {base.name}, so its embeddings would mean other tokens. "
            "Leave --tokenizer out, or pass --reset-embeddings."
        )
    if isinstance(model, Encoder):
        if base.from_huggingface and settings.lora.enabled:
            record["base_checksum"] = checksum(model.body_weights())
        head = [f"{layer}.{part}" for layer in model.head_layers for part in ("weight", "bias")]
        return Origin(**record, transformers=model.description, fresh=head)
    if isinstance(model, HuggingFaceModel):
        if base.from_huggingface and settings.lora.enabled:
            record["base_checksum"] = checksum(weights_of(model.core), widened=True)
        model.grow_vocabulary(vocabulary.size)
        record["transformers"] = model.description
    own = weights_of(model.core)
    ends = vocabulary_layers(model.core, vocabulary.size)
    by_token = [name for name in own if name.rpartition(".")[0] in ends]
    fresh = [name for name in own if reset and (name in by_token or ".ngrams." in name)]
    if base.pretrained:
        for name in fresh:
            own[name].data = torch.nn.init.normal_(own[name].data.float(), std=0.02)
    else:
        fresh += _load_matching(model, base, settings, by_token, fresh)
    base.weights = {}
    return Origin(**record, fresh=fresh, first_new_token=base.vocab_size or vocabulary.size)


def _extends(new: Vocabulary, old: Vocabulary) -> bool:
    return new.tokenizer.extends(old.tokenizer) and new.output.extends(old.output)


def _load_matching(
    model: LanguageModel, base: Base, settings: Settings, by_token: list[str], reset: list[str]
) -> list[str]:
    """Returns the names of the tensors that found no match."""
    everything = weights_of(model.core)
    tied = set(model.core.state_dict()) - set(everything)
    own = {name: tensor for name, tensor in everything.items() if name not in reset}
    stored = {n: t for n, t in base.weights.items() if n not in reset and n not in tied}
    fitted = {name for name in (*own, *stored) if name.startswith(NGRAM_MODEL_TENSORS)}
    if fitted & set(mismatches(own, stored)):  # they are made anew from the data, or left out
        own, stored = ({n: t for n, t in d.items() if n not in fitted} for d in (own, stored))
    for name in set(by_token) & set(own) & set(stored):
        old, missing = stored[name], len(own[name]) - len(stored[name])
        if missing > 0 and len(old) == base.vocab_size:  # tokens were added, for a chat template
            stored[name] = torch.cat(
                [old, old.mean(dim=0, keepdim=True).expand(missing, *old.shape[1:])]
            )
    skipped = mismatches(own, stored) if settings.base.partial else {}
    # A run's own weights are always those of one of our models.
    otherwise = (
        "" if base.settings or spec_of(settings.model.name).runs_code else f"\n{CUSTOM_CLASS}"
    )
    if skipped and all(name in skipped for name in own):
        raise InputError(
            f"No tensor of {base.name} fits this model. Check --model and --size.{otherwise}"
        )
    for name, why in skipped.items():
        log.warning("Skipped %s: %s.", name, why)
    load_into(
        {name: tensor for name, tensor in own.items() if name not in skipped},
        {name: tensor for name, tensor in stored.items() if name not in skipped},
        base.name,
        "Match it with --model, --size and --tokenizer, or pass --partial to load what fits, "
        f"or --reset-embeddings for a new vocabulary.{otherwise}",
    )
    return [name for name in skipped if name in own]
