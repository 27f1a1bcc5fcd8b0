"""`--max-minutes`: measures the machine, and chooses what the user left open."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from smallforge.config.settings import Settings
from smallforge.data.batches import Examples
from smallforge.data.examples import examples_of
from smallforge.data.stored import Corpus
from smallforge.models import registry
from smallforge.models.language_model import LanguageModel
from smallforge.system.machine import Machine, has_native_bf16, is_out_of_memory
from smallforge.training import defaults
from smallforge.training.speed import DISK_BYTES_PER_SECOND, Speed, measure_speed


class Rung(NamedTuple):
    layers: int
    width: int
    batch_size: int
    seq_len: int

    @property
    def parameters(self) -> int:
        """About how many the blocks have."""
        return 10 * self.layers * self.width**2


LADDER = (
    Rung(1, 64, 16, 64),
    Rung(2, 64, 16, 64),
    Rung(2, 128, 16, 128),
    Rung(4, 128, 16, 128),
    Rung(4, 256, 16, 256),
    Rung(6, 384, 24, 256),
    Rung(8, 512, 16, 512),
    Rung(12, 768, 8, 1024),
)
TOKENS_PER_PARAMETER = 25
"""A rung is taken if the budget trains it on this many."""
DATA_PER_PARAMETER = 1.0
"""And if the data has this many tokens for each of its parameters."""
SAFE_PASSES = 4
"""Past this many passes the rate is lowered, so that more time does not mean more memorising."""
ACCELERATOR_BATCH = 4
_WIDEST_WITH_NGRAMS = 384
_EXIT_SECONDS = 0.15


@dataclass
class Plan:
    settings: Settings
    expected_steps: int
    closing_seconds: float
    """What to keep back for the last evaluation and the last saves."""
    choices: dict[str, Any]


class Planner:
    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        machine: Machine,
        deadline: float,
        build: Callable[[Settings], LanguageModel],
        from_scratch: bool,
    ) -> None:
        self.given, self.corpus, self.machine = settings, corpus, machine
        self.deadline, self.build, self.from_scratch = deadline, build, from_scratch
        self.data_tokens = len(corpus.train.ids) or 10**12

    def seconds_left(self) -> float:
        return min(self.machine.gather(max(self.deadline - time.monotonic(), 0.05)))

    def choose_shape(self) -> tuple[Settings, Speed]:
        """Climb the ladder for as long as the next rung, once timed, gets enough tokens."""
        model = self.given.model
        free = self.from_scratch and defaults.is_built_in(self.given) and model.size is None
        if not free or {"layers", "width", "heads"} & set(model.options):
            settings = self._with(None)
            return settings, self._measure(settings)
        rung, settings = LADDER[0], self._with(LADDER[0])
        speed = self._measure(settings)
        for higher in LADDER[1:]:
            wanted = TOKENS_PER_PARAMETER * higher.parameters
            hoped = self._affordable(settings, speed) * (rung.parameters / higher.parameters) ** 0.5
            if hoped < wanted or self.data_tokens < DATA_PER_PARAMETER * higher.parameters:
                break
            try:
                tried = self._with(higher)
                its_speed = self._measure(tried)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                break
            if self._affordable(tried, its_speed) < wanted:
                break
            rung, settings, speed = higher, tried, its_speed
        return settings, speed

    def _with(self, rung: Rung | None) -> Settings:
        settings = self.given.model_copy(deep=True)
        training, on_cpu = settings.training, self.machine.device.type == "cpu"
        if rung is not None:
            # Of all sizes, only this one leaves the heads and the feed-forward to follow the width.
            shape: dict[str, Any] = {"size": "tiny", "layers": rung.layers, "width": rung.width}
            if settings.model.name == "gpt":
                shape["feed_forward"] = 3 * rung.width
            settings.model = settings.model.model_copy(update=shape | settings.model.options)
            if self.corpus.kind in ("text", "synthetic"):
                training.fill(seq_len=max(min(rung.seq_len, self.data_tokens // 8), 16))
                tokens = rung.batch_size * rung.seq_len * (1 if on_cpu else ACCELERATOR_BATCH)
                training.fill(
                    batch_size=max(min(tokens, self.data_tokens // 16) // training.seq_len, 2)
                )
        if (
            on_cpu
            and has_native_bf16()
            and (rung is None or rung.width > 64)
            and defaults.is_built_in(settings)
        ):
            training.fill(precision="bf16")
        return settings

    def _parts(self, settings: Settings) -> int:
        return settings.training.grad_accum * self.machine.ranks

    def _examples(self, settings: Settings) -> Examples:
        return examples_of(self.corpus, "train", settings.data, settings.training.seq_len)

    def _measure(self, settings: Settings) -> Speed:
        trial = settings.model_copy(deep=True)
        if self._takes_ngrams(trial):  # their cost a step hardly depends on the table's size
            self._add_ngrams(trial, rows=1024)
        return measure_speed(
            self.build(trial),
            self._examples(trial),
            self.corpus.vocabulary,
            trial,
            self.machine,
            self.seconds_left(),
        )

    def _steps(self, settings: Settings, speed: Speed, seconds: float) -> float:
        limit = defaults.expected_steps(settings, self._examples(settings), self._parts(settings))
        return max(min(seconds / speed.step_seconds, limit), 1)

    def _affordable(self, settings: Settings, speed: Speed) -> float:
        return self._steps(settings, speed, 0.9 * self.seconds_left()) * speed.step_tokens

    def _takes_ngrams(self, settings: Settings) -> bool:
        model = settings.model
        if (
            not self.from_scratch
            or self.corpus.kind != "text"
            or not defaults.is_built_in(settings)
        ):
            return False
        narrow = registry.configure(model, 1, 1).width <= _WIDEST_WITH_NGRAMS
        return narrow and "ngram_order" not in model.options

    def _add_ngrams(self, settings: Settings, rows: int | None = None, tokens: float = 0) -> None:
        """The longest n-gram spans six to eight bytes. The table grows with the text that fills
        it."""
        sizes = self.corpus.vocabulary.tokenizer.token_bytes
        token_size = 4 if sizes is None else sizes[self.corpus.train.ids[:100_000]].mean()
        if token_size < 1.5 or self.corpus.vocabulary.tokenizer.kind == "char":
            order = 8 if min(2 * self.data_tokens, tokens) > 1e6 else 6
        else:
            order = 4 if token_size < 2.5 else 3
        row_bytes = 4 * (order - 1) * registry.configure(settings.model, 1, 1).width
        savable = min(self.seconds_left() * DISK_BYTES_PER_SECOND / 150, 3.5e8) / row_bytes
        rows = rows or 2 ** round(
            math.log2(max(min(min(tokens, self.data_tokens) / 6, savable), 1024))
        )
        chosen = {"ngram_order": order, "ngram_rows": rows}
        settings.model = settings.model.model_copy(update=chosen | settings.model.options)

    def plan(self) -> Plan:
        settings, speed = self.choose_shape()
        seconds, evaluation = self.seconds_left(), settings.evaluation
        if self._takes_ngrams(settings):
            self._add_ngrams(settings, tokens=self._affordable(settings, speed))
            config = registry.configure(settings.model, 1, 1)
            speed.weight_bytes += 4 * config.width * config.ngram_rows * (config.ngram_order - 1)
        val_tokens = examples_of(
            self.corpus, "val", settings.data, settings.training.seq_len
        ).tokens
        allowed = max(0.04 * seconds, min(0.9, 0.25 * seconds))
        if speed.evaluation_seconds(val_tokens) > allowed:
            evaluation.fill(max_tokens=max(int(allowed / speed.evaluation_seconds(1)), 256))
        scoring = speed.evaluation_seconds(min(val_tokens, evaluation.max_tokens or val_tokens))
        closing = scoring + 3.5 * speed.save_seconds + _EXIT_SECONDS
        steps = round(self._steps(settings, speed, 0.96 * (seconds - closing)))
        evaluations = min(int(0.03 * seconds / (scoring + speed.save_seconds)), 10)
        saves = max(min(int(0.02 * seconds / speed.save_seconds / 2), int(seconds / 20) + 3), 1)
        evaluation.fill(every=steps // (evaluations + 1) + 1 + steps // 50 if evaluations else 0)
        settings.output.fill(
            save_every=steps // (saves + 1) + 1 + steps // 50, log_every=max(steps // 200, 10)
        )
        self._regularise(settings, steps / speed.steps_per_epoch)
        before = self.given.flat(given_only=True)
        choices = {k: v for k, v in settings.flat(given_only=True).items() if before.get(k) != v}
        return Plan(settings, steps, closing, choices)

    def _regularise(self, settings: Settings, passes: float) -> None:
        optimizer = settings.optimizer
        if not self.from_scratch:
            return
        if optimizer.is_open("schedule"):
            optimizer.fill(hold_ratio=0.4)
        if defaults.is_built_in(settings) and optimizer.is_open("lr"):
            rate = defaults.peak_rate(registry.configure(settings.model, 1, 1).width)
            safe = SAFE_PASSES * (5 if self.corpus.kind == "pairs" else 1)
            rate *= min(safe / passes, 1) ** 1.25 / (3 if optimizer.name == "adamw" else 1)
            optimizer.lr = float(f"{rate:.2g}")
