"""The interface of a task. A method that a task leaves out gives next-token prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from torch import nn

from smallforge.config.request import Flat
from smallforge.config.settings import Section, Settings
from smallforge.data.batching.batches import IGNORE, Batch, Examples
from smallforge.data.batching.order import Keys
from smallforge.data.batching.sequences import Sequences
from smallforge.data.cache.spool import Side
from smallforge.data.rows.groups import RowShape
from smallforge.data.stored import Corpus
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.data.translation.language_tokens import Frame
from smallforge.evaluation.loss import count_bytes, evaluate
from smallforge.evaluation.references import References
from smallforge.evaluation.row_losses import RowLosses
from smallforge.evaluation.tallies import Measured
from smallforge.evaluation.task_scores import Scoring
from smallforge.inference.decoding import BATCH_SIZE
from smallforge.inference.responding import open_chat
from smallforge.inference.translation import Search, translate
from smallforge.models.architectures.ensemble import Ensemble
from smallforge.models.language_model import LanguageModel
from smallforge.models.specs import ModelSpec
from smallforge.runs.call_settings import CallSettings
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.outside import Opened
from smallforge.runs.log import LogRow, by_source
from smallforge.system.accelerator import Accelerator
from smallforge.system.errors import InputError
from smallforge.tasks.custom_loss import CustomLoss
from smallforge.tasks.ensemble_loss import EnsembleLoss
from smallforge.tasks.next_token import NextTokenLoss

if TYPE_CHECKING:
    from smallforge.evaluation.answers import Answer

_PUBLIC_NAMES = {
    "synthetic": "text",
    "conversations": "chat",
    "responses": "chat",
    "pairs": "translation",
}
"""Runs record these tasks under names that are older than `--task`."""


class Validation(NamedTuple):
    """A model, and the rows to score it on."""

    model: LanguageModel
    examples: Examples
    vocabulary: Vocabulary
    settings: Settings
    machine: Accelerator

    @property
    def accelerator(self) -> Accelerator:
        """The usual name of `machine`, which keeps its released name as a field."""
        return self.machine

    references: References | None = None
    """What `Task.references` gave, if it has been asked already."""


class Start(NamedTuple):
    """A run that is about to take steps, for the first time or again."""

    model: LanguageModel
    settings: Settings
    folder: RunFolder
    machine: Accelerator
    is_new: bool
    upcoming: Callable[[], Iterable[Batch]]
    """This rank's batches of the next few steps, whenever it is called."""
    corpus: Corpus | None = None
    deadline: float | None = None
    """When a run with a time budget must end, on the clock of `awake`."""

    @property
    def accelerator(self) -> Accelerator:
        """The usual name of `machine`, which keeps its released name as a field."""
        return self.machine


class Decoding(NamedTuple):
    """How `Task.predict` should decode. A task that generates nothing needs only the batch size."""

    batch_size: int = BATCH_SIZE
    max_new_tokens: int | None = None
    beam: int = Search.beam
    frame: Frame | None = None
    """The language tokens of a translator's direction."""
    has_references: bool = True
    """False if the rows are only questions, as those of the `predict` command are."""


class Task(ABC):
    """What a run learns: its settings, rows, objective, scores and predictions, in that order."""

    name: ClassVar[str]
    """The name that a run records as its `kind`."""
    needs: ClassVar[str] = "other rows"
    """The rows that it learns from. The words complete "--task NAME needs ..." in a refusal."""
    Options: ClassVar[type[Section]] = Section
    """Its own settings. The user gives them as `task.KEY`, and `options` reads them."""
    own_settings: ClassVar[tuple[str, ...]] = ()
    """Settings outside the `task` section that no other task reads, such as `training.beta`."""
    length: ClassVar[Flat]
    """How long to train when the user does not say."""
    running_text: ClassVar[bool] = False
    """Whether its rows are windows of text, whose length and number the planner may choose."""
    causal: ClassVar[bool] = True
    """Whether a model that sees later tokens would cheat, and is therefore refused."""
    uses_dropout: ClassVar[bool] = True
    safe_passes: ClassVar[float] = 4
    """Past this many epochs, more time tends to mean more memorising."""
    decay_share: ClassVar[float] = 1
    """Its weight decay over many epochs, as a share of the one for running text."""
    adapter_lr_share: ClassVar[float] = 1
    """The learning rate that a time budget gives LoRA, as a share of the one for answers."""
    pipeline_tag: ClassVar[str] = "text-generation"
    metrics: ClassVar[tuple[str, ...]] = ()
    """What `evaluation.metric` may name, besides the loss."""
    rows: ClassVar[RowShape | None] = None
    """A shape of rows that only this task has. Data of that shape has `name` as its kind."""
    unit: ClassVar[str] = "tokens"
    """What its examples count as targets. Its loss is a mean over these."""
    closing_tokens: ClassVar[int] = 0
    """About how many tokens `closing_scores` generates. A time budget allows for them."""
    advice_on_few_rows: ClassVar[str | None] = None
    """What the summary adds when a model was trained from scratch on little data."""
    scoring: ClassVar[Scoring | None] = None
    """Scores of its own for its answers, with a baseline. `eval` then needs no `--answers`."""
    joins_sources: ClassVar[bool] = False
    """Whether `examples` takes several data sets at once, as one list of rows."""

    @property
    def public_name(self) -> str:
        """The name that `--task` takes and the plan shows."""
        return _PUBLIC_NAMES.get(self.name, self.name)

    @property
    def takes_custom_loss(self) -> bool:
        """Whether its objective follows `--loss`. One of its own is taken not to."""
        return type(self).objective is Task.objective

    def claims(self, settings: Settings, corpus: Corpus) -> bool:
        """Whether this task is the default for these rows."""
        return corpus.kind == self.name

    def accepts(self, settings: Settings, corpus: Corpus) -> bool:
        """Whether it can learn from these rows when the user names it."""
        return self.claims(settings, corpus)

    def for_run(self) -> Self:
        """The object that serves one run. A task that keeps state returns a copy."""
        return self

    def options(self, settings: Settings) -> Any:
        """The `task` section of `settings`, as an instance of `Options`."""
        return self.Options.model_validate(
            settings.task.model_dump(include=set(self.Options.model_fields))
        )

    @abstractmethod
    def examples(self, corpus: Corpus, side: Side, settings: Settings) -> Examples:
        """The training or validation rows, which make the batches. Too few are refused."""

    def in_mixture(self, corpus: Corpus, side: Side, settings: Settings) -> Corpus | None:
        """One of several data sets, as `examples` should get it. None leaves it out."""
        return corpus

    def show(self, batch: Batch, row: int, vocabulary: Vocabulary) -> str:
        """One row of a batch for `--preview`, with its targets between ⟦ and ⟧."""
        padded = len(batch.inputs) > 1
        end = int((batch.targets[row] != IGNORE).nonzero().max()) + 1 if padded else None
        inputs, targets = batch.inputs[row, :end].tolist(), batch.targets[row, :end].tolist()
        ids = inputs + ([] if targets[-1] == IGNORE else targets[-1:])
        trained = [False] + [target != IGNORE for target in targets]
        text = ""
        if batch.source is not None:
            text = vocabulary.tokenizer.backend.decode(batch.source[row].tolist(), False) + "\n"
        for is_trained, run in groupby(zip(ids, trained, strict=False), key=lambda pair: pair[1]):
            span = vocabulary.output.backend.decode([index for index, _ in run], False)
            text += f"⟦{span}⟧" if is_trained else span
        return text

    def spec_for(self, spec: ModelSpec, corpus: Corpus, settings: Settings) -> ModelSpec:
        """The model to train. An encoder gets its head here."""
        return spec

    def length_for(self, corpus: Corpus, settings: Settings) -> Flat:
        """Defaults that follow from the number of rows, such as the epochs and the batch."""
        return {}

    def model_defaults(self, corpus: Corpus, spec: ModelSpec, from_base: bool) -> Flat:
        """Values under `model`. Like `defaults`, they hold only where the user gave none."""
        return {}

    def defaults(self, settings: Settings, from_base: bool) -> Flat:
        return {}

    def options_for(self, passes: float) -> Flat:
        """Options for a model from scratch, once a time budget knows how many epochs it buys."""
        return {}

    def seq_len(self, context: int | None, longest: int | None, fixed: bool) -> int | None:
        """The default length, for a model made for `context` positions that can read `longest`."""
        return context or (longest and min(longest, 256))

    def call_settings(self, corpus: Corpus, settings: Settings) -> CallSettings:
        """How the trained model is to be called. A new run records this."""
        tokenizer = corpus.vocabulary.output
        return CallSettings(
            task=self.public_name,
            context=settings.training.seq_len,
            stop_tokens=[tokenizer.spelled([index]) for index in tokenizer.stop_ids],
        )

    def start(self, run: Start) -> None:  # noqa: B027
        """Called before the steps, so that the task can read or write the run's folder."""

    def objective(
        self, model: LanguageModel, vocabulary: Vocabulary, settings: Settings
    ) -> nn.Module:
        """The loss, as a module with the `forward` of `NextTokenLoss`.

        It returns sums, which the loop divides by `Examples.count_targets`.
        """
        if isinstance(model, Ensemble):
            return EnsembleLoss(self.objective(m, vocabulary, settings) for m in model.head.members)
        if settings.training.loss:
            return CustomLoss(model, vocabulary.size, settings.training.loss)
        return NextTokenLoss(model, vocabulary.size, settings.training.label_smoothing)

    def target_bytes(self, batch: Batch, vocabulary: Vocabulary) -> int:
        """The bytes of text that the targets spell, for bits per byte."""
        return count_bytes(batch, vocabulary) if self.unit == "tokens" else 0

    def loss(self, val: Validation, batches: list[Keys]) -> float:
        """The mean loss on some rows, for planning and for `evaluation.train_loss`."""
        scores = evaluate(val.model, val.examples, batches, val.vocabulary, val.accelerator)
        return scores["loss"] or 0.0

    def references(
        self, examples: Examples, vocabulary: Vocabulary, settings: Settings
    ) -> References | None:
        """The raw text of the validation answers, if its scores compare with them."""
        return None

    def scores(self, val: Validation) -> LogRow:
        """What an evaluation during training adds to the log. It must hold `val_loss`."""
        scores = loss_scores(val, val.settings.evaluation.max_tokens)
        return {k if k in ("C", "H", "R") else f"val_{k}": v for k, v in scores.items()}

    def closing_scores(self, val: Validation) -> LogRow:
        """What only the last evaluation adds, by generating about `closing_tokens`."""
        return {}

    def keep_best(self, folder: RunFolder) -> None:  # noqa: B027
        """Called on the first rank when the weights that `scores` last saw are kept as the best."""

    def measure(
        self, val: Validation, batches: list[Keys], folder: RunFolder | None, *, by_row: bool
    ) -> Measured:
        """What `eval` reports for the model of `folder`. `by_row` asks for tallies too."""
        losses = RowLosses(val.examples, val.vocabulary) if by_row else None
        note = losses.note if losses else None
        scores: LogRow = evaluate(
            val.model, val.examples, batches, val.vocabulary, val.accelerator, note
        )
        if sources := by_source(scores, "loss"):
            scores = {k: v for k, v in scores.items() if "/" not in k} | {"loss_by_source": sources}
        return Measured(scores, losses.tallies() if losses else {})

    def predict(
        self, subject: Opened, settings: Settings, rows: Sequence[Any], decoding: Decoding
    ) -> list["Answer"]:
        """The model's answer to each row, beside the row's reference. `eval` scores these.

        The rows are conversations, or sentence pairs if `decoding` has a frame.
        """
        # This imports sacrebleu, which a training run should not have to wait for.
        from smallforge.evaluation.answers import Answer, answer_conversations, answer_questions

        if not decoding.frame:
            chat = open_chat(subject, settings.data, settings.training.seq_len)
            answer = answer_conversations if decoding.has_references else answer_questions
            return answer(chat, rows, decoding.max_new_tokens, decoding.batch_size)
        sources, references = map(list, zip(*rows, strict=True))
        model, vocabulary = subject.model, subject.vocabulary
        search, longest = Search(decoding.beam), subject.settings.training.seq_len
        texts = translate(model, vocabulary, sources, search, longest, frame=decoding.frame)
        return list(map(Answer, sources, references, texts))


def validation_batches(val: Validation, max_tokens: int | None) -> list[Keys]:
    chosen = val.settings.evaluation
    return val.examples.evaluation_batches(chosen.batch_size or 1, max_tokens, chosen.part)


def loss_scores(val: Validation, max_tokens: int | None) -> dict[str, Any]:
    batches = validation_batches(val, max_tokens)
    return evaluate(val.model, val.examples, batches, val.vocabulary, val.accelerator)


def purpose_of(side: Side) -> str:
    return "training" if side == "train" else "validation"


def refuse_empty(rows: Sequences, name: str, side: Side) -> Sequences:
    if not len(rows):
        raise InputError(
            f"No row of {name} is left for {purpose_of(side)}: {rows.dropped} do not fit "
            f"in {rows.seq_len} tokens. Raise --seq-len, or add rows."
        )
    return rows
