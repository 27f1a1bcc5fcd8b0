"""How far along a run is, and the learning rates that follow from that."""

import math
from dataclasses import dataclass

from smallforge.config.settings import OptimizerSettings, TrainingSettings

DEFAULT_WARMUP_RATIO = 0.02
_TABLE_HOLD = 0.4
_TOLERATED_PASSES = 1.02


def step_limit(training: TrainingSettings, steps_per_epoch: int) -> int | None:
    by_epochs = training.epochs and math.ceil(round(training.epochs * steps_per_epoch, 6))
    return min((int(limit) for limit in (training.max_steps, by_epochs) if limit), default=None)


def warmup_steps(settings: OptimizerSettings, total_steps: int) -> int:
    if settings.warmup_steps is not None and settings.warmup_ratio is None:
        return settings.warmup_steps
    ratio = DEFAULT_WARMUP_RATIO if settings.warmup_ratio is None else settings.warmup_ratio
    by_ratio = round(ratio * total_steps)
    return by_ratio if settings.warmup_steps is None else min(settings.warmup_steps, by_ratio)


def decay(settings: OptimizerSettings, progress: float) -> float:
    """The share of the peak rate, at `progress` through what follows the warm-up."""
    fallen = min(max((progress - settings.hold_ratio) / (1 - settings.hold_ratio), 0), 1)
    shapes = {"linear": 1 - fallen, "cosine": (1 + math.cos(math.pi * fallen)) / 2, "constant": 1}
    return settings.final_lr_ratio + (1 - settings.final_lr_ratio) * shapes[settings.schedule]


@dataclass
class Schedule:
    """What has to be remembered, since a run that ends by the clock has no known step count."""

    warmup: int
    warm_progress: float = 0.0
    """The run's progress when the warm-up ended."""
    stretch: tuple[float, float] = (0.0, 0.0)
    """The progress between which the n-gram table is filled this time."""

    def factor(self, settings: OptimizerSettings, step: int, progress: float) -> float:
        if step <= self.warmup:
            self.warm_progress = progress
        if step < self.warmup:
            return (step + 1) / self.warmup
        return decay(settings, (progress - self.warm_progress) / max(1 - self.warm_progress, 1e-9))

    def begins_stretch(self, progress: float, passes: float) -> bool:
        """Whether to empty the table now, in a run of `passes`. The last stretch is one pass."""
        if progress < self.stretch[1] - 1e-9:
            return False
        later_stretches = max(math.ceil((1 - progress) * passes - _TOLERATED_PASSES), 0)
        self.stretch = progress, 1 - later_stretches / passes
        return True

    def table_factor(self, progress: float) -> float:
        start, end = self.stretch
        return min((end - progress) / (end - start) / (1 - _TABLE_HOLD), 1)
