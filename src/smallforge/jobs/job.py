"""The life of a run: its folder is claimed first, before torch is even imported."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from smallforge.config import effects, lumia
from smallforge.config.layering import LIMITS, names_of
from smallforge.config.model_names import names_code
from smallforge.config.paths import absolute
from smallforge.config.request import Flat, Request, validate
from smallforge.config.settings import Settings
from smallforge.jobs.hooks import Hooks
from smallforge.jobs.result import Result
from smallforge.models.ngram.switch import without_redundant_switch
from smallforge.runs import consent
from smallforge.runs.custom_code import trusted_settings
from smallforge.runs.folder import RunFolder
from smallforge.runs.training_code import trusted_training_code
from smallforge.system import downloads
from smallforge.system.console import log
from smallforge.system.errors import CannotWrite, InputError, Interrupted, SmallforgeError
from smallforge.system.files import quoted
from smallforge.system.peers import process_count, watching_peers

_How = Literal["start", "resume", "extend"]
_MAY_CHANGE = (
    "output.",
    "evaluation.every",
    "evaluation.batch_size",
    "data.dataset",  # the data itself is compared
    "data.val_dataset",
    "base.path",
    "training.device",
    "training.precision",
    "training.compile",
    "training.activation_checkpointing",
    "training.parallel",
    "training.max_bad_steps",
)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or process_count() == 1


def start(request: Request, hooks: Hooks) -> Result:
    request = absolute(request)
    output = request.output.dir
    if not is_first_rank():
        with _interruptible(lambda: ""):
            return _proceed(None, request, hooks, "start")
    if output and request.output.auto_resume and RunFolder(output).holds_run:
        log.info("%s holds a run, which goes on.", output)
        hooks.code.named = request.model.name
        hooks.code.named_for_training = tuple(request.training_code.values())
        return _resume(output, _asked_anew(request, RunFolder(output)), hooks, "resume")
    existed = bool(output and RunFolder(output).path.exists())
    folder = RunFolder(output) if output else RunFolder.fresh(_label(request))
    folder.refuse_occupied()
    with folder.locked():
        folder.refuse_occupied()
        folder.write_settings(request, given_only=True)
        consent.sign(folder, request)
        try:
            with _interruptible(_advice(folder, {}, hooks, "start")):
                return _proceed(folder, request, hooks, "start")
        except SmallforgeError as error:
            if not isinstance(error, Interrupted | CannotWrite) and not _has_trained(folder):
                folder.discard(keep_folder=existed)
            raise


def refuse_folder(request: Request) -> None:
    """Refuse an `output.dir` that `start` would refuse, and write nothing."""
    if not request.output.dir:
        return
    folder = RunFolder(request.output.dir)
    if not (request.output.auto_resume and folder.holds_run):
        folder.refuse_occupied()
    elif folder.record_file.is_file():
        _reopened(folder, _asked_anew(request, folder), {})


def refuse_another_run(folder: RunFolder, repository: str) -> None:
    """Refuse a folder unless its run has the data, model and settings of the one on the Hub."""
    with TemporaryDirectory() as scratch:
        pushed = RunFolder(scratch)
        for file in (pushed.record_file, pushed.settings_file):
            shutil.copyfile(downloads.fetch_file(repository, file.name), file)
        records = [each.read_record() for each in (pushed, folder)]
        changed = _changes(pushed.read_settings().flat(), folder.read_settings().flat())
    if changed or len({(each.data, each.parameters, each.base_checksum) for each in records}) > 1:
        raise InputError(
            f"{folder.path} holds another run than {repository}: they differ in "
            f"{', '.join(changed[:3]) or 'their data or base'}. Choose a new --output-dir, or "
            f"continue the run that is there: {folder.resume_command}"
        )
    log.info("%s holds this run already, so it goes on from there.", folder.path)


def resume(path: str | os.PathLike[str], overrides: Flat, hooks: Hooks) -> Result:
    """Steps, tokens and epochs in `overrides` count from the run's start, and minutes from now."""
    return _resume(path, overrides, hooks, "extend" if overrides.keys() & LIMITS else "resume")


def _resume(path: str | os.PathLike[str], overrides: Flat, hooks: Hooks, how: _How) -> Result:
    if not is_first_rank() and not RunFolder(path).holds_run:
        # It still has to meet the first rank, so that both can say why they stop.
        return _proceed(None, validate(overrides), hooks, how)
    folder = RunFolder.existing(path)
    with folder.locked() if is_first_rank() else nullcontext():
        withheld = consent.withheld(folder, overrides) if is_first_rank() else {}
        settings = absolute(_reopened(folder, overrides, withheld))
        typed = settings.with_typed(names_of({}, overrides))
        effects.warn(effects.unused_settings(typed, effects.machine_situation()))
        with _interruptible(_advice(folder, overrides, hooks, how)):
            return _proceed(folder if is_first_rank() else None, settings, hooks, how)


def _reopened(folder: RunFolder, overrides: Flat, withheld: Flat) -> Request:
    if overrides.keys() & LIMITS:
        overrides = dict.fromkeys(LIMITS) | overrides
    settings = folder.read_settings(withheld | overrides)
    if folder.record_file.is_file():
        _refuse_changes(folder.read_settings().flat(), settings)
    return settings


def _proceed(folder: RunFolder | None, request: Request, hooks: Hooks, how: _How) -> Result:
    def advice() -> str:
        if not (folder and folder.record_file.is_file()):
            return "Nothing was trained yet. Read the other machines' output, and start again."
        return (
            "What was saved is whole. To go on, start this on every machine: "
            f"torchrun ... -m {folder.resume_command}"
        )

    with _advising_on_memory(request), watching_peers(advice):
        from smallforge.jobs import execution, machines, setup
        from smallforge.runs.checkpoints import load_newest
        from smallforge.runs.disk import refuse_without_checkpoint
        from smallforge.system.accelerator import Accelerator

        accelerator = Accelerator.for_training(request.training.device, request.training.precision)
        if accelerator.rank:
            log.setLevel(logging.ERROR)
        folder, request, how = accelerator.gather((folder, request, how))[0]
        assert folder
        machines.refuse_unshared_folder(folder, accelerator)
        accelerator.set_precision(request.training.precision)
        make = hooks.callbacks(request) if hooks.callbacks and accelerator.rank == 0 else None
        if how != "start":
            trusted_settings(folder, request, hooks.code)
            trusted_training_code(folder, request, hooks.code)
        if how == "start" or not folder.record_file.is_file():
            return execution.run(
                setup.begin(request, folder, accelerator, hooks), folder, hooks, make
            )
        refuse_without_checkpoint(folder)
        checkpoint = load_newest(folder) if accelerator.rank == 0 else None
        accelerator.gather(None)  # the first rank has set any damaged ones aside
        checkpoint = load_newest(folder) if accelerator.rank else checkpoint
        if checkpoint:
            _refuse_changes(checkpoint.state["settings"], request)
        ready = setup.reopen(request, folder, accelerator, hooks, checkpoint, how == "extend")
        del checkpoint
        return execution.run(ready, folder, hooks, make)


@contextmanager
def _interruptible(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"Stopped. {advice()}", 2) from None


def _advice(folder: RunFolder, overrides: Flat, hooks: Hooks, how: _How) -> Callable[[], str]:
    """How to go on after Ctrl-C. A run stores `overrides` only once it is ready for a step."""
    if how == "resume" and overrides.get("output.auto_resume") and "output.dir" in overrides:
        return lambda: "The same command goes on."
    before = folder.read_settings()
    runs_code = names_code(before.model.name) or bool(before.training_code)
    is_trusted = runs_code and (how == "start" or hooks.code.trusted)

    def advise() -> str:
        is_stored = folder.read_settings().flat() != before.flat()
        flags = [] if is_stored else [_as_flag(key, value) for key, value in overrides.items()]
        return " ".join(
            ["To go on:", folder.resume_command, *flags, *["--trust-code"] * is_trusted]
        )

    return advise


def _as_flag(key: str, value: object) -> str:
    if key in LIMITS and value is not None:
        return f"--{key.removeprefix('training.').replace('_', '-')} {value}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return f"--set {quoted(f'{key}={text}')}"


@contextmanager
def _advising_on_memory(request: Request) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        from smallforge.system.accelerator import is_out_of_memory
        from smallforge.training.advice import against_full_memory_in_loading

        if not is_out_of_memory(error):
            raise
        raise SmallforgeError(
            f"Out of memory in setting up {request.base.path or request.model.label}. "
            + against_full_memory_in_loading(request)
        ) from None


def _changes(before: Flat, now: Flat) -> list[str]:
    """The settings that differ, among those that a run has to keep."""
    return [
        key
        for key in before | {key: None for key in now if key.startswith(("model.", "task."))}
        if before.get(key) != now.get(key) and not key.startswith(_MAY_CHANGE + LIMITS)
    ]


def _refuse_changes(before: Flat, settings: Settings) -> None:
    now = settings.flat()
    changed = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in _changes(before, now)
    ]
    if changed:
        raise InputError(
            f"The settings have changed since this run began: {'; '.join(changed)}. "
            "Put them back, or start a new run from this one with `smallforge finetune`."
        )
    if not any(now[key] for key in LIMITS):
        raise InputError("The run has no length left. Give it --max-steps.")


def _asked_anew(request: Request, folder: RunFolder) -> Flat:
    given = without_redundant_switch(request.flat(given_only=True))
    if not folder.record_file.is_file():
        return given
    if given.get("base.path"):  # a run spells these out in its own way once it has begun
        given = {k: v for k, v in given.items() if not k.startswith(("model.", "base.path"))}
    stored = folder.read_settings().training
    given = lumia.without_ignored_epochs(given, request.typed, stored.epochs)
    if minutes := request.training.max_minutes:  # the run may have been given more since
        given["training.max_minutes"] = max(minutes, stored.max_minutes or 0)
    return given


def _has_trained(folder: RunFolder) -> bool:
    logged = folder.log_file.is_file() and folder.log_file.stat().st_size > 0
    return logged or folder.checkpoints.exists() or folder.best.exists()


def _label(settings: Settings) -> str:
    name = Path(settings.base.path).stem if settings.base.path else settings.model.label
    return "".join(char if char.isalnum() else "-" for char in name.lower())[:40] or "run"
