"""Builds a loop that is ready to run, from a request or from where a run folder left off."""

from dataclasses import dataclass

import torch

from smallforge.config.layering import LIMITS
from smallforge.config.plan import LoopPlan
from smallforge.config.request import Flat, Request
from smallforge.config.settings import Settings
from smallforge.data.batching.batches import Examples
from smallforge.data.batching.mixture import Mixture
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.evaluation.references import References
from smallforge.jobs.hooks import Hooks
from smallforge.jobs.machines import refuse_different_data
from smallforge.models.embedding_init import initialise_embeddings
from smallforge.models.language_model import LanguageModel
from smallforge.models.ngram.fitting import prepare_ngram_model
from smallforge.planning import extension
from smallforge.planning.facts import Facts, Hardware
from smallforge.planning.planner import Planner, gather_facts
from smallforge.planning.rules.defaults import may_split
from smallforge.planning.rules.refusals import refuse_unshardable
from smallforge.runs import consent
from smallforge.runs.checkpoints import Checkpoint, save_weights
from smallforge.runs.custom_code import keep_code
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import assemble, held_precision, spec_of_run
from smallforge.runs.loading.bases import Base, open_base
from smallforge.runs.loading.stacked import smallest_copy
from smallforge.runs.loading.training_data import reload_corpus
from smallforge.runs.record import RunRecord
from smallforge.runs.scored_text import overlap_warning, scored_text
from smallforge.runs.tensors import Tensors
from smallforge.runs.training_code import keep_training_code, trusted_training_code
from smallforge.system.accelerator import Accelerator
from smallforge.system.clock import awake
from smallforge.system.console import log
from smallforge.tasks.registry import task_named
from smallforge.training.first_weights import KeepBase, build_first
from smallforge.training.loop import Loop
from smallforge.training.parallel import sharding_blocks
from smallforge.training.saving import current_weights, restore

_EVALUATIONS_TO_PRUNE = 8


@dataclass
class Ready:
    loop: Loop
    val: Examples
    references: References | None
    record: RunRecord
    corpus: Corpus
    extended_at: int | None = None
    """The step at which the run was given another length just now."""
    deadline: float | None = None
    """The time by which a command with a time budget must end, on the clock of `awake`."""


def begin(request: Request, folder: RunFolder, accelerator: Accelerator, hooks: Hooks) -> Ready:
    """Plan the run, and write down everything that resuming needs."""
    draft, facts = gather_facts(request, accelerator, hooks.code)
    refuse_different_data(facts.corpus.fingerprint, accelerator)
    fewest = 0 if hooks.trial is None else _EVALUATIONS_TO_PRUNE
    keeper = _keeper(folder, accelerator, facts.base, facts.corpus.vocabulary)
    planner = Planner(facts, accelerator, hooks.started, hooks.check, keeper, fewest)
    plan, (model, origin) = planner.plan(draft)
    settings, corpus, estimates = plan.settings, facts.corpus, plan.estimates
    accelerator.set_precision(settings.training.precision)
    record = RunRecord(
        **origin.model_dump(exclude_unset=True),
        kind=facts.task.name,
        data=corpus.fingerprint,
        tokens_in_cache=corpus.folder.name if corpus.folder else None,
        micro_batches=plan.micro_batches,
        expected_steps=estimates.steps,
        parameters=estimates.parameters,
        trainable_parameters=estimates.trainable_parameters,
        table_parameters=estimates.table_parameters,
        sources={k: s for k in settings.flat() if (s := settings.source(k)) != "default"},
        call=facts.task.call_settings(corpus, settings),
    )
    if accelerator.rank == 0:
        corpus.vocabulary.save(folder.path)
        if facts.spec.source_file:
            keep_code(folder, facts.spec.source_file)
        keep_training_code(folder, settings)
        _store(folder, settings)
    ready = _ready(plan, facts, model, accelerator, record)
    text = scored_text(corpus, ready.val, settings)
    if warning := overlap_warning(text):
        log.warning("%s", warning)
    ready.record = record = record.model_copy(update={"validation": text})
    initialise_embeddings(model, ready.loop.loader.examples, settings)
    prepare_ngram_model(model, ready.loop.loader.examples, accelerator)
    if minutes := settings.training.max_minutes:
        choices = settings.values_from("budget")
        left = max(_seconds_left(minutes, hooks, accelerator) - (plan.closing_seconds or 0), 0.01)
        left = hooks.training_seconds or left
        ready.deadline = None if hooks.training_seconds else hooks.started + 60 * minutes
        ready.record = record.model_copy(update={"choices": choices, "training_seconds": left})
    if accelerator.rank == 0:
        folder.write_record(ready.record)
    return ready


def _store(folder: RunFolder, settings: Settings) -> None:
    folder.write_settings(settings)
    consent.sign(folder, settings)


def _keeper(
    folder: RunFolder, accelerator: Accelerator, base: Base | None, vocabulary: Vocabulary
) -> KeepBase:
    def keep(weights: Tensors) -> None:
        if accelerator.rank == 0:
            earlier = base.adapters if base else None
            save_weights(folder.base, *smallest_copy(weights, vocabulary.size, earlier))

    return keep


def _seconds_left(minutes: float, hooks: Hooks, accelerator: Accelerator) -> float:
    return min(accelerator.gather(hooks.started + 60 * minutes - awake()))


def _ready(
    plan: LoopPlan,
    facts: Facts,
    model: LanguageModel,
    accelerator: Accelerator,
    record: RunRecord,
) -> Ready:
    settings, vocabulary = plan.settings, facts.corpus.vocabulary
    train, val = facts.examples(settings), facts.examples(settings, "val")
    train.warn_of_dropped_rows("training")
    val.warn_of_dropped_rows("validation")
    if isinstance(train, Mixture):
        log.info("%s", train.describe_shares())
    torch.manual_seed(settings.training.seed + 1 + accelerator.rank)  # for dropout
    loop = Loop(plan, model, facts.task, train, vocabulary, accelerator)
    # Read now, while the data is known to be unchanged and a time budget can allow for it.
    return Ready(loop, val, facts.task.references(val, vocabulary, settings), record, facts.corpus)


def reopen(
    settings: Request,
    folder: RunFolder,
    accelerator: Accelerator,
    hooks: Hooks,
    checkpoint: Checkpoint | None,
    extending: bool,
) -> Ready:
    """Restore a run. `extending` means that the user named a length, whose minutes are added."""
    record, vocabulary = folder.read_record(), Vocabulary.load(folder.path)
    facts = _facts_again(settings, folder, record, vocabulary, accelerator, hooks)
    refuse_unshardable(settings, facts, record.micro_batches)
    before = checkpoint.state["settings"] if checkpoint else folder.read_settings().flat()
    spent = extension.minutes_spent(before, checkpoint.state["loop"]) if checkpoint else 0
    if extending:
        settings = extension.with_more_minutes(settings, spent)
    torch.manual_seed(settings.training.seed)
    if checkpoint is None and settings.base.path:  # the first weights have to be made again
        base = open_base(settings, hooks.code)
        keeper = _keeper(folder, accelerator, base, vocabulary)
        spec = facts.task.spec_for(base.spec or facts.spec, facts.corpus, settings)
        model, _ = build_first(settings, spec, vocabulary, base, accelerator, keeper)
    else:
        with sharding_blocks(settings, accelerator):
            held = held_precision(settings, accelerator)
            model = assemble(
                folder, settings, facts.spec, vocabulary, record, accelerator.device, held
            )
    splits = may_split(settings, record.sources.get, accelerator.ranks)
    kept = trusted_training_code(folder, settings, hooks.code)
    plan = LoopPlan(
        settings,
        record.micro_batches,
        steps=record.expected_steps,
        may_split=splits,
        kept_code=kept,
    )
    ready = _ready(plan, facts, model, accelerator, record)
    if checkpoint:
        restore(ready.loop, checkpoint)
    else:
        initialise_embeddings(model, ready.loop.loader.examples, settings)
    prepare_ngram_model(model, ready.loop.loader.examples, accelerator)
    state, minutes = ready.loop.state, settings.training.max_minutes
    if _lengths(before) != _lengths(settings.flat()) or (extending and state.stopped_early):
        guessed = state.time_used or min(state.step / record.expected_steps, 1)  # for format 1
        reached = checkpoint.state.get("progress", guessed) if checkpoint else 0.0
        left = _seconds_left(minutes - spent, hooks, accelerator) if minutes else 0
        had_finished = reached >= 1 or state.stopped_early
        _extend(ready, facts, reached, left)
        extension.refuse_passed_length(ready.loop, had_finished)
        ready.deadline = awake() + left if minutes else None
    if ready.loop.done:
        log.info(
            "Nothing to do: %s has finished, after %d steps. To train it further, pass "
            "--max-minutes, or a greater --max-steps, --max-tokens or --epochs.",
            folder.path,
            ready.loop.state.step,
        )
    if accelerator.rank == 0 and not (ready.loop.done and ready.extended_at is not None):
        folder.write_record(ready.record)
        _store(folder, settings)
    return ready


def _facts_again(
    settings: Settings,
    folder: RunFolder,
    record: RunRecord,
    vocabulary: Vocabulary,
    accelerator: Accelerator,
    hooks: Hooks,
) -> Facts:
    spec = spec_of_run(folder, settings, record, hooks.code)
    anew = f"go on with the new as a new run: smallforge finetune {folder.path} --dataset ..."
    corpus = reload_corpus(folder, settings.data, vocabulary, anew)
    return Facts(corpus, task_named(record.kind), spec, Hardware.of(accelerator))


def _lengths(settings: Flat) -> list[object]:
    return [settings[key] for key in LIMITS]


def _extend(ready: Ready, facts: Facts, reached: float, seconds_left: float) -> None:
    loop, record = ready.loop, ready.record
    weight_bytes = sum(tensor.nbytes for tensor in current_weights(loop).values())
    steps, seconds = extension.plan_extension(
        loop.settings, facts, record.micro_batches, loop.state, weight_bytes, seconds_left
    )
    steps, seconds = loop.accelerator.gather((steps, seconds))[0]
    ready.record = record.model_copy(update={"expected_steps": steps, "training_seconds": seconds})
    ready.extended_at = loop.state.step
    loop.change_length(steps, seconds, reached)
