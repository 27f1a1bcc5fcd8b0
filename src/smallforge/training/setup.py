"""From settings to a loop that is ready to run: afresh, or where a run folder left off."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from smallforge.config.settings import Settings
from smallforge.data.batches import Examples, Feed
from smallforge.data.corpus import load_corpus
from smallforge.data.examples import examples_of, warn_of_dropped_rows
from smallforge.data.stored import Corpus
from smallforge.data.vocabulary import Vocabulary
from smallforge.models import registry
from smallforge.models.language_model import Decoder, LanguageModel
from smallforge.models.lora import count_parameters, vocabulary_layers
from smallforge.runs.assembly import adapt, assemble, build_plain
from smallforge.runs.checkpoints import Checkpoint, save_weights
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.tensors import weights_of
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.system.machine import Machine
from smallforge.training import defaults
from smallforge.training.bases import Base, inherit, load_base, open_base
from smallforge.training.budget import Planner
from smallforge.training.job import Hooks
from smallforge.training.loop import Loop
from smallforge.training.parallel import sharding_blocks, shards_model
from smallforge.training.saving import restore
from smallforge.training.schedule import Schedule, warmup_steps


@dataclass
class Ready:
    loop: Loop
    val: Examples
    record: dict[str, Any]


def read_data(
    settings: Settings, machine: Machine, trust: CustomCode
) -> tuple[Corpus, Base | None]:
    base = open_base(settings, trust) if settings.base.path else None
    given = inherit(settings, base) if base else None
    defaults.check_task(settings)
    corpus = load_corpus(
        settings.data, given, enough=lambda s: defaults.enough_bytes(settings, s, machine)
    )
    defaults.fill_shape(settings, corpus, base)
    _check_sharding(settings, corpus, machine, machine.ranks)
    return corpus, base


def _check_sharding(settings: Settings, corpus: Corpus, machine: Machine, parts: int) -> None:
    """FSDP needs every rank to run the model equally often."""
    if not shards_model(settings, machine):
        return
    plain = defaults.is_built_in(settings) and not (settings.base.path or settings.lora.enabled)
    if not plain or corpus.kind not in ("text", "synthetic") or settings.training.carry_state:
        raise InputError(
            "--parallel fsdp pretrains built-in models on running text, without --carry-state. "
            "Use --parallel ddp."
        )
    if parts > machine.ranks and parts % machine.ranks:
        raise InputError(f"Under FSDP, resume on a number of processes that divides {parts}.")


def begin(settings: Settings, folder: RunFolder, machine: Machine, hooks: Hooks) -> Ready:
    """Choose what is open, build the model, and write down everything that resuming needs."""
    trust = hooks.trust
    corpus, base = read_data(settings, machine, trust)
    vocabulary, record = corpus.vocabulary, dict[str, Any]()
    examples_of(corpus, "val", settings.data, settings.training.seq_len)  # refuses too little

    def build(chosen: Settings) -> LanguageModel:
        return _new_model(chosen, vocabulary, base, record, folder, machine, trust)

    model = build(settings) if base or not defaults.is_built_in(settings) else None
    if model is not None and hooks.check:
        hooks.check(model, settings, vocabulary)
    plan = None
    if settings.training.max_minutes:
        deadline = hooks.started + 60 * settings.training.max_minutes
        timed = build if model is None else lambda _: model
        plan = Planner(settings, corpus, machine, deadline, timed, from_scratch=base is None).plan()
        settings, record["choices"] = plan.settings, plan.choices
        machine.set_precision(settings.training.precision)
        log.info("Chosen for the time: %s", ", ".join(f"{k}={v}" for k, v in plan.choices.items()))
    train = examples_of(corpus, "train", settings.data, settings.training.seq_len)
    model = build(settings) if model is None else model
    if isinstance(model, Decoder):
        registry.pin(settings.model, model.config)
    parameters, trainable = count_parameters(model.core)
    defaults.fill_optimizer(settings, model, base)
    defaults.fill_evaluation(settings, parameters)
    parts = settings.training.grad_accum * machine.ranks
    steps = plan.expected_steps if plan else int(defaults.expected_steps(settings, train, parts))
    if hooks.trial is not None:  # a pruner needs several scores from even a short run
        settings.evaluation.fill(every=max(steps // 8, 1))
    record |= {
        "kind": corpus.kind,
        "data": corpus.fingerprint,
        "tokens_in_cache": corpus.folder and corpus.folder.name,
        "micro_batches": parts,
        "expected_steps": steps,
        "parameters": parameters,
        "trainable_parameters": trainable,
    }
    if machine.rank == 0:
        _write_start(folder, settings, vocabulary)
    ready = _ready(settings, corpus, model, machine, record)
    if plan:
        left = deadline - time.monotonic() - plan.closing_seconds
        record["training_seconds"] = min(machine.gather(max(left, 0.01)))
    if machine.rank == 0:
        folder.write_record(record)
    return ready


def _new_model(
    settings: Settings,
    vocabulary: Vocabulary,
    base: Base | None,
    record: dict[str, Any],
    folder: RunFolder,
    machine: Machine,
    trust: CustomCode,
) -> LanguageModel:
    if defaults.is_built_in(settings):
        config = registry.configure(settings.model, vocabulary.size, settings.training.seq_len)
        defaults.refuse_too_large(settings, config, machine)
    torch.manual_seed(settings.training.seed)
    model: LanguageModel | None = base.pretrained if base else None
    with sharding_blocks(settings, machine):
        model = model or build_plain(settings, vocabulary, record, trust.module)
    if base:
        record |= load_base(model, base, settings, vocabulary)
        base.weights = {}
    if not settings.lora.enabled:
        return model.to(machine.device)
    if not base:
        record["fresh"] = [
            f"{name}.weight" for name in vocabulary_layers(model.core, vocabulary.size)
        ]
    if "base_checksum" not in record and machine.rank == 0:
        save_weights(folder.base, weights_of(model.core))
    return adapt(model, settings, vocabulary, record, machine.device)


def _write_start(folder: RunFolder, settings: Settings, vocabulary: Vocabulary) -> None:
    vocabulary.save(folder.path)
    place = settings.model.name.rpartition(":")[0]
    if place.endswith(".py") and Path(place) != folder.code:
        shutil.copyfile(place, folder.code)
    folder.write_settings(settings)


def _ready(
    settings: Settings,
    corpus: Corpus,
    model: LanguageModel,
    machine: Machine,
    record: dict[str, Any],
) -> Ready:
    train, val = (
        examples_of(corpus, side, settings.data, settings.training.seq_len)
        for side in ("train", "val")
    )
    warn_of_dropped_rows(train, "training")
    warn_of_dropped_rows(val, "validation")
    if (limit := settings.evaluation.max_tokens) and limit < val.tokens:
        log.info(
            "Each evaluation scores about %s of %s validation tokens.",
            f"{limit:,}",
            f"{val.tokens:,}",
        )
    feed = Feed(train, settings.training, record["micro_batches"], machine.rank, machine.ranks)
    schedule = Schedule(warmup_steps(settings.optimizer, record["expected_steps"]))
    torch.manual_seed(settings.training.seed + 1 + machine.rank)  # for dropout
    loop = Loop(
        model, feed, corpus.vocabulary, settings, machine, schedule, record["expected_steps"]
    )
    return Ready(loop, val, record)


def go_on(
    settings: Settings,
    folder: RunFolder,
    machine: Machine,
    trust: CustomCode,
    checkpoint: Checkpoint | None,
) -> Ready:
    record, vocabulary = folder.read_record(), Vocabulary.load(folder.path)
    try:
        corpus = load_corpus(settings.data, vocabulary, earlier=record["tokens_in_cache"])
    except InputError as error:
        raise InputError(
            f"{error}\nIf the run's data has moved, pass its new place as --dataset."
        ) from None
    if corpus.fingerprint != record["data"]:
        names = " or ".join(filter(None, (settings.data.dataset, settings.data.val_dataset)))
        raise InputError(
            f"The data has changed since this run began: {names}. Put the earlier data back, "
            f"or go on with the new as a new run: smallforge finetune {folder.path} --dataset ..."
        )
    _check_sharding(settings, corpus, machine, record["micro_batches"])
    torch.manual_seed(settings.training.seed)
    if checkpoint is None and settings.base.path:  # the first weights have to be made again
        base = open_base(settings, trust)
        model = _new_model(settings, vocabulary, base, record, folder, machine, trust)
    else:
        with sharding_blocks(settings, machine):
            model = assemble(folder, settings, vocabulary, record, machine.device, trust)
    ready = _ready(settings, corpus, model, machine, record)
    if checkpoint:
        restore(ready.loop, checkpoint)
    return ready
