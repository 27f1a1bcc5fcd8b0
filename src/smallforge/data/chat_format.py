"""Conversations as tokens, by the tokenizer's chat template or else by ours."""

import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from smallforge.data.shapes import Message
from smallforge.data.tokenizer import SPECIALS, Ids, Tokenizer
from smallforge.system.errors import InputError

MARKERS = ("<|system|>", "<|user|>", "<|assistant|>")
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
_SLOT = re.compile("\ue000(\\d+)\ue001")


class Encoded(NamedTuple):
    ids: Ids
    answer: NDArray[np.bool_]
    """True for the tokens of answers and their end tokens."""


class _Part(NamedTuple):
    content: str | int
    """Text, or the id of a special token."""
    answer: bool


def install_template(tokenizer: Tokenizer) -> None:
    """Give a tokenizer that has no chat template ours, with its markers."""
    if "chat_template" not in tokenizer.config:
        if tokenizer.eos_id is None:
            tokenizer.ensure_special("eos_token", SPECIALS["eos_token"])
        tokenizer.add_specials(MARKERS)
        tokenizer.config["chat_template"] = TEMPLATE


class ChatFormat:
    """The template only ever sees placeholders, so nothing in a message can become a marker."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        source = tokenizer.config.get("chat_template", TEMPLATE)
        try:
            # The generation tags of `transformers` only mark answers, which is done here.
            self._template = environment.from_string(
                re.sub(r"(\{%-?\s*)(end)?generation\b", _as_plain_block, source)
            )
        except TemplateError as error:
            raise InputError(f"The chat template cannot be read: {error}") from None
        markers = sorted(tokenizer.specials, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._skeletons: dict[tuple[tuple[str, ...], bool], list[str]] = {}
        exchange = [{"role": role, "content": "x"} for role in ("user", "assistant")]
        ends = [p.content for p in self._parts(exchange, False) if p.answer]
        self.end_id = ends[-1] if isinstance(ends[-1], int) else None
        """The token that ends an answer."""

    def encode_many(self, conversations: Sequence[list[Message]]) -> list[Encoded]:
        return self._encode([self._parts(messages, False) for messages in conversations])

    def prompt(self, messages: list[Message]) -> list[int]:
        """The conversation, followed by the opening of the next answer."""
        for message in messages:
            self.tokenizer.encode(message["content"])  # names what the tokenizer cannot spell
        ids: list[int] = self._encode([self._parts(messages, True)])[0].ids.tolist()
        return ids

    def _encode(self, conversations: list[list[_Part]]) -> list[Encoded]:
        texts = [p.content for parts in conversations for p in parts if isinstance(p.content, str)]
        encoded = iter(self.tokenizer.encode_many(texts))
        results = []
        for parts in conversations:
            ids = [next(encoded) if isinstance(p.content, str) else [p.content] for p in parts]
            answer = np.repeat([part.answer for part in parts], list(map(len, ids)))
            results.append(Encoded(np.concatenate(ids, dtype=np.int64), answer))
        return results

    def _parts(self, messages: list[Message], opening: bool) -> list[_Part]:
        parts: list[_Part] = []

        def add(content: str | int, answer: bool) -> None:
            last = parts[-1] if parts else _Part(0, answer)
            if isinstance(content, str) and isinstance(last.content, str) and last.answer == answer:
                parts[-1] = _Part(last.content + content, answer)
            elif content != "":
                parts.append(_Part(content, answer))

        answering = False
        for index, piece in enumerate(self._skeleton(messages, opening)):
            if index % 2:
                answering = messages[int(piece)]["role"] == "assistant"
                add(messages[int(piece)]["content"], answering)
                continue
            spans = self._markers.split(piece)
            if answering and (len(spans) == 1 or spans[0].strip()):  # it has no end token
                if self.tokenizer.eos_id is not None:
                    add(self.tokenizer.eos_id, True)
                answering = False
            for position, span in enumerate(spans):
                add(self.tokenizer.specials[span] if position % 2 else span, answering)
                answering = answering and not position % 2
        return parts

    def _skeleton(self, messages: list[Message], opening: bool) -> list[str]:
        """The template's own text, alternating with the indices of the messages."""
        roles = tuple(message["role"] for message in messages)
        if (roles, opening) not in self._skeletons:
            slots = [{"role": role, "content": f"\ue000{i}\ue001"} for i, role in enumerate(roles)]
            tokens = {role: self.tokenizer.config.get(role, "") for role in SPECIALS}
            try:
                text = self._template.render(
                    messages=slots, add_generation_prompt=opening, raise_exception=_refuse, **tokens
                )
            except TemplateError as error:
                raise InputError(
                    f"The chat template refuses the turns {', '.join(roles)}: {error}"
                ) from None
            self._skeletons[roles, opening] = _SLOT.split(text)
        return self._skeletons[roles, opening]


def _as_plain_block(match: re.Match[str]) -> str:
    return match[1] + ("endif" if match[2] else "if true")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
