"""Learns the tokenizers that do not exist yet, and adds the special tokens that the rows need."""

from collections.abc import Iterator

from smallforge.config.settings import DataSettings
from smallforge.data.cache.spool import Side, Spool
from smallforge.data.cache.validation_split import Divided
from smallforge.data.chat import builtin_template
from smallforge.data.rows.groups import Group
from smallforge.data.rows.labelled import LABELLED
from smallforge.data.rows.messages import Conversation
from smallforge.data.rows.pairs import Pair
from smallforge.data.rows.shapes import Item
from smallforge.data.tokenization.special_tokens import (
    reads_special_tokens,
    without_special_tokens,
)
from smallforge.data.tokenization.specs import learn_tokenizer
from smallforge.data.tokenization.tokenizer import ENCODER, Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.data.translation.language_tokens import family_of, tag_languages
from smallforge.data.translation.source_target import (
    RESPONSES,
    not_for_encoder_decoder,
)
from smallforge.system.errors import InputError


class TrainingText:
    """The text that a tokenizer would be learnt from. Validation data is no part of it."""

    def __init__(self, divided: list[Divided]) -> None:
        trained = [each for each in divided if "train" in each.parts] or divided
        self.spools = sorted((each.main for each in trained), key=lambda spool: spool.is_text)
        self.bytes = sum(spool.bytes for spool in self.spools)
        self.kind = kind_of(self.spools[0], self.spools[0].data)


def kind_of(spool: Spool, data: DataSettings, tokenizer: Tokenizer | None = None) -> str:
    kind = "pairs" if data.source_lang else "text" if spool.is_text else "conversations"
    kind = min(spool.group_kinds, default=kind)
    if tokenizer and tokenizer.kind == ENCODER:
        if kind != "conversations":
            raise not_for_encoder(spool.name, kind)
        return LABELLED
    if kind == "pairs" or not (tokenizer and family_of(tokenizer).pretrained):
        return kind
    if kind != "conversations":
        raise not_for_encoder_decoder(spool.name, kind)
    return RESPONSES


def not_for_encoder(name: str, kind: str) -> InputError:
    return InputError(
        f"The base is an encoder, which learns labels or fields, but {name} was read as {kind}. "
        "Name the column of the texts with --prompt-column, and that of their labels or fields "
        "with --response-column.\nAn encoder is not causal, so it cannot learn to write. For that, "
        "choose a base such as HuggingFaceTB/SmolLM2-135M, or pass --allow-leak to try regardless."
    )


def learn_vocabulary(
    text: TrainingText,
    data: DataSettings,
    tokenizer: Tokenizer | None,
    target: Tokenizer | None,
    bpe_size: int | None,
) -> Vocabulary:
    def learn(spec: str | None, languages: slice) -> Tokenizer:
        assert spec, "planning names the tokenizer"
        texts = (each for spool in text.spools for each in texts_of(spool, "train", languages))
        size = text.bytes * (4 if data.source_lang else 1)  # pairs are sampled more thinly
        return learn_tokenizer(f"bpe:{bpe_size}" if spec.lower() == "bpe" else spec, texts, size)

    spool = text.spools[0]
    if data.target_tokenizer and target is None:
        target = learn(data.target_tokenizer, slice(1, 2))
    tokenizer = tokenizer or learn(data.tokenizer, slice(1 if target else 2))
    kind = kind_of(spool, data, tokenizer)
    if kind == LABELLED or family_of(tokenizer).pretrained:
        return Vocabulary(tokenizer, target)
    if kind != "text" and tokenizer.kind == "ids":
        raise InputError(f"{spool.name} holds {kind}, which need a tokenizer. Pass --tokenizer.")
    if kind not in ("text", "pairs"):
        from smallforge.data.chat.format import install_template

        if data.reader_version > 1:
            install_template(tokenizer, replace=data.chat_template == "own")
        elif not tokenizer.templates:
            install_template(tokenizer)
            tokenizer.config["chat_template"] = builtin_template.FIRST_TEMPLATE
    if kind == "pairs":
        for each in filter(None, (tokenizer, target)):
            _ready_for_pairs(each)
        if data.both_directions and target:
            raise InputError("--both-directions needs one tokenizer, and this model has two.")
        tag_languages(tokenizer, data)
    return Vocabulary(tokenizer, target)


def texts_of(spool: Spool, side: Side, languages: slice = slice(2)) -> Iterator[str]:
    """Yields every text that a tokenizer has to spell."""
    for item in (p.text for p in spool.pieces(side)) if spool.is_text else spool.items(side):
        if isinstance(item, Conversation | Group):
            for each in conversations_in([item]):
                yield from builtin_template.texts_of(each)
        elif isinstance(item, Pair):
            yield from item[languages]
        else:
            yield from without_special_tokens(item) if reads_special_tokens(spool.data) else [item]


def conversations_in(items: list[Item]) -> Iterator[Conversation]:
    for item in items:
        if isinstance(item, Conversation | Group):
            yield from item.conversations if isinstance(item, Group) else [item]


def _ready_for_pairs(tokenizer: Tokenizer) -> None:
    for role in ("eos_token", "bos_token", "pad_token"):
        tokenizer.ensure_role(role)
    if tokenizer.config["pad_token"] in (tokenizer.config[r] for r in ("eos_token", "bos_token")):
        del tokenizer.config["pad_token"]
        tokenizer.ensure_role("pad_token")
