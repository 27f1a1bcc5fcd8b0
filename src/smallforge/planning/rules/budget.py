"""`--max-minutes`: the rules that turn a span of time into a shape, a batch and a length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from smallforge.config.request import Request, under
from smallforge.models.ngram import rules as ngram_rules
from smallforge.models.ngram.fitting import gate_tokens
from smallforge.planning.facts import Facts, Speed
from smallforge.planning.rules import compilation, network
from smallforge.planning.rules.defaults import expected_steps
from smallforge.planning.rules.finetuning import choose_batch
from smallforge.planning.rules.scaling import WIDTHS, Shape, has_enough_data, shape_of
from smallforge.system.accelerator import is_out_of_memory
from smallforge.system.errors import UnfitModel

_SAMPLED_TOKENS = 512
_OTHER_LIMITS = ("training.max_steps", "training.max_tokens", "training.epochs")
_DECODING_COST = 8
"""Of generating a token, as a multiple of scoring one."""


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
        if not any(map(draft.flat().get, _OTHER_LIMITS)):
            steps_now = self._steps(draft, speed, self.seconds_left())
            if (resized := choose_batch(draft, self.facts, steps_now)) is not draft:
                draft, speed = resized, self.measure(resized)
        seconds, train = self.seconds_left(), self.facts.examples(draft)
        plain_steps = self._steps(draft, speed, seconds)
        draft, speed, compiling = compilation.choose_for_time(draft, self.facts, speed, plain_steps)
        seconds -= compiling
        speed = replace(speed, fitted_tokens=gate_tokens(train))
        val_tokens = self.facts.examples(draft, "val").tokens
        speed = replace(speed, scoring_share=speed.scoring_share * _evaluation_cost(draft))
        allowed = max(0.02 * seconds, min(0.9, 0.15 * seconds))
        if speed.scoring_seconds(val_tokens) > allowed:
            affordable = max(int(allowed / speed.scoring_seconds(1)), 256)
            draft = draft.add("budget", {"evaluation.max_tokens": affordable})
        scored = min(val_tokens, draft.evaluation.max_tokens or val_tokens)
        written = min(self.facts.task.closing_tokens, scored)
        closing = speed.closing_seconds(scored + _DECODING_COST * written)
        steps = round(self._steps(draft, speed, 0.94 * (seconds - closing)))
        each = speed.evaluation_seconds(scored) + speed.save_seconds
        evaluations = min(int(0.06 * seconds / each), 10)
        saves = max(min(int(0.02 * seconds / speed.save_seconds / 2), int(seconds / 20) + 3), 1)
        periods = {
            "evaluation.every": steps // (evaluations + 1) + 1 + steps // 50 if evaluations else 0,
            "output.save_every": steps // (saves + 1) + 1 + steps // 50,
            "output.log_every": max(steps // 200, 10),
        }
        epochs = steps / train.steps_per_epoch(draft.training, self.facts.micro_batches(draft))
        wanted = {} if self.facts.base else self.facts.task.options_for(epochs)
        options = {key: value for key, value in wanted.items() if key in self.facts.spec.options}
        return Spent(draft.add("budget", periods | under("model", **options)), steps, closing)

    @property
    def _data_tokens(self) -> int:
        return self.facts.corpus.train_tokens or 10**12

    def _choose_shape(self, request: Request) -> tuple[Request, Speed]:
        """Widen the model for as long as the next shape, once timed, gets enough tokens."""
        model = request.model
        free = self.facts.spec.sizes and not self.facts.base and model.size is None
        if not free or {"layers", "width", "heads"} & set(model.options):
            draft = self._with_precision(request, wide=True)
            draft = self._for_text(draft, may_slide=request.training.is_open("seq_len"))
            return draft, self.measure(draft)
        shape, *wider = map(shape_of, WIDTHS)
        speed = self.measure(draft := self._shaped(request, shape))
        for larger in wider:
            hoped = self._affordable(draft, speed) * (shape.parameters / larger.parameters) ** 0.5
            if not has_enough_data(larger, hoped, self._data_tokens):
                break
            try:
                its_speed = self.measure(tried := self._shaped(request, larger))
            except (RuntimeError, MemoryError, UnfitModel) as error:
                if not (is_out_of_memory(error) or isinstance(error, UnfitModel)):
                    raise
                break
            if not has_enough_data(larger, self._affordable(tried, its_speed), self._data_tokens):
                break
            shape, draft, speed = larger, tried, its_speed
        return draft, speed

    def _shaped(self, draft: Request, shape: Shape) -> Request:
        options, asked = shape._asdict(), draft
        if ratio := self.facts.spec.budget_feed_forward:
            options["feed_forward"] = ratio * shape.width
        draft = draft.add("budget", under("model", **self.facts.spec.resized(draft, **options)))
        if self.facts.task.running_text:
            seq_len = max(min(shape.seq_len, self._data_tokens // 8), 16)
            draft = draft.add("budget", {"training.seq_len": seq_len})
            tokens = shape.step_tokens(self.facts.hardware.device == "cpu")
            rows = max(min(tokens, self._data_tokens // 16) // draft.training.seq_len, 2)
            draft = draft.add("budget", {"training.batch_size": rows})
        draft = self._with_precision(draft, wide=shape.width > 64)
        may_slide = asked.training.is_open("seq_len")
        return network.choose_for_text(self._for_text(draft, may_slide), self.facts, may_slide)

    def _with_precision(self, draft: Request, wide: bool) -> Request:
        hardware = self.facts.hardware
        pays = hardware.device == "cpu" and hardware.native_bf16 and wide and self.facts.spec.tuned
        return draft.add("budget", {"training.precision": "bf16"}) if pays else draft

    def _steps(self, draft: Request, speed: Speed, seconds: float) -> float:
        limit = expected_steps(draft, self.facts.examples(draft), self.facts.micro_batches(draft))
        return max(min(seconds / speed.step_seconds, limit), 1)

    def _affordable(self, draft: Request, speed: Speed) -> float:
        return self._steps(draft, speed, 0.9 * self.seconds_left()) * speed.step_tokens

    def _for_text(self, draft: Request, may_slide: bool) -> Request:
        """What pays when a built-in model learns running text from scratch."""
        facts, corpus = self.facts, self.facts.corpus
        shape = facts.spec.shape(draft)
        if facts.base or not corpus.is_text or shape is None or draft.lora.enabled:
            return draft
        large = corpus.vocabulary.size >= 4 * _SAMPLED_TOKENS and facts.spec.has_linear_head
        if large and facts.hardware.device == "cpu" and not draft.training.label_smoothing:
            drawn = _SAMPLED_TOKENS * max(shape.width // 128, 1)
            draft = draft.add("budget", {"training.sampled_tokens": 0 if corpus.parts else drawn})
        device = facts.hardware.device
        spec = facts.spec
        draft = ngram_rules.choose_options(draft, spec, corpus, shape.width, device, may_slide)
        return ngram_rules.record_outcome(draft, spec)  # A subclass's batches go by the switch.


def _evaluation_cost(draft: Request) -> int:
    """What an evaluation costs, as a multiple of taking the validation loss."""
    chosen = draft.evaluation
    generates = chosen.metric not in ("loss", "preference_accuracy")
    return 1 + chosen.train_loss + _DECODING_COST * generates
