"""The training step, the loss over a large vocabulary, and generation, against plain PyTorch.

python benchmarks/hot_path.py
"""

from itertools import islice
from unittest.mock import patch

import torch
from harness import race, say
from steps import added_mb, our_loop, plain_step

from smallforge.cli.process import tune
from smallforge.inference.sampling import Sampling, continuation
from smallforge.machine import has_native_bf16


def step_speed(batch: int = 8, length: int = 256) -> None:
    flops = batch * length * 6 * (6 * 12 * 384**2 + 6 * 384 * length)
    for precision in ("fp32", "bf16") if has_native_bf16() else ("fp32",):
        shape, square = ("gpt", "small", 65, batch, length), torch.randn(1536, 1536)
        square = square.bfloat16() if precision == "bf16" else square
        calls = {
            "plain": plain_step(6, 384, 65, batch, length, bf16=precision == "bf16"),
            "muon": our_loop(*shape, training__precision=precision).train_step,
            "adamw": our_loop(
                *shape, training__precision=precision, optimizer__name="adamw"
            ).train_step,
            "matmul": lambda square=square: square @ square,
        }
        seconds = race(calls, 2)
        peak = 2 * 1536**3 / seconds.pop("matmul")
        for name, each in seconds.items():
            say(
                precision=precision,
                step=name,
                tokens_per_second=batch * length / each,
                ratio=seconds["plain"] / each,
                share_of_peak=flops / each / peak,
            )


def large_vocabulary() -> None:
    step = our_loop("gpt", "mini", 50_257, 8, 256).train_step

    def all_at_once() -> None:
        with patch("smallforge.training.objective._LARGE_VOCABULARY", 10**9):
            step()

    calls = {"chunked": step, "all_at_once": all_at_once}
    say(**race(calls, 2), **{f"{name}_mb": added_mb(call) for name, call in calls.items()})


@torch.inference_mode()
def generation() -> None:
    model = our_loop("gpt", "small", 65, 1, 256).model.eval()

    def without_cache() -> None:
        ids = [0]
        for _ in range(256):
            ids.append(int(model.head(model.features(torch.tensor([ids])).states[0, -1]).argmax()))

    greedy = Sampling(temperature=0)
    seconds = race(
        {
            "cached": lambda: list(islice(continuation(model, [0], greedy, 65), 256)),
            "uncached": without_cache,
        },
        1,
    )
    say(**seconds, ratio=seconds["uncached"] / seconds["cached"])


if __name__ == "__main__":
    tune()
    step_speed()
    large_vocabulary()
    generation()
