"""A trained model, as `smallforge.load` returns it."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, overload

from smallforge.config.layering import FLAGS
from smallforge.config.request import validate
from smallforge.data.chat_format import TEMPLATE
from smallforge.data.corpus import load_corpus
from smallforge.data.in_memory import as_spec
from smallforge.data.markers import TextEncoder
from smallforge.data.minimal_pairs import read_minimal_pairs
from smallforge.data.pairs import Pair
from smallforge.data.prompts import as_prompts
from smallforge.data.sources import open_source
from smallforge.data.vocabulary import Vocabulary
from smallforge.evaluation.loss import evaluate
from smallforge.evaluation.minimal_pairs import pair_scores
from smallforge.inference.batching import BATCH_SIZE, complete_many
from smallforge.inference.chat import Chat
from smallforge.inference.sampling import Completion, Sampling, complete
from smallforge.inference.translation import Search, translate
from smallforge.runs.assembly import Loaded
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import by_source
from smallforge.runs.own_data import reload_corpus
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.system.machine import Machine
from smallforge.tasks.registry import examples_of, task_for

_COLUMNS = ("text_column", "prompt_column", "response_column")
OnText = Callable[[str], object] | None


class Run:
    def __init__(self, loaded: Loaded) -> None:
        self.path: Path = loaded.folder.path
        self.settings, self.vocabulary, self.model = (
            loaded.settings,
            loaded.vocabulary,
            loaded.model,
        )
        self.record = loaded.record.as_dict()
        self.tokenizer = loaded.vocabulary.tokenizer

    @overload
    def generate(self, prompt: str = "", **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: list[Any], **sampling: Any) -> list[str]: ...
    def generate(self, prompt: Any = "", **sampling: Any) -> str | list[str]:
        """The text that follows `prompt`, or each of a list. Takes the fields of `Sampling`, and
        with a list `batch_size`."""
        if isinstance(prompt, str):
            return self.complete(prompt, **sampling).text
        return [each.text for each in self.complete(list(prompt), **sampling)]

    @overload
    def complete(self, prompt: str = "", **sampling: Any) -> Completion: ...
    @overload
    def complete(self, prompt: list[Any], **sampling: Any) -> list[Completion]: ...
    def complete(
        self, prompt: Any = "", *, on_text: OnText = None, **sampling: Any
    ) -> Completion | list[Completion]:
        """Like `generate`, with the ids and the reason for stopping."""
        self._expect_translator(False)
        tokenizer, stop_ids = self.tokenizer, [self.tokenizer.eos_id]
        encoder = TextEncoder(tokenizer, self.settings.data)
        if isinstance(prompt, str):
            ids = encoder.prompt(prompt)
            return complete(self.model, tokenizer, ids, Sampling(**sampling), stop_ids, on_text)
        if on_text:
            raise InputError("on_text streams one prompt. Leave it out, or pass a single text.")
        size, prompts = sampling.pop("batch_size", BATCH_SIZE), []
        for each in as_prompts(prompt):
            try:
                if len(each.messages) > 1:
                    raise InputError("This is a conversation, and no text. Use chat.")
                prompts.append(encoder.prompt(each.messages[0]["content"]))
            except InputError as error:
                raise InputError(f"{each.place}: {error}") from None
        return complete_many(self.model, tokenizer, prompts, Sampling(**sampling), stop_ids, size)

    def conversation(self, system: str | None = None) -> Chat:
        self._expect_translator(False)
        return Chat(
            self.model, self.tokenizer, self.model.window or self.settings.training.seq_len, system
        )

    @overload
    def chat(self, prompt: str, system: str | None = None, **sampling: Any) -> str: ...
    @overload
    def chat(self, prompt: list[Any], system: str | None = None, **sampling: Any) -> list[str]: ...
    def chat(self, prompt: Any, system: str | None = None, **sampling: Any) -> str | list[str]:
        """One answer, or one to each of a list of texts, rows or lists of messages.

        `conversation` keeps the turns.
        """
        chat = self.conversation(system)
        if isinstance(prompt, str):
            return chat.ask(prompt, Sampling(**sampling)).text
        size = sampling.pop("batch_size", BATCH_SIZE)
        return [a.text for a in chat.answer_each(as_prompts(prompt), Sampling(**sampling), size)]

    def translate(self, lines: Iterable[str], *, first_number: int = 1, **search: Any) -> list[str]:
        """A translation for each line. Takes `beam`, `batch_size` and `length_penalty`."""
        self._expect_translator(True)
        if isinstance(lines, str):
            raise InputError("translate takes a list of lines. Put one sentence in brackets.")
        longest = self.settings.training.seq_len
        return translate(
            self.model, self.vocabulary, list(lines), Search(**search), longest, first_number
        )

    def evaluate(
        self,
        dataset: Any = None,
        *,
        seq_len: int | None = None,
        batch_size: int | None = None,
        beam: int = 5,
        **reading: Any,
    ) -> dict[str, Any]:
        """Scores on all of `dataset`, or else on the run's own validation data.

        `reading` takes the flags that say how to read it, such as `text_column` and `encoding`.
        """
        own = self.settings
        flags = {
            "dataset": as_spec(dataset),
            "seq_len": seq_len,
            "batch_size": batch_size,
            **reading,
        }
        given = {FLAGS[name]: value for name, value in flags.items() if value is not None}
        if dataset is None:
            inherited = {key: value for key, value in own.flat().items() if key.startswith("data.")}
        else:
            named = ("source_lang", "target_lang", "token_dtype", "markers", "ignore_fields")
            named += () if any(reading.get(name) for name in _COLUMNS) else _COLUMNS  # type: ignore[assignment]
            inherited = {f"data.{name}": getattr(own.data, name) for name in named}
        settings = validate({"training.seq_len": own.training.seq_len} | inherited | given)
        data, length = settings.data, settings.training.seq_len
        if data.source_lang and not self.model.translates:
            raise InputError(f"{self.path} is no translator. Leave --source-lang out.")
        machine = Machine(next(self.model.parameters()).device)
        if dataset is not None and (minimal_pairs := read_minimal_pairs(data)):
            return pair_scores(self.model, self.tokenizer, minimal_pairs, machine)
        if self.model.longest and length > self.model.longest:
            raise InputError(
                f"--seq-len {length} is past this model's limit of {self.model.longest}."
            )
        # A model that knows no markers is shown conversations with the markers as plain text.
        vocabulary = Vocabulary(self.tokenizer.copy(), self.vocabulary.target)
        vocabulary.tokenizer.config.setdefault("chat_template", TEMPLATE)
        if dataset is None:
            advice = "pass --dataset with text that the run was not trained on."
            corpus = reload_corpus(RunFolder(self.path), data, vocabulary, advice)
        else:
            corpus = load_corpus(data, vocabulary, whole=True)
        examples = examples_of(task_for(settings, corpus), corpus, "val", settings)
        examples.warn_of_dropped_rows("evaluation")
        batches = examples.evaluation_batches(batch_size or max(4096 // length, 1), None)
        scores: dict[str, Any] = evaluate(self.model, examples, batches, corpus.vocabulary, machine)
        if losses := by_source(scores, "loss"):
            scores = {k: v for k, v in scores.items() if "/" not in k} | {"loss_by_source": losses}
        if self.model.translates:
            from smallforge.evaluation.translation import translation_scores

            pairs = list(self._pairs(settings.data, examples, whole=dataset is not None))
            log.info("Translating %d sentences.", len(pairs))
            found = self.translate([pair.source for pair in pairs], beam=beam)
            scores |= translation_scores(found, [pair.target for pair in pairs], data.target_lang)
        return scores

    def _pairs(self, data: Any, examples: Any, whole: bool) -> Iterator[Pair]:
        """A file is read again, so that long pairs count and references are exactly as written."""
        if whole:
            for spec in data.datasets:
                items = open_source(spec, data, validation=data.is_open("split")).items()
                yield from (item for item in items if isinstance(item, Pair))
            return
        for key in sorted(examples.evaluation_keys()):
            source, target, _ = examples.example(key)
            yield Pair(self.tokenizer.decode(source), self.vocabulary.output.decode(target))

    def _expect_translator(self, expected: bool) -> None:
        if self.model.translates != expected:
            use = "generate or chat" if expected else "translate"
            raise InputError(f"{self.path} is {'no' if expected else 'a'} translator. Use {use}.")
