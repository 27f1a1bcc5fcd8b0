"""The rules for what the user left open, where no speed has to be measured."""

import math
from collections.abc import Callable

from smallforge.config.request import Request, under
from smallforge.config.settings import Settings
from smallforge.data.batching.batches import Examples
from smallforge.models.ngram.switch import cache_length, scoring_length
from smallforge.models.specs import TRANSFORMERS, ModelSpec, spec_of
from smallforge.planning.facts import Facts
from smallforge.planning.rules.scaling import decay_a_step
from smallforge.runs.loading.bases import Base
from smallforge.system.errors import InputError
from smallforge.training.optim.schedule import step_limit


def inherit(draft: Request, base: Base) -> Request:
    """The base's architecture and languages, unless others are asked for."""
    model, earlier = draft.model, base.settings
    draft = draft.replace({"base.path": base.name})
    if base.spec:
        if unknown := set(model.options) - set(base.spec.options):
            known = " or ".join(f"model.{name}" for name in base.spec.options)
            raise InputError(f"model.{min(unknown)} does not apply to {base.name}; {known} does.")
        draft = draft.without("model.size").replace({"model.name": TRANSFORMERS}, "base")
    elif earlier and not model.size and (model.is_open("name") or model.name == earlier.model.name):
        draft = draft.add("base", under("model", **earlier.model.model_dump()))
    elif "lexicon.gain" in base.weights and "aligns" in spec_of(model.name).options:
        draft = draft.add("base", {"model.aligns": True})
    if earlier and (data := earlier.data).source_lang:
        languages = under("data", source_lang=data.source_lang, target_lang=data.target_lang)
        if draft.data.is_open("target_lang") and data.both_directions:
            languages["data.both_directions"] = True
        draft = draft.add("base", languages)
    if earlier and earlier.data.source_prefix is not None:
        draft = draft.add("base", {"data.source_prefix": earlier.data.source_prefix})
    return draft


def choose_lengths(draft: Request, facts: Facts) -> Request:
    """The length of the run and of its rows, and what the task asks for."""
    draft = draft.add("base", facts.spec.defaults(draft, facts.hardware.fp16))
    if facts.base and facts.base.pretrained:
        draft = draft.add("default", {"model.dropout": 0.0})
    task, spec, base, training = facts.task, facts.spec, facts.base, draft.training
    if not (training.max_steps or training.max_tokens or training.epochs or training.max_minutes):
        draft = draft.replace(task.length, "data")
    draft = draft.add("data", task.length_for(facts.corpus, draft))
    draft = draft.add("data", task.model_defaults(facts.corpus, spec, base is not None))
    draft = draft.add("data", task.defaults(draft, base is not None))
    # A default size does not bring its context to running text, which a short run cannot afford.
    named = draft.model.size or "context" in draft.model.options or not task.running_text
    context = spec.context(draft) if named else None
    if spec.runs_code and not spec.sizes and base and base.settings:
        context = base.settings.training.seq_len
    if seq_len := task.seq_len(context, spec.longest, spec.fixes_context(draft)):
        by_model = seq_len in (context, spec.longest)
        source = "data" if not by_model else "base" if base else draft.source("model.size")
        draft = draft.add(source, {"training.seq_len": seq_len})
    stretches = base and "context" in draft.model.options and not spec.fixes_context(draft)
    if stretches and draft.training.seq_len > draft.model.options["context"]:
        longer = {"model.context": draft.training.seq_len}
        draft = draft.replace(longer, draft.source("training.seq_len"))
    return draft


def peak_learning_rate(width: int) -> float:
    """Muon's learning rate from scratch. The wider the model, the lower the best one is."""
    return rounded(0.015 * (64 / max(width, 64)) ** 0.75)


def choose_optimizer(
    draft: Request, spec: ModelSpec, width: int, *, from_base: bool = False, crowding: float = 0
) -> Request:
    """`crowding` is the number of epochs that a time budget buys, divided by the safe number."""
    pretrained = from_base and spec.pretrained
    if from_base:
        draft = draft.add("base", under("optimizer", ngram_restart=False, ngram_lr=0.02))
    if draft.lora.enabled or pretrained:
        draft = draft.add("base" if from_base else "default", {"optimizer.name": "adamw"})
    if pretrained:
        whole = under("optimizer", lr=5e-5, weight_decay=0.01)
        draft = draft.add("base", {"optimizer.lr": 5e-4} if draft.lora.enabled else whole)
    if crowding and draft.optimizer.is_open("schedule"):
        draft = draft.add("budget", {"optimizer.hold_ratio": 0.4})
    gentler = from_base or draft.lora.enabled or draft.optimizer.name != "muon" or not spec.tuned
    lr = peak_learning_rate(width) / (3 if gentler else 1)
    if crowding > 1 and spec.tuned:  # so that more time does not mean more memorising
        draft = draft.add("budget", {"optimizer.lr": rounded(lr / crowding**1.25)})
    draft = draft.add("base" if from_base else "default", {"optimizer.lr": rounded(lr)})
    if draft.model.options.get("ngram_order", 0) > 1 and draft.optimizer.ngram_restart:
        draft = draft.add(draft.source("model.ngram_order"), {"training.order": "cyclic"})
    return draft


def choose_for_epochs(
    draft: Request, facts: Facts, width: int, epochs: float, steps_per_epoch: int
) -> Request:
    """Choose the optimiser for a run of many epochs, which would otherwise memorise its data.

    The remedy is more weight decay, or a lower learning rate if the user fixed the decay.
    """
    spec, budgeted = facts.spec, draft.training.max_minutes and not facts.base
    crowding = epochs / facts.task.safe_passes if budgeted else 0.0
    untouched = all(map(draft.optimizer.is_open, ("weight_decay", "lr", "name")))
    if not (crowding and untouched and spec.tuned and not draft.lora.enabled):
        return choose_optimizer(draft, spec, width, from_base=bool(facts.base), crowding=crowding)
    draft = choose_optimizer(draft, spec, width, crowding=min(crowding, 1))
    return choose_decay(draft, epochs, steps_per_epoch, facts.task.decay_share)


def choose_decay(draft: Request, epochs: float, steps_per_epoch: int, share: float = 1) -> Request:
    decay = rounded(share * decay_a_step(epochs, steps_per_epoch) / draft.optimizer.lr)
    raised = decay > draft.optimizer.weight_decay
    return draft.add("budget", {"optimizer.weight_decay": decay}) if raised else draft


def rounded(lr: float) -> float:
    return float(f"{lr:.2g}")


def choose_evaluation(draft: Request, parameters: int) -> Request:
    """Validation data that the user chose is scored whole. Ours is cut to what a large model
    affords."""
    training = draft.training
    rows = max(training.batch_size, 4096 // training.seq_len if parameters < 2e7 else 1)
    if scoring_length(draft) > training.seq_len or cache_length(draft):
        # A row is long, and an n-gram model holds all the logits of a batch at once.
        rows = max(4096 // scoring_length(draft), 1)
    values = {"evaluation.batch_size": rows}
    if not draft.data.val_dataset:
        step = training.batch_size * training.grad_accum * training.seq_len
        affordable = int(2e12 / max(parameters, 1))
        values["evaluation.max_tokens"] = max(step * draft.evaluation.every // 2, affordable)
    return draft.add("default", values)


def may_split(settings: Settings, source: Callable[[str], str | None], ranks: int) -> bool:
    """Whether batches may be cut when memory runs out: only if the user did not size them.

    Other ranks would wait for the one that starts again, and a carried state fixes the rows.
    """
    sized = "given" in (source("training.batch_size"), source("training.batch_tokens"))
    return not sized and ranks == 1 and not settings.training.carry_state


def expected_steps(settings: Settings, examples: Examples, micro_batches: int) -> float:
    """By the limits other than time."""
    training = settings.training
    per_epoch = examples.steps_per_epoch(training, micro_batches)
    steps: float = step_limit(training, per_epoch) or math.inf
    if training.max_tokens:
        each = step_targets(settings, examples, micro_batches)
        steps = min(steps, math.ceil(training.max_tokens / each))
    return steps


def step_targets(settings: Settings, examples: Examples, micro_batches: int) -> float:
    """The mean over the first few steps."""
    first = (examples.step_keys(n, settings.training, micro_batches) for n in range(8))
    return sum(map(examples.count_targets, first)) / 8
