"""Applies `torch.compile`, and goes on without it where it is missing or fails."""

import importlib.util
import os
import shutil

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from smallforge.layers.cache import Cache
from smallforge.runs.tensors import restoring
from smallforge.system.console import log
from smallforge.system.errors import first_line
from smallforge.training.loop import Loop


def missing_for_compiling(device: torch.device) -> str | None:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if device.type != "mps" and not any(map(shutil.which, compilers)):
        return "a C++ compiler, and none was found"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton on a GPU, and it is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton on a GPU, and this card is too old for it"
    return None


def compile_model(loop: Loop, blocks: list[nn.Module]) -> None:
    """Mark the model for compiling, which torch does when it first runs."""
    device = loop.accelerator.device
    if missing := missing_for_compiling(device):
        log.warning("--compile needs %s. Going on without.", missing)
        return
    # Blocks alike share one compiled graph, which takes a fraction of the whole model's time.
    for block in blocks if loop.model.uniform else [loop.model.core]:
        block.compile()
    loop.objective.compiles_loss = device.type == "cuda"  # type: ignore[assignment]


def try_compiled(loop: Loop) -> None:
    """Compile now, on one batch whose gradients are thrown away. If that fails, undo it."""
    compiled = [part for part in loop.model.modules() if part._compiled_call_impl is not None]
    if loop.done or not compiled:
        return
    from torch._dynamo.exc import TorchDynamoException

    log.info("Compiling the model, which can take a minute. --no-compile turns that off.")
    accelerator, objective, failure = loop.accelerator, loop.objective, None
    if isinstance(objective, DistributedDataParallel):
        objective = objective.module  # a failure inside DDP would leave the ranks out of step
    _, [batch, *_] = loop.fetch(loop.state.step)
    cache = Cache() if loop.settings.training.carry_state else None
    random_state = accelerator.random_state()
    with restoring(loop.model.buffers()):
        try:
            with accelerator.autocast():
                loss = objective(batch, cache, False)[0]
            loss.backward()
        except TorchDynamoException as error:
            failure = first_line(error)
        except torch.OutOfMemoryError:
            pass  # the first step meets it again, and the loop knows what to do
    loop.optimizer.zero_grad()
    accelerator.set_random_state(random_state)
    if failures := [each for each in accelerator.gather(failure) if each]:
        log.warning("Compiling failed, so the run goes on without it: %s", failures[0])
        for part in compiled:
            part._compiled_call_impl = None  # `Module.compile` has no public inverse
        objective.compiles_loss = False  # type: ignore[assignment]
