"""Values for the settings that the user left open, where no speed has to be measured."""

import math
from typing import Any

from smallforge.config.settings import Settings
from smallforge.data.batches import Examples
from smallforge.data.sources import Source
from smallforge.data.stored import Corpus
from smallforge.models import footprint, registry
from smallforge.models.language_model import LanguageModel, ModelConfig
from smallforge.system.console import log, megabytes
from smallforge.system.errors import InputError, UnfitModel
from smallforge.system.machine import Machine
from smallforge.training.bases import Base
from smallforge.training.schedule import step_limit

DEFAULT_LENGTH: dict[str, dict[str, Any]] = {
    "text": {"max_steps": 1000},
    "synthetic": {"max_steps": 1000},
    "conversations": {"epochs": 3.0},
    "pairs": {"epochs": 10.0},
}
_TRANSLATOR_SIZES = {"tiny": 0, "mini": 100_000, "small": 4_000_000, "base": 40_000_000}
"""The tokens of data from which each size is the default."""


def is_built_in(settings: Settings) -> bool:
    return settings.model.name != registry.TRANSFORMERS and not registry.is_own(settings.model.name)


def check_task(settings: Settings) -> None:
    """Refuse what cannot work, before any data is read."""
    model, data = settings.model, settings.data
    if settings.lora.enabled and not settings.base.path:
        log.warning("LoRA without a base leaves most weights random. Fine-tune a trained model.")
    translates = data.source_lang is not None
    if is_built_in(settings):
        registry.configure(model, 1, settings.training.seq_len)
        translates = registry.architecture(model.name).translates
    elif model.size:
        log.warning("--size is ignored: size your own class with --set model.KEY=VALUE.")
    if settings.evaluation.metric != "loss" and not translates:
        raise InputError(f"evaluation.metric={settings.evaluation.metric} is for translators.")
    if translates and not data.source_lang:
        raise InputError("A translator needs --source-lang and --target-lang.")
    if data.source_lang and (not translates or model.name == registry.TRANSFORMERS):
        raise InputError(f"{model.name} does not translate. Pass --model translator.")


def enough_bytes(settings: Settings, source: Source, machine: Machine) -> int | None:
    """More of a source than the run can use. A file is read whole unless time is short."""
    training = settings.training
    if training.max_minutes:
        learns_merges = (settings.data.tokenizer or "").lower() not in ("char", "byte")
        per_second = (300_000 if learns_merges else 4_000_000) * (
            1 if machine.device.type == "cpu" else 8
        )
        return round(training.max_minutes * 60 * per_second) + 1
    if not source.streamed or training.epochs:
        return None
    per_step = training.batch_size * training.grad_accum * machine.ranks * training.seq_len
    tokens = training.max_tokens or (training.max_steps or 1000) * per_step
    return max(6 * tokens, 20_000_000)


def fill_shape(settings: Settings, corpus: Corpus, base: Base | None) -> None:
    """The length of the run and of its rows, and the model's size."""
    training, model = settings.training, settings.model
    if not (training.max_steps or training.max_tokens or training.epochs or training.max_minutes):
        for key, value in DEFAULT_LENGTH[corpus.kind].items():
            setattr(training, key, value)
    longest = base.pretrained.longest if base and base.pretrained else None
    context = None
    if is_built_in(settings):
        if corpus.kind == "pairs" and model.size is None and base is None:
            model.size = [s for s, n in _TRANSLATOR_SIZES.items() if len(corpus.train.ids) >= n][-1]
        if corpus.vocabulary.target and "shared_vocabulary" not in model.options:
            model.shared_vocabulary = False  # type: ignore[attr-defined]
        # A default size does not bring its context to running text, which a short run cannot
        # afford.
        sized = registry.size_options(model) if model.size or corpus.kind != "text" else {}
        context = (sized | model.options).get("context")
    elif base and base.settings and not base.pretrained:
        context = base.settings.training.seq_len
    if corpus.kind == "conversations":
        own_class = registry.is_own(model.name)
        fixed = own_class or model.options.get("learned_positions")
        training.fill(
            seq_len=(context or 128) if fixed else min(max(context or 0, 512), longest or 2**31)
        )
        training.fill(batch_size=8 if base else 16)
    elif corpus.kind == "pairs" and training.is_open("batch_size"):
        training.fill(batch_tokens=1536)
    elif context or longest:
        training.fill(seq_len=context or min(longest or 0, 256))
    if longest and training.seq_len > longest:
        raise InputError(f"--seq-len {training.seq_len} is past the model's limit of {longest}.")
    if base and "context" in model.options and not model.options.get("learned_positions"):
        model.context = max(model.options["context"], training.seq_len)  # type: ignore[attr-defined]
    if corpus.kind == "pairs":
        training.fill(label_smoothing=0.1)
        settings.evaluation.fill(each_epoch=True, every=0)
        if is_built_in(settings) and "dropout" not in model.options:
            model.dropout = 0.1  # type: ignore[attr-defined]
    recurrent = is_built_in(settings) and registry.architecture(model.name).recurrent
    if training.carry_state and not (recurrent and corpus.kind in ("text", "synthetic")):
        raise InputError("--carry-state needs running text and a recurrent model, such as cozet.")
    if training.batch_tokens and corpus.kind in ("text", "synthetic"):
        raise InputError(
            "--batch-tokens is for conversations and pairs. For text, use --batch-size."
        )


def peak_rate(width: int) -> float:
    """Muon's rate from scratch. The wider the model, the lower the best one."""
    return float(f"{0.015 * (64 / max(width, 64)) ** 0.75:.2g}")


def fill_optimizer(settings: Settings, model: LanguageModel, base: Base | None) -> None:
    optimizer = settings.optimizer
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    rate = peak_rate(max((min(weight.shape) for weight in matrices), default=64))
    if base:
        optimizer.fill(ngram_restart=False, ngram_lr=0.02)
    if settings.lora.enabled:
        optimizer.fill(name="adamw", lr=5e-4 if base and base.pretrained else rate / 3)
    elif base and base.pretrained:
        optimizer.fill(name="adamw", lr=5e-5, weight_decay=0.01)
    gentler = base or optimizer.name == "adamw" or not is_built_in(settings)
    optimizer.fill(lr=float(f"{rate / 3:.2g}") if gentler else rate)
    if settings.model.options.get("ngram_order", 0) > 1 and optimizer.ngram_restart:
        settings.training.fill(order="cyclic")


def expected_steps(settings: Settings, examples: Examples, parts: int) -> float:
    """By the limits other than time."""
    training = settings.training
    per_epoch = examples.steps_per_epoch(training, parts)
    steps: float = step_limit(training, per_epoch) or math.inf
    if training.max_tokens:
        first = [examples.count_targets(examples.step_keys(n, training, parts)) for n in range(8)]
        steps = min(steps, math.ceil(training.max_tokens * len(first) / sum(first)))
    return steps


def fill_evaluation(settings: Settings, parameters: int) -> None:
    """Validation data that the user chose is scored whole. Ours is cut to what a large model
    affords."""
    training, evaluation = settings.training, settings.evaluation
    evaluation.fill(
        batch_size=max(training.batch_size, 4096 // training.seq_len if parameters < 2e7 else 1)
    )
    if not settings.data.val_dataset:
        between = training.batch_size * training.grad_accum * training.seq_len * evaluation.every
        evaluation.fill(max_tokens=max(between // 2, int(2e12 / parameters)))


def refuse_too_large(settings: Settings, config: ModelConfig, machine: Machine) -> None:
    training, free = settings.training, machine.free_memory()
    tokens = training.batch_tokens or training.batch_size * training.seq_len
    activations = footprint.activation_bytes(
        config, tokens, checkpointing=training.activation_checkpointing
    )
    if footprint.parameter_bound(config) * footprint.BYTES_PER_PARAMETER + activations < free:
        return
    shards = machine.ranks if training.parallel == "fsdp" else 1
    each = 4 if settings.lora.enabled else footprint.BYTES_PER_PARAMETER
    if config.layers > 10_000 or config.width > 1_000_000:
        raise UnfitModel("That model cannot fit in memory. Lower model.layers or model.width.")
    count = footprint.parameter_count(settings.model, config)
    if (needed := count * each / shards + activations) > free:
        remedy = (
            "a smaller --size"
            if count * each / shards > free
            else "a smaller --batch-size or --seq-len"
        )
        raise UnfitModel(
            f"Training {count:,} parameters on {tokens:,} tokens at a time needs about "
            f"{megabytes(needed)} of memory, and {machine.device} has {megabytes(free)} free. "
            f"Choose {remedy}."
        )
