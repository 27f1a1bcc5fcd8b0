"""Picks the callbacks for a loop that is ready, runs it, and sums up."""

import errno
import math
from functools import partial

from smallforge.config.settings import OutputSettings
from smallforge.data.batching.batches import Batch
from smallforge.jobs.hooks import Hooks, MakeCallbacks
from smallforge.jobs.opening import describe_run
from smallforge.jobs.overview import Observer, sample_seconds
from smallforge.jobs.result import Result, summarise
from smallforge.jobs.setup import Ready
from smallforge.runs.checkpoints import best_note
from smallforge.runs.disk import trim_finished
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import LogRow, rewind
from smallforge.runs.record import RunRecord
from smallforge.runs.tensors import load_into, read_tensors
from smallforge.system.accelerator import is_out_of_memory
from smallforge.system.console import log, progress
from smallforge.system.errors import CannotWrite, SmallforgeError
from smallforge.tasks.task import Start
from smallforge.training import advice, callbacks
from smallforge.training.acceleration import accelerate
from smallforge.training.clock import Clock
from smallforge.training.compilation import try_compiled
from smallforge.training.loop import Callback, Loop
from smallforge.training.saving import Saving, current_weights

_STEPS_AHEAD = 8
_CANNOT_WRITE = (errno.ENOSPC, errno.EIO, errno.EFBIG, errno.EDQUOT, errno.EROFS, errno.EACCES)


def run(ready: Ready, folder: RunFolder, hooks: Hooks, make: MakeCallbacks | None) -> Result:
    loop, record = ready.loop, ready.record
    seconds = record.training_seconds
    deadline = ready.deadline and ready.deadline - hooks.overview * sample_seconds(ready)
    clock = [Clock(seconds, loop.state.time_used, deadline)] if seconds else []
    rows = loop.accelerator.gather(
        rewind(folder.log_file, loop.state.step) if loop.accelerator.rank == 0 else []
    )[0]
    if has_work := not loop.done:
        export, tokenizer = None, loop.vocabulary.tokenizer
        if hooks.export_limit and not (loop.state.step or loop.accelerator.rank):
            export = hooks.export_limit(loop.settings, loop.model, record.transformers, tokenizer)
        log.info("%s\n", describe_run(ready, folder, export))
    observer = Observer(ready) if hooks.overview and loop.accelerator.rank == 0 else None
    if observer and has_work:
        observer.keep_baselines(folder)
    accelerate(loop)
    saving = Saving(folder, has_work)
    trimming = [_Trimming(folder, _asked_for_checkpoints(loop, record))] if has_work else []
    outside = (make(loop, folder) if make else []) + _hooked(hooks, rows)
    try:
        with saving.catching_signals(), progress("Training") as update:
            start = Start(
                loop.model,
                loop.settings,
                folder,
                loop.accelerator,
                is_new=not loop.state.step,
                upcoming=partial(_upcoming, loop),
                corpus=ready.corpus,
                deadline=deadline,
            )
            loop.task.start(start)
            try_compiled(loop)
            shown = callbacks.Progress(
                update, loop, warns=record.sources.get("output.show") != "recipe"
            )
            measuring = _measuring(ready, folder, rows)
            loop.run([*clock, *measuring, shown, saving, *trimming, *outside])
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        raise CannotWrite(
            f"Could not write to {folder.path} at step {loop.state.step}: {error.strerror}\n"
            f"What was saved before is whole. Make room, then run: {folder.resume_command}"
        ) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SmallforgeError(
            f"Out of memory at step {loop.state.step + 1}. {advice.against_full_memory(loop)}"
        ) from None
    loop.accelerator.gather(None)  # the files are whole before any rank reads them
    if _has_diverged(loop):
        raise callbacks.Diverged(
            f"The last validation loss of {folder.path} is not finite. "
            + advice.against_divergence(loop)
        )
    if hooks.code.module is not None and folder.best.is_file():
        load_into(current_weights(loop), read_tensors(folder.best)[0], folder.best)
    best = best_note(folder).get("step", math.inf)
    if ready.extended_at and best <= ready.extended_at < loop.state.step:
        log.warning(
            "The longer run did no better, so the best weights are still those of step %d.", best
        )
    result = summarise(folder)
    result.overview = observer.overview(folder) if observer else None
    return result


class _Trimming(Callback):
    """Trims a finished run. It comes before the last upload, so that the Hub gets these files."""

    def __init__(self, folder: RunFolder, keep_older: bool) -> None:
        self.folder, self.keep_older = folder, keep_older

    def on_end(self, loop: Loop) -> None:
        if loop.accelerator.rank == 0 and not _has_diverged(loop):
            trim_finished(self.folder, keep_older=self.keep_older)


def _has_diverged(loop: Loop) -> bool:
    return not math.isfinite(loop.row.get("val_loss", 0))


def _asked_for_checkpoints(loop: Loop, record: RunRecord) -> bool:
    """Whether the user chose `output.keep_last`, when the run began or when it was resumed."""
    is_default = loop.settings.output.keep_last == OutputSettings().keep_last
    return "output.keep_last" in record.sources or not is_default


def _upcoming(loop: Loop) -> list[Batch]:
    steps = range(loop.state.step, loop.max_steps or loop.state.step + _STEPS_AHEAD)
    return [batch for step in steps[:_STEPS_AHEAD] for batch in loop.loader[step].batches]


def _measuring(ready: Ready, folder: RunFolder, rows: list[LogRow]) -> list[Callback]:
    settings = ready.loop.settings
    return [
        callbacks.Divergence(folder),
        callbacks.EvaluationCallback(folder, ready.val, ready.references),
        callbacks.Log(folder, rows),
        *([callbacks.EpochWeights(folder)] if settings.output.save_epochs else []),
    ]


def _hooked(hooks: Hooks, rows: list[LogRow]) -> list[Callback]:
    found: list[Callback] = []
    if hooks.epoch_callback:
        found.append(callbacks.EpochHook(hooks.epoch_callback, rows))
    if hooks.trial is not None:
        found.append(callbacks.Pruning(hooks.trial, rows))
    return found
