"""Requests that cannot work, each refused as early as it can be known."""

from smallforge.config.settings import Settings
from smallforge.models.ngram.rules import refuse_unfit
from smallforge.models.specs import ModelSpec
from smallforge.planning.facts import Facts
from smallforge.planning.rules.network import may_start_from_counts
from smallforge.planning.rules.training_code import refuse_unused_loss
from smallforge.system.console import log
from smallforge.system.errors import InputError


def refuse_before_reading(settings: Settings, spec: ModelSpec) -> None:
    model, pairs = settings.model, settings.data.source_lang is not None
    if settings.lora.enabled and not settings.base.path:
        log.warning("LoRA without a base leaves most weights random. Fine-tune a trained model.")
    spec.shape(settings)  # refuses options that the model lacks
    translates = pairs if spec.translates is None else spec.translates
    if settings.evaluation.metric == "bleu" and not translates:
        raise InputError("evaluation.metric=bleu is for translators.")
    if translates and not pairs:
        raise InputError("A translator needs --source-lang and --target-lang.")
    if pairs and not translates:
        raise InputError(f"{model.name} does not translate. Pass --model translator.")
    data = settings.data
    if data.both_directions and (not pairs or data.target_tokenizer):
        raise InputError(
            "--both-directions needs --source-lang and --target-lang, and no --target-tokenizer."
        )
    if data.source_prefix and (spec.is_encoder or not (pairs or spec.keeps_tokenizer)):
        raise InputError("--source-prefix is for encoder-decoders. Leave it out.")
    if spec.keeps_tokenizer and (
        data.tokenizer or data.target_tokenizer or settings.base.reset_embeddings
    ):
        own = f"{'works only' if spec.is_encoder else 'marks languages'} with its own tokenizer"
        raise InputError(
            f"{settings.base.path} {own}. Leave out --tokenizer, "
            "--target-tokenizer and --reset-embeddings."
        )


def refuse_mismatches(settings: Settings, facts: Facts) -> None:
    training, spec, text = settings.training, facts.spec, facts.task.running_text
    if (metric := settings.evaluation.metric) not in (known := ("loss", *facts.task.metrics)):
        raise InputError(
            f"evaluation.metric={metric} is no score of {facts.task.public_name}. "
            f"Choose from: {', '.join(known)}."
        )
    if spec.longest and training.seq_len > spec.longest:
        raise InputError(
            f"--seq-len {training.seq_len} is past the model's limit of {spec.longest}."
        )
    if training.carry_state and not (spec.recurrent and text):
        raise InputError("--carry-state needs running text and a recurrent model, such as cozet.")
    if len(settings.data.datasets) > 1 and (training.carry_state or training.order == "random"):
        raise InputError("--carry-state and training.order=random need a single --dataset.")
    if training.batch_tokens and text:
        raise InputError(
            "--batch-tokens is for conversations and pairs. For text, use --batch-size."
        )
    refuse_unfit(settings, spec, facts.corpus)
    refuse_unused_loss(settings, facts)
    _refuse_sampled_softmax(settings, facts)
    if training.embedding_init == "counts" and not may_start_from_counts(settings, facts):
        raise InputError(
            "training.embedding_init=counts is for a new gpt or llama on running text, without "
            "LoRA or FSDP. Leave it out."
        )
    refuse_unshardable(settings, facts, facts.hardware.ranks)
    facts.examples(settings, "val")  # refuses too little


def _refuse_sampled_softmax(settings: Settings, facts: Facts) -> None:
    training, shape = settings.training, facts.spec.shape(settings)
    plain = shape is not None and facts.corpus.is_text and not settings.lora.enabled
    if training.sampled_tokens and (not plain or facts.corpus.parts or training.label_smoothing):
        raise InputError(
            "training.sampled_tokens is for a built-in model on one source of running text, "
            "without LoRA or label smoothing. Leave it out."
        )


def refuse_unshardable(settings: Settings, facts: Facts, micro_batches: int) -> None:
    """FSDP needs every rank to run the model equally often."""
    ranks = facts.hardware.ranks
    if ranks == 1 or settings.training.parallel != "fsdp":
        return
    if settings.optimizer.is_custom:
        raise InputError("A custom optimiser needs whole weights. Use --parallel ddp.")
    plain = facts.spec.shardable and not (settings.base.path or settings.lora.enabled)
    if not plain or not facts.task.running_text or settings.training.carry_state:
        raise InputError(
            "--parallel fsdp pretrains built-in models on running text, without --carry-state. "
            "Use --parallel ddp."
        )
    if micro_batches > ranks and micro_batches % ranks:
        raise InputError(
            f"Under FSDP, resume on a number of processes that divides {micro_batches}."
        )
