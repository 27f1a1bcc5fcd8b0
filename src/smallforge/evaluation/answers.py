"""What a model writes, held against what it should have written."""

import json
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from smallforge.config.settings import Settings
from smallforge.data.batches import IGNORE, Examples
from smallforge.data.chat_format import ChatFormat
from smallforge.data.language_marks import answering_frame
from smallforge.data.messages import Conversation, is_learnt
from smallforge.data.mixture import Mixture
from smallforge.data.sequences import Sequences
from smallforge.data.stored import LEARNT
from smallforge.data.tokenizer import Ids
from smallforge.data.vocabulary import Vocabulary
from smallforge.evaluation.loss import evaluating
from smallforge.evaluation.tallies import Tally
from smallforge.evaluation.translation import chrf_tally
from smallforge.inference.batching import complete_many
from smallforge.inference.chat import Chat
from smallforge.inference.responding import respond
from smallforge.inference.sampling import Sampling
from smallforge.models.language_model import LanguageModel
from smallforge.system.errors import InputError
from smallforge.system.machine import Machine

Scorer = Callable[[str, str, str], float]
"""Takes the prompt, the answer and the reference. Higher is better."""
_NOT_JSON = object()


class Answer(NamedTuple):
    prompt: str
    reference: str
    text: str
    finish_reason: str | None = None


def json_value(text: str) -> Any:
    """In a form where 1 equals 1.0, and true equals neither."""

    def refuse(name: str) -> None:
        raise ValueError(name)

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    try:
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=refuse)
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON


def is_exact(text: str, reference: str) -> bool:
    text, reference = text.strip(), reference.strip()
    if text == reference:
        return True
    value = json_value(text)
    return value is not _NOT_JSON and bool(value == json_value(reference))


def answer_tallies(answers: Sequence[Answer]) -> dict[str, Tally]:
    texts, references = [a.text.strip() for a in answers], [a.reference.strip() for a in answers]
    return {
        "exact_match": Tally.mean_of(list(map(is_exact, texts, references))),
        "valid_json": Tally.mean_of([json_value(text) is not _NOT_JSON for text in texts]),
        "chrf": chrf_tally(texts, references),
        "stopped": Tally.mean_of([answer.finish_reason == "stop" for answer in answers]),
    }


def own_tally(answers: Sequence[Answer], score: Scorer) -> Tally:
    values = []
    for number, answer in enumerate(answers, start=1):
        value = score(answer.prompt, answer.text, answer.reference)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise InputError(f"score gave {value!r} for row {number}. It should give a number.")
        values.append(float(value))
    return Tally.mean_of(values)


def answer_conversations(
    chat: Chat, rows: Sequence[Conversation], max_new_tokens: int | None, batch_size: int
) -> list[Answer]:
    """The last answer of each is written anew, greedily, after the true turns before it."""
    questions, references = [], []
    for row in rows:
        last = max(at for at, message in enumerate(row.messages) if is_learnt(message))
        questions.append(Conversation(row.messages[:last], row.tools, row.place))
        references.append(_reference(chat, row, last))
    limit = max_new_tokens or _room_for(chat.tokenizer.encode_many(references))
    found = chat.answer_each(questions, Sampling(limit, temperature=0), batch_size)
    return [
        Answer(_shown(question), reference, each.text, each.finish_reason)
        for question, reference, each in zip(questions, references, found, strict=True)
    ]


def _reference(chat: Chat, row: Conversation, last: int) -> str:
    message = row.messages[last]
    if not (message.get("tool_calls") or message.get("reasoning_content")):
        return str(message["content"])
    # Calls and reasoning are written as the template spells them.
    ended = Conversation(row.messages[: last + 1], row.tools, row.place)
    [(ids, uses)] = chat.format.encode_rows([ended])
    return chat.tokenizer.decode(ids[_last_run(uses == LEARNT)].tolist())


def _shown(question: Conversation) -> str:
    return str(question.messages[-1].get("content", "")) if question.messages else ""


def _last_run(marked: Ids) -> slice:
    edges = np.flatnonzero(np.diff(marked.astype(np.int8), prepend=0, append=0))
    return slice(edges[-2], edges[-1])


def _room_for(references: Sequence[Any]) -> int:
    return max(map(len, references)) * 3 // 2 + 32


def validation_scores(
    model: LanguageModel,
    val: Examples,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Machine,
) -> dict[str, float]:
    """From the tokens of the rows that the loss is taken on, for choosing the best weights."""
    chosen, tokenizer = settings.evaluation, vocabulary.tokenizer
    prompts, references = [], []
    for keys in val.evaluation_batches(1, chosen.max_tokens, chosen.part):
        batch = val.collate(keys)
        targets = batch.targets[0].numpy()
        if (span := _last_run(targets != IGNORE)).start:  # plain text among the rows has no prompt
            prompts.append(batch.inputs[0, : span.start + 1].tolist())
            references.append(targets[span].tolist())
    if not prompts:
        raise InputError(f"evaluation.metric={chosen.metric} needs validation rows with answers.")
    mine = slice(machine.rank, None, machine.ranks)
    greedy = Sampling(_room_for(references), temperature=0)
    stop_ids = (tokenizer.eos_id, ChatFormat(tokenizer).end_id)
    with evaluating(model, machine), machine.autocast():
        found = complete_many(model, tokenizer, prompts[mine], greedy, stop_ids)
    own = [
        Answer("", tokenizer.decode(reference), each.text, each.finish_reason)
        for reference, each in zip(references[mine], found, strict=True)
    ]
    return _gathered(own, machine)


def response_scores(
    model: LanguageModel,
    val: Examples,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Machine,
) -> dict[str, float]:
    """`validation_scores` for an encoder-decoder."""
    assert isinstance(val, Sequences | Mixture)
    chosen = settings.evaluation
    rows = [val.example(key) for [key] in val.evaluation_batches(1, chosen.max_tokens, chosen.part)]
    greedy = Sampling(_room_for([target for _, target, _ in rows]), temperature=0)
    rows, frame = rows[machine.rank :: machine.ranks], answering_frame(vocabulary, settings.data)
    with evaluating(model, machine), machine.autocast():
        found = respond(model, frame, [source.tolist() for source, _, _ in rows], greedy)
    own = [
        Answer("", vocabulary.output.decode(target), each.text, each.finish_reason)
        for (_, target, _), each in zip(rows, found, strict=True)
    ]
    return _gathered(own, machine)


def _gathered(own: list[Answer], machine: Machine) -> dict[str, float]:
    answers = [answer for share in machine.gather(own) for answer in share]
    return {f"val_{name}": tally.value for name, tally in answer_tallies(answers).items()}
