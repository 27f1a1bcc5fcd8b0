"""What publishing adds to a run: its trackers and uploads, and a word on its exports."""

from typing import TYPE_CHECKING

from smallforge.config.model_names import names_code
from smallforge.config.settings import Settings
from smallforge.jobs.hooks import MakeCallbacks
from smallforge.runs.folder import RunFolder

if TYPE_CHECKING:
    from smallforge.training.loop import Callback, Loop


def publishing_callbacks(settings: Settings) -> MakeCallbacks:
    """Refuse a missing extra or a push that cannot succeed now, before any data is read."""
    from smallforge.publishing.trackers import chosen_trackers

    trackers, destination = chosen_trackers(settings), None
    if settings.output.push:
        from smallforge.publishing.hub.uploads import HubRepository, Uploads

        destination = HubRepository(settings.output.hf_repo)
        destination.check(with_code=names_code(settings.model.name))

    def make(loop: "Loop", folder: RunFolder) -> list["Callback"]:
        if not loop.state.step and loop.model.translates:
            from smallforge.publishing.export.ctranslate2 import fitness

            is_pretrained = bool(folder.read_record().transformers)
            fitness.note_if_unfit(loop.settings, is_pretrained=is_pretrained)
        if destination:
            destination.create()
        made: list[Callback] = [tracker(loop, folder) for tracker in trackers]
        return [*made, Uploads(folder, destination)] if destination else made

    return make


def export_limit(loop: "Loop", folder: RunFolder) -> str | None:
    """A line for the opening of a run that writes text and will have no GGUF export."""
    if loop.model.huggingface_task.name != "CausalLM":
        return None
    from smallforge.publishing.export.gguf.fitness import what_gguf_needs

    description = folder.read_record().transformers
    needs = what_gguf_needs(loop.settings.model.name, description, loop.vocabulary.tokenizer)
    return needs and f"to transformers, but not to GGUF (llama.cpp, Ollama), which needs {needs}"
