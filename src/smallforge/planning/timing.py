"""How fast a model trains on this machine."""

import time
from dataclasses import replace

from smallforge.config.plan import LoopPlan
from smallforge.config.request import Request
from smallforge.evaluation.loss import evaluate
from smallforge.models.kernels import choose_kernels
from smallforge.models.language_model import LanguageModel
from smallforge.planning.facts import Facts, Speed
from smallforge.planning.rules.defaults import may_split
from smallforge.runs.tensors import restoring
from smallforge.system.accelerator import Accelerator
from smallforge.training.loop import Loop

_WITH_COUNTS = 1.3
"""How much slower scoring is once the n-gram model has counted the text."""
_FORWARD_SHARE_WITH_ADAPTERS = 0.5
"""Frozen weights get no gradient, so the backward pass costs only as much as the forward one."""


def measure_speed(
    model: LanguageModel,
    settings: Request,
    facts: Facts,
    accelerator: Accelerator,
    seconds_left: float,
) -> Speed:
    """Time real steps at a learning rate of zero, which leaves the weights as they are."""
    still = settings.optimizer.model_copy(update={"lr": 0, "ngram_lr": 0, "ngram_restart": False})
    kept = list(model.buffers())
    if settings.optimizer.is_custom:  # it may refuse a rate of zero, or move the weights anyway
        still = still.model_copy(update={"lr": settings.optimizer.lr})
        kept += [weight.data for weight in model.parameters() if weight.requires_grad]
    endless = dict.fromkeys(("max_steps", "max_tokens", "epochs"))
    training = settings.training.model_copy(update=endless)
    trial = settings.model_copy(update={"optimizer": still, "training": training})
    examples = facts.examples(trial)
    # A shape that is ours to choose should fit as it is.
    splits = bool(facts.base) and may_split(settings, settings.source, accelerator.ranks)
    # Each rank times its own share of a step, and exchanges no gradients.
    alone = Accelerator.pick(str(accelerator.device), training.precision)
    plan = LoopPlan(trial, training.grad_accum, may_split=splits)
    loop = Loop(plan, model, facts.task, examples, facts.corpus.vocabulary, alone)
    choose_kernels(model, accelerator.device)
    times: list[float] = []
    with restoring(kept):
        while all(accelerator.gather(_needs_more(times, seconds_left))):
            started = time.perf_counter()
            loop.train_step()
            alone.synchronize()
            times.append(time.perf_counter() - started)
    warm = sorted(times[1:] or times)
    weights = sum(4 * weight.numel() for weight in model.parameters() if weight.requires_grad)
    speed = Speed(
        max(accelerator.gather(warm[(len(warm) - 1) // 2])),
        examples.tokens / examples.steps_per_epoch(training, facts.micro_batches(trial)),
        weights + 8 * model.count_entries(),
    )
    if settings.lora.enabled:
        speed = replace(speed, scoring_share=_FORWARD_SHARE_WITH_ADAPTERS)
    shape = facts.spec.shape(settings)
    if not ((shape and shape.counts) or training.sampled_tokens):
        return speed
    # Then scoring does work that a step does not.
    val, times = facts.examples(trial, "val"), []
    first = [val.evaluation_keys()[: max(2048 // val.seq_len, 1)]]
    for _ in range(2):
        started = time.perf_counter()
        tokens = evaluate(model, val, first, facts.corpus.vocabulary, alone)["tokens"] or 1
        times.append((time.perf_counter() - started) / tokens)
    each = _WITH_COUNTS * max(accelerator.gather(min(times)))
    return replace(speed, scoring_share=each * speed.step_tokens / speed.step_seconds)


def _needs_more(times: list[float], seconds_left: float) -> bool:
    """The first step is slow and does not count. Two more do, and up to seven if they are cheap."""
    if len(times) < 3:
        return sum(times) < seconds_left / 3 and sum(times[1:]) < seconds_left / 20
    return len(times) < 8 and sum(times[1:]) < seconds_left / 100
