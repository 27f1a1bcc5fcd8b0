"""Each architecture's speed on a GPU, beside plain compiled PyTorch. It needs no network.

    python benchmarks/gpu.py [NAME ...] [--batch N] [--peak-tflops 989]

A step is the loop's own: fetching the batch, both passes, clipping, Muon and AdamW, reading the
figures, and on every tenth step the accuracy and entropy for the log.

Without a GPU it runs the same code at the size tiny on the CPU, which only shows that it works.
What would start after the seventh minute is left out, and named.
"""

import argparse
import gc
import time
from collections.abc import Callable
from functools import partial

import torch
from harness import say
from steps import our_loop, plain_step, walk_token_by_token

from smallforge.training.loop import Loop

CUDA = torch.cuda.is_available()
DEVICE, VOCAB = ("cuda", 50_257) if CUDA else ("cpu", 1001)
SHAPES = {
    "gpt": ("medium", 32, 1024),
    "cozet": ("small", 16, 1024),
    "ripple": ("large", 64, 256),
    "tmt": ("base", 64, 256),
    "lumia": ("base", 32, 2048),
}
LOG_EVERY = 10


def shape_of(name: str) -> tuple[str, int, int]:
    return SHAPES[name] if CUDA else ("tiny", 2, 32)


def gpu_loop(name: str, size: str, batch: int, length: int, **settings: object) -> Loop:
    settings |= {"training__device": DEVICE, "output__log_every": LOG_EVERY}
    return our_loop(name, size, VOCAB, batch, length, **settings)


def seconds_a_step(
    step: Callable[[], object], warm: int = LOG_EVERY, timed: int = 2 * LOG_EVERY
) -> float:
    for count in (warm, timed):
        started = time.perf_counter()
        for _ in range(count):
            step()
        if CUDA:
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / timed


def flops_a_token(model: torch.nn.Module, length: int) -> int:
    """Six for each weight of a linear layer, and what attention or the matrix memory takes.

    Attention counts in full, as in PaLM's measure (Chowdhery et al., 2022), though half is masked.
    """
    config = model.config
    matrices = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    span = config.width if model.recurrent else length
    return 6 * matrices + 12 * config.layers * config.width * span


def measure(step: Callable[[], object], tokens: int, flops: int, peak: float, **labels) -> None:
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    speed = tokens / seconds_a_step(step)
    figures = {"tokens_per_second": speed}
    if CUDA:
        figures["utilisation"] = speed * flops / peak
        figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    say(**labels, device=torch.cuda.get_device_name() if CUDA else DEVICE, **figures)


def architecture(name: str, peak: float) -> None:
    size, batch, length = shape_of(name)
    for compiled in (False, True):
        loop = gpu_loop(name, size, batch, length, training__compile=compiled)
        flops = flops_a_token(loop.model, length)
        measure(loop.train_step, batch * length, flops, peak, model=name, compiled=compiled)
        del loop
        gc.collect()


def plain(peak: float) -> None:
    """At the shape of `gpt`. Its vocabulary is padded to a multiple of 64, its best case."""
    size, batch, length = shape_of("gpt")
    model = our_loop("gpt", size, VOCAB, batch, length).model
    layers, width, vocab = model.config.layers, model.config.width, -(-VOCAB // 64) * 64
    step = plain_step(layers, width, vocab, batch, length, DEVICE, CUDA, True)
    flops = flops_a_token(model, length)
    measure(step, batch * length, flops, peak, model="plain PyTorch", compiled=True)


def cozet_against_its_token_loop() -> None:
    """The token loop takes one sequence at a time, so a larger batch does not change its speed."""
    size, length = ("small", 128) if CUDA else ("tiny", 16)
    speeds = {}
    for batch in (128, 32, 2) if CUDA else (2,):
        loop = gpu_loop("cozet", size, batch, length, optimizer__name="adamw")
        speeds[batch] = batch * length / seconds_a_step(loop.train_step)
    walk_token_by_token(loop, whole_model=False)
    walking = 2 * length / seconds_a_step(loop.train_step, 1, 1)
    say(model="cozet's token loop", batch=2, tokens_per_second=walking)
    for batch, speed in speeds.items():
        say(model="cozet", batch=batch, tokens_per_second=speed, times_token_loop=speed / walking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="token-loop, plain or an architecture; else all")
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bfloat16; an H100's")
    parser.add_argument("--batch", type=int, help="sequences a step, for every architecture")
    arguments = parser.parse_args()
    for name, (size, batch, length) in SHAPES.items():
        SHAPES[name] = size, arguments.batch or batch, length
    peak, deadline = arguments.peak_tflops * 1e12, time.monotonic() + 420
    parts = {"token-loop": cozet_against_its_token_loop, "plain": partial(plain, peak)}
    parts |= {name: partial(architecture, name, peak) for name in SHAPES}
    if unknown := set(arguments.names) - set(parts):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(parts)}")
    for name in arguments.names or parts:
        if time.monotonic() > deadline:
            say(model=name, left_out="no time")
            continue
        parts[name]()
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
