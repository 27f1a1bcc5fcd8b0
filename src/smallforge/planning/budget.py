"""`--max-minutes`: the rules that turn a span of time into a shape, a batch and a length."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from smallforge.config.request import Request, under
from smallforge.planning.defaults import expected_steps
from smallforge.planning.facts import DISK_BYTES_PER_SECOND, Facts, Speed
from smallforge.system.errors import UnfitModel
from smallforge.system.machine import is_out_of_memory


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
ACCELERATOR_BATCH = 4
_WIDEST_WITH_NGRAMS = 384


class Spent(NamedTuple):
    draft: Request
    steps: int
    closing_seconds: float


@dataclass
class Budget:
    facts: Facts
    measure: Callable[[Request], Speed]
    seconds_left: Callable[[], float]

    def spend(self, request: Request) -> Spent:
        draft, speed = self._choose_shape(request)
        seconds = self.seconds_left()
        if self._takes_ngrams(draft):
            draft = self._with_ngrams(draft, tokens=self._affordable(draft, speed))
            table = self._row_bytes(draft) * draft.model.options["ngram_rows"]
            speed = replace(speed, weight_bytes=speed.weight_bytes + table)
        val_tokens = self.facts.examples(draft, "val").tokens
        allowed = max(0.04 * seconds, min(0.9, 0.25 * seconds))
        if speed.evaluation_seconds(val_tokens) > allowed:
            affordable = max(int(allowed / speed.evaluation_seconds(1)), 256)
            draft = draft.add("budget", {"evaluation.max_tokens": affordable})
        scored = min(val_tokens, draft.evaluation.max_tokens or val_tokens)
        closing = speed.closing_seconds(scored)
        steps = round(self._steps(draft, speed, 0.96 * (seconds - closing)))
        each = speed.evaluation_seconds(scored) + speed.save_seconds
        evaluations = min(int(0.03 * seconds / each), 10)
        saves = max(min(int(0.02 * seconds / speed.save_seconds / 2), int(seconds / 20) + 3), 1)
        periods = {
            "evaluation.every": steps // (evaluations + 1) + 1 + steps // 50 if evaluations else 0,
            "output.save_every": steps // (saves + 1) + 1 + steps // 50,
            "output.log_every": max(steps // 200, 10),
        }
        return Spent(draft.add("budget", periods), steps, closing)

    @property
    def _data_tokens(self) -> int:
        return self.facts.corpus.train_tokens or 10**12

    def _choose_shape(self, request: Request) -> tuple[Request, Speed]:
        """Climb the ladder for as long as the next rung, once timed, gets enough tokens."""
        model = request.model
        free = self.facts.spec.sizes and not self.facts.base and model.size is None
        if not free or {"layers", "width", "heads"} & set(model.options):
            draft = self._with_precision(request, wide=True)
            return draft, self._measure(draft)
        rung, draft = LADDER[0], self._on_rung(request, LADDER[0])
        speed = self._measure(draft)
        for higher in LADDER[1:]:
            wanted = TOKENS_PER_PARAMETER * higher.parameters
            hoped = self._affordable(draft, speed) * (rung.parameters / higher.parameters) ** 0.5
            if hoped < wanted or self._data_tokens < DATA_PER_PARAMETER * higher.parameters:
                break
            try:
                tried = self._on_rung(request, higher)
                its_speed = self._measure(tried)
            except (RuntimeError, MemoryError, UnfitModel) as error:
                if not (is_out_of_memory(error) or isinstance(error, UnfitModel)):
                    raise
                break
            if self._affordable(tried, its_speed) < wanted:
                break
            rung, draft, speed = higher, tried, its_speed
        return draft, speed

    def _on_rung(self, draft: Request, rung: Rung) -> Request:
        shape = {"layers": rung.layers, "width": rung.width}
        if draft.model.name == "gpt":
            shape["feed_forward"] = 3 * rung.width
        draft = draft.add("budget", under("model", **self.facts.spec.resized(draft, **shape)))
        if self.facts.task.running_text:
            seq_len = max(min(rung.seq_len, self._data_tokens // 8), 16)
            draft = draft.add("budget", {"training.seq_len": seq_len})
            on_cpu = self.facts.hardware.device == "cpu"
            tokens = rung.batch_size * rung.seq_len * (1 if on_cpu else ACCELERATOR_BATCH)
            rows = max(min(tokens, self._data_tokens // 16) // draft.training.seq_len, 2)
            draft = draft.add("budget", {"training.batch_size": rows})
        return self._with_precision(draft, wide=rung.width > 64)

    def _with_precision(self, draft: Request, wide: bool) -> Request:
        hardware = self.facts.hardware
        pays = hardware.device == "cpu" and hardware.native_bf16 and wide and self.facts.spec.tuned
        return draft.add("budget", {"training.precision": "bf16"}) if pays else draft

    def _measure(self, draft: Request) -> Speed:
        # The cost of n-grams in a step hardly depends on the table's size.
        return self.measure(self._with_ngrams(draft) if self._takes_ngrams(draft) else draft)

    def _steps(self, draft: Request, speed: Speed, seconds: float) -> float:
        limit = expected_steps(draft, self.facts.examples(draft), self.facts.micro_batches(draft))
        return max(min(seconds / speed.step_seconds, limit), 1)

    def _affordable(self, draft: Request, speed: Speed) -> float:
        return self._steps(draft, speed, 0.9 * self.seconds_left()) * speed.step_tokens

    def _takes_ngrams(self, draft: Request) -> bool:
        shape = self.facts.spec.shape(draft)
        if self.facts.base or self.facts.corpus.kind != "text" or shape is None:
            return False
        return shape.width <= _WIDEST_WITH_NGRAMS and "ngram_order" not in draft.model.options

    def _with_ngrams(self, draft: Request, tokens: float = 0) -> Request:
        """The longest n-gram spans six to eight bytes. The table grows with the `tokens` that fill
        it."""
        corpus = self.facts.corpus
        sizes = corpus.vocabulary.tokenizer.token_bytes
        token_size = 4 if sizes is None else sizes[corpus.train.ids[:100_000]].mean()
        if token_size < 1.5 or corpus.vocabulary.tokenizer.kind == "char":
            order = 8 if min(2 * self._data_tokens, tokens) > 1e6 else 6
        else:
            order = 4 if token_size < 2.5 else 3
        draft = draft.add("budget", {"model.ngram_order": order})
        savable = min(self.seconds_left() * DISK_BYTES_PER_SECOND / 150, 3.5e8)
        rows = min(min(tokens, self._data_tokens) / 6, savable / self._row_bytes(draft))
        return draft.add("budget", {"model.ngram_rows": 2 ** round(math.log2(max(rows, 1024)))})

    def _row_bytes(self, draft: Request) -> int:
        shape = self.facts.spec.shape(draft)
        assert shape
        return 4 * (shape.ngram_order - 1) * shape.width
