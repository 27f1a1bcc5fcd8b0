"""A trained model, as `smallforge.load` returns it."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

import torch

from smallforge.api.directions import frame_between
from smallforge.api.documents import document_translator, write_translation
from smallforge.api.signatures import with_keywords_shown
from smallforge.config import effects
from smallforge.config.layering import from_flags, names_of
from smallforge.config.request import validate
from smallforge.data.readers.in_memory import as_spec
from smallforge.data.readers.prompts import as_prompts
from smallforge.data.rows.messages import Conversation
from smallforge.data.source_kinds import data_situation
from smallforge.data.tokenization.special_tokens import TextEncoder
from smallforge.data.translation.directions import direction
from smallforge.data.translation.language_tokens import Frame
from smallforge.documents.pieces import Languages
from smallforge.documents.translator import DocumentTranslator, TranslationReport
from smallforge.inference.chat import Chat
from smallforge.inference.decoding import BATCH_SIZE, Prompt, complete, complete_many
from smallforge.inference.responding import open_chat
from smallforge.inference.sampling import Completion, Sampling
from smallforge.inference.schemas.constraint import Constraint, constrained, warn_of_unfinished
from smallforge.inference.schemas.given import GivenSchema, schema_file, with_schema
from smallforge.inference.translation import Search
from smallforge.models.huggingface.encoder import Encoder
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import Loaded, open_run
from smallforge.runs.loading.outside import Opened, open_outside
from smallforge.runs.outputs import Destination
from smallforge.system import downloads
from smallforge.system.errors import InputError, suggestion

if TYPE_CHECKING:
    from smallforge.api.keywords import (
        AnswerOptions,
        EvaluateOptions,
        GenerateOptions,
        SamplingOptions,
        SearchOptions,
    )

PathLike = str | os.PathLike[str]
OnText = Callable[[str], object] | None
_DRAWING = ("top_k", "top_p", "seed")


@with_keywords_shown
class Run:
    """A trained model that is ready to use. `smallforge.load` returns one."""

    def __init__(self, loaded: Loaded | Opened) -> None:
        self.path: Path = loaded.folder.path if isinstance(loaded, Loaded) else Path(loaded.name)
        """This is where the model was loaded from."""
        self.name = str(self.path)
        """Messages call the model by this name."""
        self.settings = loaded.settings
        """These are the model's settings by section, as in `run.settings.training.seq_len`."""
        self.vocabulary = loaded.vocabulary
        """This holds the tokenizer, and a translator's second one if it has two."""
        self.model = loaded.model
        """This is the network itself, a `torch.nn.Module`."""
        self.record = loaded.record.as_dict() if isinstance(loaded, Loaded) else {}
        """This is the run's record as a dict. It is empty for an export or a Hugging Face model."""
        self.call = loaded.record.call if isinstance(loaded, Loaded) else loaded.call
        """This holds the defaults for calling the model, such as its system message and schema."""
        self.tokenizer = loaded.vocabulary.tokenizer
        """This turns text into token ids, and back."""
        self._frames: dict[tuple[str | None, ...], tuple[Frame, Languages]] = {}
        self._warned: effects.Unused = {}

    @overload
    def generate(self, prompt: str = "", **sampling: "Unpack[GenerateOptions]") -> str: ...
    @overload
    def generate(self, prompt: list[Any], **sampling: "Unpack[AnswerOptions]") -> list[str]: ...
    def generate(self, prompt: Any = "", **sampling: Any) -> str | list[str]:
        """Continue a text, or each of a list of texts.

        Args:
            prompt: The text to continue, or a list of texts.
            **sampling: The keywords that say how tokens are chosen, such as `temperature`.

        Returns:
            The new text without the prompt, or a list with one for each prompt.

        Example:
            run = smallforge.load("runs/notes")
            print(run.generate("The garden", max_new_tokens=50, seed=0))
        """
        if isinstance(prompt, str):
            return self.complete(prompt, **sampling).text
        return [each.text for each in self.complete(list(prompt), **sampling)]

    @overload
    def complete(self, prompt: str = "", **sampling: "Unpack[GenerateOptions]") -> Completion: ...
    @overload
    def complete(
        self, prompt: list[Any], **sampling: "Unpack[AnswerOptions]"
    ) -> list[Completion]: ...
    def complete(
        self,
        prompt: Any = "",
        *,
        on_text: OnText = None,
        schema: GivenSchema = None,
        **sampling: Any,
    ) -> Completion | list[Completion]:
        """Continue a text as `generate` does, and also give the token ids and why it stopped.

        Args:
            prompt: The text to continue, or a list of texts.
            on_text: A function that is called with each new piece of text. It needs a single
                prompt.
            schema: A JSON schema, or its file, that the text is held to.
            **sampling: The keywords that say how tokens are chosen, such as `temperature`.

        Returns:
            A `Completion`, or a list with one for each prompt.

        Example:
            written = smallforge.load("runs/notes").complete("The garden", max_new_tokens=50)
            print(written.text, written.finish_reason)
        """
        self._expect_translator(False)
        size = BATCH_SIZE if isinstance(prompt, str) else sampling.pop("batch_size", BATCH_SIZE)
        options = self.sampling(**sampling)
        if on_text and not isinstance(prompt, str):
            raise InputError("on_text streams one prompt. Leave it out, or pass a single text.")
        if self._opened().responds:  # an encoder-decoder answers a text, and does not continue it
            chat = self.conversation(schema=schema)
            if isinstance(prompt, str):
                return chat.ask(prompt, options, on_text)
            return chat.answer_each(self._prompts(prompt), options, size)
        tokenizer, stop_ids = self.tokenizer, self.tokenizer.stop_ids
        prompts = self._beginnings(prompt, schema)
        if isinstance(prompt, str):
            written = [complete(self.model, tokenizer, prompts[0], options, stop_ids, on_text)]
        else:
            written = complete_many(self.model, tokenizer, prompts, options, stop_ids, size)
        if options.max_new_tokens:
            warn_of_unfinished(prompts, written)
        return written[0] if isinstance(prompt, str) else written

    def _prompts(self, items: Any) -> list[Conversation]:
        return as_prompts(items, self.settings.data.prompt_template)

    def _beginnings(self, prompt: Any, schema: GivenSchema) -> list[Prompt]:
        """The texts to continue. They are no questions, so the run's own schema does not apply."""
        encoder, prompts = TextEncoder(self.tokenizer, self.settings.data), []
        call = with_schema(self._opened(), False if schema is None else schema).call
        held = call.json_schema and Constraint(call, self.tokenizer, self.tokenizer.stop_ids)
        is_alone = isinstance(prompt, str)
        for each in self._prompts([prompt] if is_alone else prompt):
            try:
                if len(each.messages) > 1:
                    raise InputError("This is a conversation, and no text. Use chat.")
                ids = Prompt(encoder.prompt(each.messages[0]["content"]))
            except InputError as error:
                raise error if is_alone else InputError(f"{each.place}: {error}") from None
            prompts.append(constrained(ids, held, "", each.place) if held else ids)
        return prompts

    def sampling(self, **given: "Unpack[SamplingOptions]") -> Sampling:
        """Make the `Sampling` that a `Chat` takes, with the run's own defaults.

        `top_k` or `top_p` asks for sampling, even of a run that is greedy by default.

        Args:
            **given: The fields of `Sampling` that should differ from the run's defaults.

        Returns:
            A `Sampling`.

        Example:
            sampling = smallforge.load("runs/chat").sampling(max_new_tokens=50)
        """
        _refuse_unknown(given, [field.name for field in fields(Sampling)])
        draws = self.call.is_greedy and (given.get("top_k") or given.get("top_p"))
        own: SamplingOptions = {
            "temperature": Sampling.temperature if draws else self.call.temperature,
            "max_new_tokens": max(self.call.max_new_tokens or 0, Sampling.max_new_tokens),
        }
        options = Sampling(**own | given)
        typed = [f"--{n.replace('_', '-')}" for n in _DRAWING if given.get(n) is not None]
        unused = effects.unused_flags("generate", typed, {"draws": options.temperature != 0})
        effects.warn({flag: why for flag, why in unused.items() if flag not in self._warned})
        self._warned |= unused  # a program may generate thousands of times
        return options

    def conversation(self, system: str | None = None, *, schema: GivenSchema = None) -> Chat:
        """Start a conversation that remembers its earlier turns.

        Args:
            system: The system message. By default it is the run's own, and an empty one sends none.
            schema: A JSON schema, or its file, that the answers are held to. By default it is the
                run's own, and False leaves the answers free.

        Returns:
            A `Chat`, whose `ask` sends each message.

        Example:
            run = smallforge.load("runs/chat")
            chat = run.conversation("Answer briefly.")
            print(chat.ask("What is compost?", run.sampling()).text)
        """
        self._expect_translator(False)
        opened, trained = with_schema(self._opened(), schema), self.settings.training.seq_len
        context = trained if opened.responds else self.model.window or trained
        return open_chat(opened, self.settings.data, context, system)

    @overload
    def chat(
        self, prompt: str, system: str | None = None, **sampling: "Unpack[AnswerOptions]"
    ) -> str: ...
    @overload
    def chat(
        self, prompt: list[Any], system: str | None = None, **sampling: "Unpack[AnswerOptions]"
    ) -> list[str]: ...
    def chat(self, prompt: Any, system: str | None = None, **sampling: Any) -> str | list[str]:
        """Answer a message, or each of a list of messages.

        Nothing is remembered between calls. To keep the turns, use `conversation`.

        Args:
            prompt: One message, or a list whose items are texts, rows or lists of messages.
            system: The system message. By default it is the run's own, and an empty one sends none.
            **sampling: The keywords that say how tokens are chosen, such as `temperature`.

        Returns:
            The answer, or a list with one for each item.

        Example:
            print(smallforge.load("runs/chat").chat("What is compost?", temperature=0))
        """
        chat = self.conversation(system, schema=sampling.pop("schema", None))
        if isinstance(prompt, str):
            return chat.ask(prompt, self.sampling(**sampling)).text
        size = sampling.pop("batch_size", BATCH_SIZE)
        answers = chat.answer_each(self._prompts(prompt), self.sampling(**sampling), size)
        return [answer.text for answer in answers]

    def translate(
        self,
        lines: Iterable[str],
        *,
        first_number: int = 1,
        source_lang: str | None = None,
        target_lang: str | None = None,
        source_prefix: str | None = None,
        **search: "Unpack[SearchOptions]",
    ) -> list[str]:
        """Translate each of some lines of text.

        A line may hold several sentences. Its placeholders, tags and addresses are kept as they
        are.

        Args:
            lines: The lines. A single one goes in a list too.
            first_number: The number that warnings give to the first line.
            source_lang: The language to translate from. By default it is that of training.
            target_lang: The language to translate into. By default it is that of training.
            source_prefix: The text to put before each source, for a model such as T5.
            **search: The keywords of beam search, such as `beam`.

        Returns:
            A list with a translation for each line.

        Example:
            print(smallforge.load("runs/en-de").translate(["Good morning."]))
        """
        translator = self.translator(
            source_lang=source_lang, target_lang=target_lang, source_prefix=source_prefix, **search
        )
        if isinstance(lines, str):
            raise InputError("translate takes a list of lines. Put one sentence in brackets.")
        translations = translator.lines(lines, first_number)
        translator.report.warn()
        return translations

    def translate_file(
        self,
        input: PathLike,
        output: PathLike,
        *,
        encoding: str = "utf-8",
        source_lang: str | None = None,
        target_lang: str | None = None,
        source_prefix: str | None = None,
        **search: "Unpack[SearchOptions]",
    ) -> TranslationReport:
        """Translate the prose of a `.txt`, `.md`, `.srt`, `.vtt` or `.po` file into a new file.

        Args:
            input: The file to translate.
            output: The file to write, in the same format.
            encoding: The encoding of the input.
            source_lang: The language to translate from. By default it is that of training.
            target_lang: The language to translate into. By default it is that of training.
            source_prefix: The text to put before each source, for a model such as T5.
            **search: The keywords of beam search, such as `beam`.

        Returns:
            A `TranslationReport`, which lists the translations that look wrong.

        Example:
            report = smallforge.load("runs/en-de").translate_file("film.srt", "film.de.srt")
            for suspect in report.suspects:
                print(suspect.line, suspect.problem)
        """
        translator = self.translator(
            source_lang=source_lang, target_lang=target_lang, source_prefix=source_prefix, **search
        )
        write_translation(translator, self.name, Path(input).expanduser(), Path(output), encoding)
        return translator.report

    def translator(
        self,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        source_prefix: str | None = None,
        **search: "Unpack[SearchOptions]",
    ) -> DocumentTranslator:
        """Make a translator for text that comes a little at a time.

        Args:
            source_lang: The language to translate from. By default it is that of training.
            target_lang: The language to translate into. By default it is that of training.
            source_prefix: The text to put before each source, for a model such as T5.
            **search: The keywords of beam search, such as `beam`.

        Returns:
            A translator whose `lines` works like `translate`. It adds what looks wrong to its
            `report`, instead of warning of it.

        Example:
            translator = smallforge.load("runs/en-de").translator(beam=1)
            print(translator.lines(["Good morning."]), translator.report.suspects)
        """
        self._expect_translator(True)
        _refuse_unknown(search, [field.name for field in fields(Search)])
        opened, asked = self._opened(), (source_lang, target_lang, source_prefix)
        if asked not in self._frames:
            languages = Languages(*direction(self.settings.data, *asked[:2], self.name))
            self._frames[asked] = frame_between(opened, *languages, source_prefix), languages
        search = {"beam": self.call.beam or Search.beam, **search}
        return document_translator(opened, *self._frames[asked], Search(**search))

    def evaluate(
        self,
        dataset: Any = None,
        *,
        seq_len: int | None = None,
        batch_size: int | None = None,
        beam: int | None = None,
        answers: bool = False,
        answer_pattern: str | None = None,
        against: "Run | PathLike | None" = None,
        output: PathLike | None = None,
        score: Callable[[str, str, str], float] | None = None,
        max_new_tokens: int | None = None,
        schema: GivenSchema = None,
        trust_code: bool = False,
        **reading: "Unpack[EvaluateOptions]",
    ) -> dict[str, Any]:
        """Score the model on a data set, or on the run's own validation data.

        Args:
            dataset: The data, in any form that `train` takes. All of it is scored. By default it is
                the run's validation data.
            seq_len: The most tokens that the model reads at once.
            batch_size: The number of sequences in a batch.
            beam: The width of a translator's beam search. The default is the run's own, or 5.
            answers: True has the model answer each prompt, and scores the answers.
            answer_pattern: A regular expression. Only what its first group finds in an answer is
                compared.
            against: Another model to score on the same rows. A verdict says whether the difference
                is real.
            output: A file that keeps every answer, as JSON lines.
            score: A metric of your own, called as `score(prompt, answer, reference)`. Higher is
                better.
            max_new_tokens: The most tokens in an answer. By default it follows the references.
            schema: A JSON schema, or its file, that the answers of both models are held to.
            trust_code: True runs the Python code that `against` names.
            **reading: The flags that say how to read the data, such as `text_column`.

        Returns:
            A dict of scores, as `smallforge eval --json` prints it. Its keys depend on the task.

        Example:
            print(smallforge.load("runs/notes").evaluate()["loss"])
            print(smallforge.load("runs/chat").evaluate("test.csv", answers=True)["exact_match"])
        """
        from smallforge.api.evaluation import Evaluation

        if against is not None and not isinstance(against, Run):
            device = next(self.model.parameters()).device
            against = open_model(against, device, CustomCode(trust_code))
        flags = {"dataset": as_spec(dataset), "seq_len": seq_len, "batch_size": batch_size}
        decoding = {"--beam": beam}
        self._check_evaluation(
            {**flags, **reading}, decoding | {"--max-new-tokens": max_new_tokens}
        )
        implied = any(each is not None for each in (max_new_tokens, answer_pattern, schema))
        if output and schema_file(schema):
            Destination.file(output, reads=schema_file(schema))
        evaluation = Evaluation(
            with_schema(self._opened(), schema),
            with_schema(against._opened(), schema) if against else None,
            {**flags, **reading},
            bool(answers or output or score or implied),
            score,
            max_new_tokens,
            (self.call.beam or Search.beam) if beam is None else beam,
            answer_pattern,
        )
        return evaluation.run(Path(output).expanduser() if output else None)

    def _check_evaluation(self, flags: dict[str, Any], decoding: dict[str, Any]) -> None:
        """Warn of flags without effect. `flags` are settings, and `decoding` are not."""
        request = validate(from_flags(flags)).with_typed(names_of(flags, {}))
        named = {key: getattr(request.data, key) for key in request.data.model_fields_set}
        alone = {"val_dataset": None} if flags["dataset"] else {}
        data = self.settings.data.model_copy(update=named | alone)
        opened = self._opened()
        pairs = opened.can_translate and bool(data.target_lang or not opened.can_generate)
        situation = data_situation(data) | {
            "data.source_lang": pairs,
            "data.prompt_column": request.data.prompt_column,
            "translates": pairs,
        }
        given = [flag for flag, value in decoding.items() if value is not None]
        effects.warn(
            effects.unused_settings(request, situation, command="eval")
            | effects.unused_flags("eval", given, situation)
        )

    def _opened(self) -> Opened:
        folder = RunFolder(self.path) if self.record else None
        return Opened(self.name, self.settings, self.vocabulary, self.model, folder, self.call)

    def _expect_translator(self, expected: bool) -> None:
        opened = self._opened()
        if isinstance(self.model, Encoder):
            raise InputError(f"{self.path} is an encoder, which writes no text. Use predict.")
        if not (opened.can_translate if expected else opened.can_generate):
            use = "generate or chat" if expected else "translate"
            raise InputError(f"{self.path} is {'no' if expected else 'a'} translator. Use {use}.")


def _refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"There is no option {name}. {suggestion(name, known)}")


def open_model(name: PathLike, device: torch.device, code: CustomCode, merge: bool = False) -> Run:
    """Open a run, an export or a Hugging Face model, on this machine or on the Hub."""
    if outside := open_outside(os.fspath(name), device, code):
        return Run(outside)
    loaded = open_run(downloads.local_run(name), device, code)
    run = Run(loaded.merged() if merge else loaded)
    run.name = os.fspath(name)
    return run
