"""Which runtime a run will not reach. Its plan tells that, so it is said before training."""

from typing import TYPE_CHECKING, Any

from smallforge.config.settings import Settings

if TYPE_CHECKING:
    from smallforge.data.tokenization.tokenizer import Tokenizer
    from smallforge.models.language_model import LanguageModel


def export_limit(
    settings: Settings,
    model: "LanguageModel",
    description: dict[str, Any] | None,
    tokenizer: "Tokenizer",
) -> str | None:
    """A line for the opening of a run. `description` is that of a `transformers` model."""
    if model.translates:
        from smallforge.publishing.export.ctranslate2.fitness import what_ctranslate2_needs

        runtime = "CTranslate2"
        needs = what_ctranslate2_needs(settings, is_pretrained=bool(description))
    elif model.huggingface_task.name == "CausalLM":
        from smallforge.publishing.export.gguf.fitness import what_gguf_needs

        runtime = "GGUF (llama.cpp, Ollama)"
        needs = what_gguf_needs(settings.model.name, description, tokenizer)
    else:
        return None
    return needs and f"to transformers, but not to {runtime}, which needs {needs}"
