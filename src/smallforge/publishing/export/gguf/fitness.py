"""Whether a run can be exported to GGUF. No weights are needed, so it is known before training."""

from typing import Any

from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.models.huggingface.model import config_of
from smallforge.models.specs import spec_of
from smallforge.publishing.export.gguf import families
from smallforge.publishing.export.gguf import tokenizer as gguf_tokenizer
from smallforge.publishing.export.stock import has_stock_class
from smallforge.runs.folder import RunFolder
from smallforge.system.errors import InputError


def refuse_unfit(run: RunFolder, tokenizer: Tokenizer) -> None:
    refuse_unfit_model(run.read_settings().model.name, run.read_record().transformers, tokenizer)


def refuse_unfit_model(name: str, description: dict[str, Any] | None, tokenizer: Tokenizer) -> None:
    if what := _unfit_model(name, description):
        raise InputError(
            f"There is no GGUF export of {what}. There is of --model llama, and of fine-tuned "
            f"{families.NAMES} models. Any model exports as a transformers folder: give a name "
            "that does not end in .gguf."
        )
    gguf_tokenizer.refuse_unfit(tokenizer)


def what_gguf_needs(
    name: str, description: dict[str, Any] | None, tokenizer: Tokenizer
) -> str | None:
    """How to train a model that has a GGUF export. None if this one has."""
    remedies = []
    if _unfit_model(name, description):
        remedies.append("--model llama")
    try:
        gguf_tokenizer.refuse_unfit(tokenizer)
    except InputError:
        remedies.append("--tokenizer bpe")
    if not remedies:
        return None
    return "a base such as SmolLM2, or " * bool(description) + " ".join(remedies)


def _unfit_model(name: str, description: dict[str, Any] | None) -> str | None:
    if description:
        return families.why_unfit(config_of(description))
    return None if has_stock_class(spec_of(name)) else f"a {name} model"
