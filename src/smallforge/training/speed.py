"""How fast a model trains on this machine."""

import time
from dataclasses import dataclass

from smallforge.config.settings import Settings
from smallforge.data.batches import Examples, Feed
from smallforge.data.vocabulary import Vocabulary
from smallforge.models.kernels import choose_kernels
from smallforge.models.language_model import LanguageModel
from smallforge.system.machine import Machine
from smallforge.training.loop import Loop
from smallforge.training.schedule import Schedule

DISK_BYTES_PER_SECOND = 4e8


@dataclass
class Speed:
    step_seconds: float
    step_tokens: float
    steps_per_epoch: int
    weight_bytes: int

    def evaluation_seconds(self, tokens: int) -> float:
        return 0.3 * self.step_seconds * tokens / self.step_tokens

    @property
    def save_seconds(self) -> float:
        return 0.01 + self.weight_bytes / DISK_BYTES_PER_SECOND


def measure_speed(
    model: LanguageModel,
    examples: Examples,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Machine,
    seconds_left: float,
) -> Speed:
    """Time real steps at a rate of zero, which leaves the weights as they are."""
    trial = settings.model_copy(deep=True)
    trial.optimizer.lr = trial.optimizer.ngram_lr = 0.0
    trial.optimizer.ngram_restart = False
    trial.training.max_steps = trial.training.max_tokens = trial.training.epochs = None
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    parts = trial.training.grad_accum * machine.ranks
    feed = Feed(examples, trial.training, parts, machine.rank, machine.ranks)
    alone = Machine.pick(str(machine.device), trial.training.precision)
    loop = Loop(model, feed, vocabulary, trial, alone, Schedule(0), 1)
    choose_kernels(model, machine.device)
    times: list[float] = []
    while all(machine.gather(_needs_more(times, seconds_left))):
        started = time.perf_counter()
        loop.train_step()
        alone.synchronize()
        times.append(time.perf_counter() - started)
    for buffer, before in buffers:
        buffer.copy_(before)
    warm = sorted(times[1:] or times)
    return Speed(
        max(machine.gather(warm[(len(warm) - 1) // 2])),
        examples.tokens / feed.steps_per_epoch,
        feed.steps_per_epoch,
        sum(4 * weight.numel() for weight in model.parameters() if weight.requires_grad),
    )


def _needs_more(times: list[float], seconds_left: float) -> bool:
    """The first step is slow and does not count. Two more do, and up to seven if they are cheap."""
    if len(times) < 3:
        return sum(times) < seconds_left / 3 and sum(times[1:]) < seconds_left / 20
    return len(times) < 8 and sum(times[1:]) < seconds_left / 100
