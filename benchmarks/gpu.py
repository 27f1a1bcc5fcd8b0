"""Each architecture's speed on a GPU, beside plain compiled PyTorch. It needs no network.

    python benchmarks/gpu.py [--peak-tflops 989]

Without a GPU it runs the same code at the size tiny on the CPU, which only shows that it works.
What would start after the seventh minute is left out, and named.
"""

import argparse
import gc
import time
from collections.abc import Callable

import torch
from harness import say
from steps import our_loop, plain_step, walk_token_by_token

CUDA = torch.cuda.is_available()
DEVICE, VOCAB = ("cuda", 50_304) if CUDA else ("cpu", 1024)
SHAPES = {
    "gpt": ("medium", 32, 1024),
    "cozet": ("small", 16, 1024),
    "ripple": ("large", 64, 256),
    "tmt": ("base", 64, 256),
    "lumia": ("base", 32, 2048),
}


def seconds_a_step(step: Callable[[], object], warm: int = 3, timed: int = 10) -> float:
    for count in (warm, timed):
        started = time.perf_counter()
        for _ in range(count):
            step()
        if CUDA:
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / timed


def measure(
    name: str, step: Callable[[], object], tokens: int, flops_a_token: float, peak: float
) -> None:
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    speed = tokens / seconds_a_step(step)
    on_gpu = (
        {
            "utilisation": speed * flops_a_token / peak,
            "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
        }
        if CUDA
        else {}
    )
    say(model=name, device=DEVICE, tokens_per_second=speed, **on_gpu)


def architecture(name: str, peak: float) -> None:
    size, batch, length = SHAPES[name] if CUDA else ("tiny", 2, 32)
    loop = our_loop(
        name, size, VOCAB, batch, length, training__device=DEVICE, training__compile=True
    )
    config = loop.model.config
    matrices = sum(m.weight.numel() for m in loop.model.modules() if isinstance(m, torch.nn.Linear))
    mixing = 2 * config.width if loop.model.recurrent else 2 * length
    flops = 6 * (matrices + config.layers * config.width * mixing)
    measure(name, loop.train_step, batch * length, flops, peak)
    if name == "gpt":
        del loop
        plain = plain_step(config.layers, config.width, VOCAB, batch, length, DEVICE, CUDA, True)
        measure("plain compiled PyTorch", plain, batch * length, flops, peak)


def cozet_against_its_token_loop() -> None:
    size, length = ("small", 128) if CUDA else ("tiny", 16)
    loop = our_loop(
        "cozet", size, VOCAB, 2, length, training__device=DEVICE, optimizer__name="adamw"
    )
    ours = seconds_a_step(loop.train_step)
    walk_token_by_token(loop, whole_model=False)
    say(cozet_times_its_token_loop=seconds_a_step(loop.train_step, 0, 1) / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bfloat16; an H100's")
    peak, deadline = parser.parse_args().peak_tflops * 1e12, time.monotonic() + 420
    cozet_against_its_token_loop()
    for name in SHAPES:
        if time.monotonic() > deadline:
            say(model=name, left_out="no time")
            continue
        architecture(name, peak)
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
