"""The life of a run: its folder is claimed first, before torch is even imported."""

import glob
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smallforge.config.layering import LIMITS, Flat
from smallforge.config.settings import Settings
from smallforge.runs.custom_code import CustomCode, trusted_settings
from smallforge.runs.folder import RunFolder
from smallforge.system.console import log
from smallforge.system.errors import InputError, Interrupted, SmallforgeError

if TYPE_CHECKING:
    from smallforge.data.vocabulary import Vocabulary
    from smallforge.models.language_model import LanguageModel
    from smallforge.system.machine import Machine
    from smallforge.training.loop import Callback, Loop
    from smallforge.training.setup import Ready

MakeCallbacks = Callable[["Loop", RunFolder], list["Callback"]]
_MAY_CHANGE = (
    "output.",
    "evaluation.every",
    "evaluation.batch_size",
    "data.dataset",  # the data itself is compared
    "data.val_dataset",
    "base.path",
    "training.device",
    "training.compile",
    "training.activation_checkpointing",
    "training.parallel",
    "training.max_bad_steps",
)
_LENGTHS = tuple(key for key in LIMITS if key != "training.max_minutes")


@dataclass
class Result:
    run_dir: str
    steps: int
    tokens: int
    parameters: int
    trainable_parameters: int
    seq_len: int
    val_loss: float | None
    """That of the last evaluation."""
    best_val_loss: float | None
    val_bpb: float | None
    train_seconds: float
    tokens_per_second: float
    history: dict[str, list[Any]] = field(repr=False)
    """`step`, `train_loss`, `val_loss` and `lr`, with an entry for each evaluation."""


@dataclass
class Hooks:
    """What a caller adds to a run besides its settings."""

    trust: CustomCode = field(default_factory=CustomCode)
    started: float = field(default_factory=time.monotonic)
    """When the time budget began."""
    check: "Callable[[LanguageModel, Settings, Vocabulary], None] | None" = None
    callbacks: Callable[[Settings], MakeCallbacks] | None = None
    """Sees the settings at the start, and makes its callbacks once there is a loop."""
    epoch_callback: Callable[[int, dict[str, list[Any]]], object] | None = None
    trial: Any = None


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def start(settings: Settings, hooks: Hooks) -> Result:
    make_absolute(settings)
    output = settings.output.dir
    if not is_first_rank():
        return _proceed(None, settings, hooks)
    if output and settings.output.auto_resume and RunFolder(output).holds_run:
        log.info("%s holds a run, which goes on.", output)
        hooks.trust.code = hooks.trust.code or ":" in settings.model.name
        return resume(output, _asked_anew(settings, RunFolder(output)), hooks)
    existed = bool(output and RunFolder(output).path.exists())
    folder = RunFolder(output) if output else RunFolder.fresh(_label(settings))
    folder.refuse_occupied()
    with folder.locked():
        folder.refuse_occupied()
        folder.write_settings(settings, given_only=True)
        try:
            return _proceed(folder, settings, hooks)
        except SmallforgeError as error:
            if not isinstance(error, Interrupted) and not _has_trained(folder):
                folder.discard(keep_folder=existed)
            raise


def resume(path: str | os.PathLike[str], overrides: Flat, hooks: Hooks) -> Result:
    folder = RunFolder.existing(path)
    if any(key in overrides for key in _LENGTHS):
        overrides = dict.fromkeys(_LENGTHS) | overrides
    with folder.locked() if is_first_rank() else nullcontext():
        settings = folder.read_settings(overrides)
        if folder.record_file.is_file():
            _refuse_changes(folder.read_settings().flat(), settings)
        make_absolute(settings)
        return _proceed(folder if is_first_rank() else None, settings, hooks, resuming=True)


def _proceed(
    folder: RunFolder | None, settings: Settings, hooks: Hooks, resuming: bool = False
) -> Result:
    with _interruptible(folder):
        from smallforge.system.machine import Machine, limit_threads
        from smallforge.training import running, setup

        limit_threads()
        machine = Machine.pick(settings.training.device, settings.training.precision)
        machine.join()
        if machine.rank:
            log.setLevel(logging.ERROR)
        folder, settings, resuming = machine.gather((folder, settings, resuming))[0]
        assert folder
        machine.set_precision(settings.training.precision)
        make = hooks.callbacks(settings) if hooks.callbacks and machine.rank == 0 else None
        if resuming:
            trusted_settings(folder, settings, hooks.trust)
        if resuming and folder.record_file.is_file():
            return running.run(_go_on(folder, settings, machine, hooks), folder, hooks, make)
        if hooks.epoch_callback:
            settings.evaluation.each_epoch = True
        ready = setup.begin(settings, folder, machine, hooks)
        return running.run(ready, folder, hooks, make)


def _go_on(folder: RunFolder, settings: Settings, machine: "Machine", hooks: Hooks) -> "Ready":
    from smallforge.runs.checkpoints import load_newest
    from smallforge.training import setup

    checkpoint = load_newest(folder) if machine.rank == 0 else None
    machine.gather(None)  # the first rank has set any damaged ones aside
    checkpoint = load_newest(folder) if machine.rank else checkpoint
    if checkpoint:
        _refuse_changes(checkpoint.state["settings"], settings)
        now = settings.flat()
        if any(checkpoint.state["settings"][key] != now[key] for key in _LENGTHS):
            log.warning(
                "The run's length has changed, so its rate follows the new schedule from here."
            )
    ready = setup.go_on(settings, folder, machine, hooks.trust, checkpoint)
    del checkpoint
    if machine.rank == 0:
        folder.write_settings(settings)
    if ready.loop.done:
        log.info("%s has already finished.", folder.path)
    return ready


@contextmanager
def _interruptible(folder: RunFolder | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"Stopped. To go on: {folder and folder.resume_command}", 2) from None


def _refuse_changes(before: Flat, settings: Settings) -> None:
    now = settings.flat()
    changed = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in before | {key: None for key in now if key.startswith("model.")}
        if before.get(key) != now.get(key) and not key.startswith(_MAY_CHANGE + _LENGTHS)
    ]
    if changed:
        raise InputError(
            f"The settings have changed since this run began: {'; '.join(changed)}. "
            "Put them back, or start a new run from this one with `smallforge finetune`."
        )
    if not any(now[key] for key in LIMITS):
        raise InputError("The run has no length left. Give it --max-steps.")


def _asked_anew(settings: Settings, folder: RunFolder) -> Flat:
    """The given settings, without those that a run spells out in its own way once it has begun."""
    given = settings.flat(given_only=True)
    if folder.record_file.is_file() and given.get("base.path"):
        return {
            key: value
            for key, value in given.items()
            if not key.startswith(("model.", "base.path"))
        }
    return given


def _has_trained(folder: RunFolder) -> bool:
    logged = folder.log_file.is_file() and folder.log_file.stat().st_size > 0
    return logged or folder.checkpoints.exists() or folder.best.exists()


def _label(settings: Settings) -> str:
    name = (
        Path(settings.base.path).stem
        if settings.base.path
        else settings.model.name.rpartition(":")[2]
    )
    return "".join(char if char.isalnum() else "-" for char in name.lower())[:40] or "run"


def make_absolute(settings: Settings) -> None:
    """So that the run resumes from any working directory."""
    data = settings.data
    paths = [(data, key) for key in ("dataset", "val_dataset", "tokenizer", "target_tokenizer")]
    for section, key in (*paths, (settings.base, "path")):
        value = os.path.expanduser(getattr(section, key) or "")
        if "tokenizer" in key and value.lower() in ("char", "byte", "bpe"):
            continue
        patterns = (glob.escape(value), value, f"{glob.escape(value)}.{data.source_lang}*")
        if value and any(next(glob.iglob(pattern, recursive=True), None) for pattern in patterns):
            setattr(section, key, os.path.abspath(value))
    place, _, class_name = settings.model.name.rpartition(":")
    if place.endswith(".py"):
        settings.model.name = f"{os.path.abspath(os.path.expanduser(place))}:{class_name}"
    elif not place and not settings.model.is_open("name"):
        settings.model.name = settings.model.name.lower()
