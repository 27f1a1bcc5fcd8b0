"""The lines that a run starts with: its task, its data, its model and its length."""

from pathlib import Path

from smallforge.config.settings import Settings
from smallforge.jobs.setup import Ready
from smallforge.runs.folder import RunFolder
from smallforge.system.console import counted, table
from smallforge.system.disk_cache import cache_root
from smallforge.training.loop import Loop

_PURPOSES = {
    "text": "learn to continue text",
    "chat": "learn to answer prompts",
    "preferences": "learn to prefer the chosen answer of each pair",
    "labels": "learn to give each text its label",
    "fields": "learn to extract fields from text",
}
_MOST_NAMES = 3


def describe_run(ready: Ready, folder: RunFolder, export: str | None = None) -> str:
    loop = ready.loop
    return table(
        [
            ["Task", _task(loop)],
            ["Data", _data(ready)],
            ["Model", _model(ready)],
            ["Length", _length(ready)],
            ["Folder", str(folder.path)],
            *([["Export", export]] if export else []),
        ]
    )


def _task(loop: Loop) -> str:
    name, data = loop.task.public_name, loop.settings.data
    if name == "translation":
        pattern = "between {} and {}" if data.both_directions else "from {} to {}"
        return f"{name}: learn to translate {pattern.format(data.source_lang, data.target_lang)}"
    return f"{name}: {_PURPOSES[name]}" if name in _PURPOSES else name


def _data(ready: Ready) -> str:
    loop, val = ready.loop, ready.val
    train, settings = loop.loader.examples, loop.settings
    if loop.task.running_text:
        sizes = f"{counted(train.tokens, 'token')} for training and {val.tokens:,} for validation"
    else:
        unit = "pair" if loop.task.public_name in ("preferences", "translation") else "row"
        sizes = f"{counted(len(train), unit)} for training and {len(val):,} for validation"
    if (limit := settings.evaluation.max_tokens) and limit < val.tokens:
        sizes += f" (each evaluation scores about {limit:,} tokens)"
    return f"{_names(settings)}, with {sizes}"


def _names(settings: Settings) -> str:
    paths = [Path(spec) for spec in settings.data.datasets]
    names = [
        "rows from Python" if path.is_relative_to(cache_root()) else _short(path) for path in paths
    ]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} more"]
    return " and ".join(names) or "generated data"


def _short(path: Path) -> str:
    """A run stores whole paths. A name on the Hub is relative, and keeps its owner."""
    return path.name if path.is_absolute() else path.as_posix()


def _model(ready: Ready) -> str:
    settings, record, accelerator = ready.loop.settings, ready.record, ready.loop.accelerator
    base, total, trained = settings.base.path, record.parameters, record.trainable_parameters
    age = "this run's" if ready.loop.state.step else "a new"
    name = _short(Path(base)) if base else f"{age} {settings.model.label}"
    size = counted(total, "parameter")
    if trained < total and base:
        size += f" ({trained:,} trained{' by LoRA' if settings.lora.enabled else ''})"
    elif record.table_parameters:
        size += f" ({record.table_parameters:,} of them for n-grams)"
    place = f"{accelerator.device} in {str(accelerator.dtype).removeprefix('torch.')}"
    processes = f", in {accelerator.ranks} processes" if accelerator.ranks > 1 else ""
    return f"{name} with {size}, on {place}{processes}"


def _length(ready: Ready) -> str:
    loop = ready.loop
    steps, minutes = loop.expected_steps, loop.settings.training.max_minutes
    epochs = steps / loop.loader.steps_per_epoch
    work = counted(steps, "step") + f", or {counted(round(epochs, 2), 'epoch')}" * (epochs >= 0.01)
    length = f"{counted(minutes, 'minute')}, in which it expects {work}" if minutes else work
    return length + (f" in all, going on from step {loop.state.step:,}" if loop.state.step else "")
