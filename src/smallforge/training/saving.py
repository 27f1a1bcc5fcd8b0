"""Saving the loop to a checkpoint and restoring it, on a schedule or on a signal."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from smallforge.layers.cache import Cache
from smallforge.runs.checkpoints import Checkpoint, save_checkpoint, save_weights
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import stored_tensors
from smallforge.runs.log import flush_log
from smallforge.runs.tensors import Damaged, Tensors, load_into, read_tensors
from smallforge.system.console import discard_output, log, pipe_closed
from smallforge.system.errors import Interrupted
from smallforge.system.shards import whole
from smallforge.training.loop import Callback, Loop, LoopState
from smallforge.training.optim.schedule import Schedule

_SIGPIPE = 13


def current_weights(loop: Loop) -> Tensors:
    return stored_tensors(loop.model, loop.settings)


def keep_weights(loop: Loop, path: Path, note: Any = None, *, write: bool = True) -> None:
    """Save the weights. Every rank calls this to gather the shards, and rank 0 writes."""
    weights = {}
    for name, tensor in current_weights(loop).items():
        gathered = whole(tensor)
        if loop.accelerator.rank == 0:
            weights[name] = gathered.cpu()
    if write and loop.accelerator.rank == 0:
        save_weights(path, weights, note)


def capture(loop: Loop) -> Checkpoint:
    accelerator = loop.accelerator
    own = {f"random.{kind}": state for kind, state in accelerator.random_state().items()}
    for index, cache in enumerate(loop.carried):
        own[f"carried.{index}.length"] = torch.tensor(cache.length)
        for owner, state in cache.states.items():
            own |= {f"carried.{index}.{owner}.{name}": t.cpu() for name, t in state.items()}
    tensors: Tensors = {}
    for rank, theirs in enumerate(accelerator.gather(own)):
        tensors |= {f"rank{rank}.{name}": tensor for name, tensor in theirs.items()}
    numbers = {
        "loop": asdict(loop.state),
        "schedule": asdict(loop.schedule),
        "settings": loop.settings.flat(),
        "progress": loop.progress,
        "ranks": accelerator.ranks,
        "scales_loss": accelerator.dtype == torch.float16,
    }
    moments, note = loop.optimizer.stored()
    numbers |= {} if note is None else {"optimizer": note}
    return Checkpoint(current_weights(loop), moments, tensors, numbers)


def restore(loop: Loop, checkpoint: Checkpoint) -> None:
    accelerator = loop.accelerator
    load_into(current_weights(loop), checkpoint.weights, "The checkpoint")
    loop.optimizer.restore(checkpoint.optimizer, checkpoint.state.get("optimizer"))
    first_scale, loop.state = loop.state.loss_scale, LoopState(**checkpoint.state["loop"])
    scaled = checkpoint.state.get("scales_loss", loop.state.loss_scale != 1)  # format 1 lacks it
    if scaled != (accelerator.dtype == torch.float16):  # `auto` means float16 on some cards only
        loop.state.loss_scale = first_scale
    loop.schedule = Schedule.restored(checkpoint.state["schedule"])
    own = _under(checkpoint.by_rank, f"rank{accelerator.rank}")
    if own:
        accelerator.set_random_state(_under(own, "random"))
    while carried := _under(own, f"carried.{len(loop.carried)}"):
        if checkpoint.state["ranks"] != accelerator.ranks:
            log.warning("The number of processes has changed, so the carried state starts empty.")
            break
        loop.carried.append(cache := Cache())
        cache.length = int(carried.pop("length"))
        for key, tensor in carried.items():
            owner, _, name = key.partition(".")
            cache.states[owner][name] = tensor.to(accelerator.device, copy=True)


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {
        n.removeprefix(f"{prefix}."): t for n, t in tensors.items() if n.startswith(f"{prefix}.")
    }


def _step_of(weights: Path) -> int | None:
    """None if the file is missing or damaged."""
    try:
        note = read_tensors(weights)[1] if weights.is_file() else None
    except Damaged:
        return None
    return note.get("step") if isinstance(note, dict) else None


class Saving(Callback):
    """Writes checkpoints. It follows the callbacks that change the state, so a step is whole."""

    def __init__(self, folder: RunFolder, has_work: bool = True) -> None:
        """`has_work` is false for a run that had finished before this command."""
        self.folder, self.has_work = folder, has_work
        self.signal_number = 0

    def on_step(self, loop: Loop) -> None:
        number = max(loop.accelerator.gather(self.signal_number or _SIGPIPE * pipe_closed.is_set()))
        periodic = loop.every(loop.settings.output.save_every) and not loop.state.bad_streak
        if loop.done or periodic or number:
            if loop.accelerator.rank == 0:
                flush_log(self.folder.log_file)
            keep = loop.settings.output.keep_last
            save_checkpoint(self.folder, loop.state.step, capture(loop), keep, loop.accelerator)
        if number and not loop.done:
            loop.accelerator.gather(None)  # no rank leaves before the checkpoint is whole
            message = f"Saved at step {loop.state.step}. To go on: {self.folder.resume_command}"
            raise Interrupted(message, number)

    def on_end(self, loop: Loop) -> None:
        # Writing a finished run's weights again would undo the link that saves their space.
        write = self.has_work or _step_of(self.folder.final) != loop.state.step
        keep_weights(loop, self.folder.final, {"step": loop.state.step}, write=write)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and SIGHUP wait for the end of the step. A second Ctrl-C does not."""

        def note(number: int, _: FrameType | None) -> None:
            if number == self.signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal_number = number
            if number == hangup and sys.__stderr__ and on_terminal:
                discard_output(sys.__stderr__)

        hangup = getattr(signal, "SIGHUP", None)
        on_terminal = bool(sys.__stderr__ and sys.__stderr__.isatty())
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hangup and signal.getsignal(hangup) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(hangup)
        on_main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, note) for n in numbers if on_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
