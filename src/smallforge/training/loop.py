"""The one training loop. It carries out a plan and decides nothing.

Read `Loop` from the top: `run` repeats `train_step`, which computes gradients and updates the
weights. The task supplies the loss. Evaluation, logging and saving are callbacks.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from smallforge.config.plan import LoopPlan
from smallforge.data.batching.batches import Batch, BatchLoader, Examples, Step
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.layers.cache import Cache
from smallforge.models.language_model import LanguageModel
from smallforge.runs.log import LogRow
from smallforge.system.accelerator import Accelerator, is_out_of_memory
from smallforge.system.clock import awake
from smallforge.system.console import log
from smallforge.tasks.task import Task
from smallforge.training.optim.custom import CustomOptimizer
from smallforge.training.optim.optimizer import Optimizer
from smallforge.training.optim.schedule import Schedule, step_limit, warmup_steps

# `torch.amp.GradScaler` cannot serve: it needs a `torch.optim.Optimizer`, and keeps to itself
# whether a step was skipped, which the log and the streak of bad steps have to know.
_STEPS_TO_DOUBLE_LOSS_SCALE = 1000


@dataclass
class LoopState:
    """The counters that a checkpoint stores, so that a run resumes exactly."""

    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    time_used: float = 0.0
    """The share of the time budget that is spent."""
    loss_scale: float = 1.0
    good_streak: int = 0
    bad_streak: int = 0
    unlogged: dict[str, float] = field(default_factory=dict)
    """Sums over the steps since the last row of the log."""
    best: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False
    pieces: int = 1
    """How many pieces each micro-batch is cut into. It doubles when memory runs out."""


class Callback:
    def on_start(self, loop: "Loop") -> None:
        """Before the first step of a run. `loop.row` serves as it does after a step."""

    def on_step(self, loop: "Loop") -> None:
        """After each step. Callbacks run in order, and add what they measure to `loop.row`."""

    def on_end(self, loop: "Loop") -> None:
        """After the last step."""

    def close(self) -> None:
        """Called last, however the loop ended."""


class Loop:
    def __init__(
        self,
        plan: LoopPlan,
        model: LanguageModel,
        task: Task,
        examples: Examples,
        vocabulary: Vocabulary,
        accelerator: Accelerator,
    ) -> None:
        self.settings = settings = plan.settings
        self.expected_steps, self.may_split = plan.steps, plan.may_split
        self.model, self.task = model.train(), task
        self.vocabulary, self.accelerator = vocabulary, accelerator
        self.loader = BatchLoader(
            examples, settings.training, plan.micro_batches, accelerator.rank, accelerator.ranks
        )
        self.objective: nn.Module = task.objective(model, vocabulary, plan.runnable)
        self.schedule = Schedule(warmup_steps(settings.optimizer, plan.steps))
        muon_dtype = torch.bfloat16 if accelerator.dtype == torch.bfloat16 else torch.float32
        kind = CustomOptimizer if settings.optimizer.is_custom else Optimizer
        self.optimizer = kind(model.core, plan.runnable.optimizer, vocabulary.size, muon_dtype)
        self.state = LoopState(loss_scale=2.0**14 if accelerator.dtype == torch.float16 else 1.0)
        self.max_steps = step_limit(settings.training, self.loader.steps_per_epoch)
        self.carried: list[Cache] = []
        self.row: LogRow = {}
        self.lr = 0.0
        self._fetched: dict[int, tuple[Step, list[Batch]]] = {}

    def run(self, callbacks: Sequence[Callback]) -> None:
        try:
            for callback in () if self.state.step else callbacks:
                callback.on_start(self)
            while not self.done:
                self.row = self.train_step()
                for callback in callbacks:
                    callback.on_step(self)
            for callback in callbacks:
                callback.on_end(self)
        finally:
            for callback in callbacks:
                callback.close()

    def train_step(self) -> LogRow:
        started = awake()
        step, metrics, statistics = self.queue_step()
        # The one wait for the device, once the whole step and the next batch are queued.
        totals = dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))
        norm = totals.pop("grad_norm")
        good = math.isfinite(norm + totals["loss"])
        if good:
            self.model.absorb({name: self.accelerator.sum(s) for name, s in statistics.items()})
        else:
            self.carried = []
        self._count(step, totals, good, awake() - started)
        details = {k: v / step.targets for k, v in totals.items() if k not in ("loss", "bytes")}
        return details | {"grad_norm": norm} if good else {"skipped": True}

    def queue_step(self) -> tuple[Step, dict[str, Tensor], dict[str, Tensor]]:
        """Queue a whole step on the device. Return its metrics and statistics, still unread."""
        number, factors = self.state.step, self._learning_rate_factors()
        step, metrics, statistics = self._gradients(number)
        metrics["grad_norm"] = norm = self.optimizer.gradient_norm() / self.state.loss_scale
        skip = ~(norm + metrics["loss"]).isfinite()
        clip = self.settings.optimizer.clip or math.inf
        scale = (clip / norm).clamp(max=1) / self.state.loss_scale
        if self.accelerator.runs_ahead:
            self.optimizer.scale_gradients(scale)
            self.optimizer.step(*factors, skip)
            self._fetched = {number + 1: self.fetch(number + 1)}
        elif not skip:
            self.optimizer.scale_gradients(scale.item())
            self.optimizer.step(*factors)
        self.optimizer.zero_grad()
        return step, metrics, statistics

    def _gradients(self, number: int) -> tuple[Step, dict[str, Tensor], dict[str, Tensor]]:
        """Compute the gradients. If memory runs out, smaller pieces give the same update."""
        while True:
            step, batches = self._fetched.get(number) or self.fetch(number)
            try:
                return step, *self._accumulate(step, batches, self._next_is_logged())
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self.may_split and len(batches) < step.rows):
                    raise
            # Only here is the error gone, and with it the activations that it held.
            self.optimizer.zero_grad()
            self._fetched, self.state.pieces = {}, 2 * self.state.pieces
            log.warning("Out of memory, so each batch is now cut in %d.", self.state.pieces)

    def _accumulate(
        self, step: Step, batches: list[Batch], detailed: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Gradients of the mean loss over all the step's targets, however they are divided up."""
        accelerator, state = self.accelerator, self.state
        # The ranks' gradients are averaged, so each counts `ranks` times here.
        weight = state.loss_scale * accelerator.ranks / step.targets
        if self.settings.training.carry_state and (self.epoch_ended or not self.carried):
            self.carried = [Cache() for _ in step.batches]
        metrics: dict[str, Tensor] = {}
        statistics: dict[str, Tensor] = {}
        for index, batch in enumerate(batches):
            cache = self.carried[index] if self.carried else None
            waits = accelerator.ranks > 1 and index < len(step.batches) - 1
            with getattr(self.objective, "no_sync", nullcontext)() if waits else nullcontext():
                with accelerator.autocast():
                    loss, sums, new = self.objective(batch, cache, detailed)
                (loss * weight).backward()
            metrics = {name: metrics.get(name, 0) + value for name, value in sums.items()}
            statistics = {name: statistics.get(name, 0) + value for name, value in new.items()}
            if cache is not None:
                cache.detach()
        size = sum(self.task.target_bytes(batch, self.vocabulary) for batch in step.batches)
        metrics["bytes"] = torch.full((), float(size), device=accelerator.device)
        on_all_ranks = accelerator.sum(torch.stack([*metrics.values()]))
        return dict(zip(metrics, on_all_ranks, strict=True)), statistics

    def fetch(self, number: int) -> tuple[Step, list[Batch]]:
        """That step, and its micro-batches on the device."""
        step = self.loader.in_pieces(number, self.state.pieces)
        pad_id, longest = self.vocabulary.pad_id, self.loader.examples.seq_len
        return step, [batch.placed(self.accelerator, pad_id, longest) for batch in step.batches]

    def _learning_rate_factors(self) -> tuple[float, float]:
        """The learning rate as a share of its peak, for the network and the n-gram embeddings."""
        state, settings, progress = self.state, self.settings.optimizer, self.progress
        factor = self.schedule.factor(settings, state.step, progress)
        self.lr = settings.lr * factor
        if not (settings.ngram_restart and self.optimizer.groups.tables):
            return factor, factor
        steps = state.step / progress if progress > 0.02 else self.expected_steps
        if self.schedule.resets_table(progress, steps / self.loader.steps_per_epoch):
            self.optimizer.restart_tables()
        return factor, self.schedule.table_factor(progress)

    def _next_is_logged(self) -> bool:
        """Whether the coming step may get a row. Only then are the costlier metrics worked out."""
        step, settings = self.state.step + 1, self.settings
        periods = (
            settings.output.log_every,
            settings.evaluation.every,
            self.loader.steps_per_epoch,
        )
        may_be_last = self.progress * (step + 1) >= step - 1
        return may_be_last or any(period and step % period == 0 for period in periods)

    def _count(self, step: Step, totals: dict[str, float], good: bool, seconds: float) -> None:
        state = self.state
        state.step += 1
        state.tokens += step.targets
        state.good_streak = state.good_streak + 1 if good else 0
        in_backward = not good and math.isfinite(totals["loss"])
        if self.accelerator.dtype == torch.float16 and in_backward and state.loss_scale > 1:
            state.loss_scale /= 2  # an overflow of the scale is expected, and counts for no streak
        else:
            state.bad_streak = 0 if good else state.bad_streak + 1
        if self.accelerator.dtype == torch.float16 and good:
            state.loss_scale *= 1 if state.good_streak % _STEPS_TO_DOUBLE_LOSS_SCALE else 2
        state.train_seconds += seconds
        sums = {"seconds": seconds, "rows": step.rows, "tokens": step.targets}
        if good:
            sums |= {"nats": totals["loss"], "bytes": totals["bytes"], "scored": step.targets}
        for name, value in sums.items():
            state.unlogged[name] = state.unlogged.get(name, 0) + value

    @property
    def progress(self) -> float:
        """From 0 to 1, by whichever limit is nearest."""
        state, max_tokens = self.state, self.settings.training.max_tokens
        by_steps = state.step / self.max_steps if self.max_steps else 0
        return max(by_steps, state.tokens / max_tokens if max_tokens else 0, state.time_used)

    @property
    def done(self) -> bool:
        return self.progress >= 1 or self.state.stopped_early

    @property
    def epoch_ended(self) -> bool:
        return self.state.step % self.loader.steps_per_epoch == 0

    def every(self, steps: int) -> bool:
        return steps > 0 and self.state.step % steps == 0

    def change_length(self, steps: int, seconds: float | None, reached: float) -> None:
        """Continue toward the limits that the settings have now, whatever ended the run before.

        `reached` is the progress under the earlier limits.
        """
        state = self.state
        state.time_used = state.train_seconds / seconds if seconds else 0.0
        state.stopped_early, state.evaluations_since_best = False, 0
        self.expected_steps = steps
        if state.step and not self.done:
            epochs = steps / self.loader.steps_per_epoch
            self.schedule.change_length(state.step, steps, reached, self.progress, epochs)
