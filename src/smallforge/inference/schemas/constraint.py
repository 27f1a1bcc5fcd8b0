"""The logits processor that holds an answer to a grammar, over llguidance."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.inference.decoding import Prompt
from smallforge.inference.processors import Candidates, LogitsProcessor
from smallforge.inference.sampling import Completion
from smallforge.inference.schemas.grammar import (
    SchemaGrammar,
    labels_grammar,
    literal,
    pieces_grammar,
)
from smallforge.inference.schemas.llama_cpp import labels_gbnf, llama_cpp_schema
from smallforge.runs.call_settings import CallSettings
from smallforge.system.console import log
from smallforge.system.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

PROBE = "0"
"""An answer by which to find out what a model writes before its answers."""
_OPTIONS = '%llguidance {"no_forcing": true}'
"""The model chooses how fixed text is cut into tokens, so that it can cut it as in training."""
_ANY_STRING = r'PIECE: /"([^"\\\x00-\x1F]|\\["\\bfnrt\/]|\\u[0-9a-fA-F]{4})*"/'
_LONGEST_COPIED = 20_000
"""The values for a longer prompt are left free, since its grammar would take long to build."""
_CUT = "ran out of tokens. Raise --max-new-tokens"
_STUCK = "needed characters that the tokenizer lacks. Choose a model that can write them"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Constraint:
    """What one model's answers are held to: the schema or the labels of `call`.

    `probe` holds the ids with which the model would answer `PROBE`. What precedes that text, such
    as a space or an empty reasoning block, precedes every answer.
    """

    def __init__(
        self,
        call: CallSettings,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        probe: Sequence[int] = (),
    ) -> None:
        if tokenizer.kind == "ids" or not stop_ids:
            raise InputError(
                "This model's tokenizer has no text or no end token, so it cannot follow a schema. "
                "Leave --schema out."
            )
        self.call, self.stop_ids = call, list(stop_ids)
        self._tokenizer, spelled = _wrapped(tokenizer, tuple(stop_ids), tokenizer.vocab_size)
        rules = labels_grammar(call.labels) if call.labels else SchemaGrammar(call).text
        opening = _opening(probe, spelled, set(tokenizer.specials.values()))
        before = list(takewhile(lambda index: PROBE.encode() not in spelled[index], probe))
        self.opening_ids = before if len(before) < len(probe) else []
        """The whole tokens that precede every answer."""
        self._rules = f"{_OPTIONS}\nstart: {opening} answer\n{rules}\n"
        self._free = self._matcher(_ANY_STRING)
        if self._free.is_error():
            reason = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", self._error())
            raise InputError(f"Answers cannot be held to this schema: {reason}. Simplify it.")

    @cached_property
    def served_schema(self) -> dict[str, Any]:
        return llama_cpp_schema(self.call)

    def _error(self) -> str:
        return self._free.get_error().splitlines()[0].rstrip(".")

    def _matcher(self, piece: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, self._rules + piece, log_level=0)

    def matcher_for(self, prompt: str) -> "LLMatcher":
        if self.call.copied_fields and 0 < len(prompt) <= _LONGEST_COPIED:
            matcher = self._matcher(pieces_grammar(prompt))
            if not matcher.is_error():
                return matcher
        return self._free.deep_copy()


class FollowGrammar(LogitsProcessor):
    """Rules out the tokens that would break a constraint. It serves one prompt."""

    def __init__(self, constraint: Constraint, text: str, place: str) -> None:
        self.constraint, self.text, self.place = constraint, text, place
        self.is_stuck = False
        """Whether the answer was ended early, because no token could continue it."""
        self._matcher: LLMatcher | None = None

    def __call__(self, candidates: Candidates) -> Candidates:
        # A matcher is large, so it lives only while its answer is being written.
        self._matcher = self._matcher or self.constraint.matcher_for(self.text)
        logits = candidates.logits
        bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        barred = np.ones(len(logits), bool)
        barred[: len(bias)] = bias == 0
        if self._matcher.is_error():
            self.is_stuck, barred[:] = True, True
            barred[self.constraint.stop_ids] = False
        return Candidates(logits.masked_fill(torch.from_numpy(barred), -math.inf))

    def accept(self, token: int) -> None:
        if token in self.constraint.stop_ids:
            self._matcher = None
        elif self._matcher:
            self._matcher.consume_token(token)

    def server_request(self) -> dict[str, Any]:
        """The constraint as an export ships it, which does not hold values to the prompt."""
        call, request = self.constraint.call, {"prompt": self.constraint.opening_ids}
        if call.labels:
            return request | {"grammar": labels_gbnf(call.labels)}
        return request | {"json_schema": self.constraint.served_schema}


def constrained(prompt: Prompt, constraint: Constraint, text: str, place: str) -> Prompt:
    """`prompt`, whose words are `text`, with its answer held to `constraint`."""
    return prompt._replace(processors=[*prompt.processors, FollowGrammar(constraint, text, place)])


def warn_of_unfinished(prompts: Sequence[Prompt], written: Sequence[Completion]) -> None:
    """A grammar makes an answer valid only if the answer gets to its end."""
    places = defaultdict(list)
    for prompt, answer in zip(prompts, written, strict=True):
        for each in prompt.processors:
            if isinstance(each, FollowGrammar) and each.is_stuck:
                places[_STUCK].append(each.place)
            elif isinstance(each, FollowGrammar) and answer.finish_reason == "length":
                places[_CUT].append(each.place)
    for problem, (first, *others) in places.items():
        if len(written) == 1:
            log.warning("The answer is unfinished, because it %s.", problem)
        else:
            count = f"{len(others) + 1:,} of {len(written):,} answers"
            log.warning("%s are unfinished (first: %s), because they %s.", count, first, problem)


def _opening(probe: Sequence[int], spelled: list[bytes], specials: set[int]) -> str:
    parts = []
    for is_special, ids in groupby(probe, specials.__contains__):
        if is_special:
            parts += [f"<[{index}]>" for index in ids]
            continue
        text = b"".join(spelled[index] for index in ids).decode(errors="replace")
        before, found, _ = text.partition(PROBE)
        parts += [literal(before)] if before else []
        if found:
            return " ".join(parts)
    return ""


class _Tokens:
    """What llguidance asks of a tokenizer. It encodes nothing, since it forces no tokens."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], specials: list[int], end: int) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, specials, end

    def __call__(self, text: bytes) -> list[int]:
        return []


@lru_cache(maxsize=2)
def _wrapped(
    tokenizer: Tokenizer, stop_ids: tuple[int, ...], size: int
) -> tuple["LLTokenizer", list[bytes]]:
    """llguidance reads only byte-level tokenizers from their files, so it is given the bytes."""
    from llguidance import LLTokenizer, TokenizerWrapper

    spelled = _bytes_of_tokens(tokenizer, size)
    specials = sorted({*tokenizer.specials.values(), *stop_ids})
    wrapper = TokenizerWrapper(_Tokens(spelled, specials, stop_ids[0]))
    return LLTokenizer(wrapper, eos_token=list(stop_ids), slices=LLTokenizer.json_slices()), spelled


def _bytes_of_tokens(tokenizer: Tokenizer, size: int) -> list[bytes]:
    backend, spelled = tokenizer.backend, [b""] * size
    vocabulary = backend.get_vocab()
    if "ByteLevel" in repr(backend.decoder):
        byte_of = Tokenizer.of_bytes().backend.get_vocab()
        for token, index in vocabulary.items():
            is_bytes = all(char in byte_of for char in token)
            spelled[index] = bytes(map(byte_of.__getitem__, token)) if is_bytes else token.encode()
        return spelled
    # Decoding after another token shows the space that some decoders add or drop.
    ordinary = {token: i for token, i in vocabulary.items() if token not in tokenizer.specials}
    anchor = min(ordinary.items(), key=lambda entry: (not entry[0].isalnum(), entry[1]))[1]
    before = len(tokenizer.decode([anchor]))
    texts = backend.decode_batch([[anchor, index] for index in vocabulary.values()], False)
    for (token, index), text in zip(vocabulary.items(), texts, strict=True):
        byte = _BYTE_TOKEN.fullmatch(token)
        spelled[index] = bytes.fromhex(byte[1]) if byte else text[before:].encode()
    return spelled
