"""The device, the precision, and this process's place among those that `torchrun` started."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from smallforge.system.console import log
from smallforge.system.errors import InputError, first_line
from smallforge.system.peers import process_count

T = TypeVar("T")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",  # the CPU's allocator on Windows
    "Cannot allocate memory",  # mapping a file
    "CUBLAS_STATUS_ALLOC_FAILED",
)


@dataclass
class Accelerator:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    ranks: int = 1

    @classmethod
    def pick(cls, device: str = "auto", precision: str = "auto") -> "Accelerator":
        accelerator = cls(pick_device(device))
        accelerator.set_precision(precision)
        return accelerator

    @classmethod
    def for_training(cls, device: str, precision: str) -> "Accelerator":
        limit_threads()
        accelerator = cls.pick(device, precision)
        accelerator.join()
        return accelerator

    def set_precision(self, precision: str) -> None:
        if precision == "auto" and self.device.type == "cuda":
            precision = "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
        elif precision == "cuda-fp16":
            precision = "fp16" if self.device.type == "cuda" else "fp32"
        self.dtype = _DTYPES.get(precision, torch.float32)
        if self.device.type == "cpu" and _cpu_imitates(precision):
            _warn_once(
                f"This CPU has no {precision} arithmetic, so steps may take ten times as long as "
                "in float32. To avoid that, pass --set training.precision=fp32."
            )

    @property
    def runs_ahead(self) -> bool:
        """Whether the host queues a whole step without reading from the device.

        Not on MPS, whose fused AdamW ignores the flag that skips a step.
        """
        return self.device.type not in ("cpu", "mps")

    @property
    def wants_few_shapes(self) -> bool:
        """MPS compiles a graph and holds buffers for each shape that it meets, and keeps them."""
        return self.device.type == "mps"

    @property
    def builds_kernels(self) -> bool:
        """A CPU builds one for each shape of a bfloat16 product, and keeps only the last 1,024."""
        return self.device.type == "cpu" and self.dtype == torch.bfloat16

    def join(self) -> None:
        """Meet the other processes, if there are any, and set the device up for training."""
        _refuse_sharing(self.device)
        if self.device.type == "cuda":
            self.device = torch.device(
                "cuda", int(os.environ.get("LOCAL_RANK", self.device.index or 0))
            )
            torch.cuda.set_device(self.device)
            torch.set_float32_matmul_precision("high")
        if process_count() > 1:
            if not dist.is_initialized():
                with _native_output_as_progress():
                    dist.init_process_group(
                        "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
                    )
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def random_state(self) -> dict[str, Tensor]:
        state = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state()
        return state

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        torch.set_rng_state(state["cpu"])
        if self.device.type != "cpu" and self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type])

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        if self.ranks == 1:
            return [value]
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value)
        return values

    def sum_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        total: Counter[str] = Counter()
        for each in self.gather(dict(metrics)):
            total.update(each)
        return dict(total)

    def sum(self, tensor: Tensor) -> Tensor:
        """`tensor`, summed over the ranks in place."""
        if self.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(
                self.device
            )
            return torch.cuda.mem_get_info(self.device)[0] + unused
        import psutil

        limit = _container_limit("memory.max")
        shared_by = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return (
            int(min(psutil.virtual_memory().available, limit[0] if limit else 2**63)) // shared_by
        )


def pick_device(name: str) -> torch.device:
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    kind, _, index = (present[0] if name == "auto" else name.lower()).partition(":")
    if not (index or "0").isdigit() or int(index or 0) >= counts.get(kind, 0):
        why = f" {cuda_problem()}" if kind == "cuda" and cuda_problem() else ""
        raise InputError(
            f"The device {name} is not available here.{why} "
            f"Pass --device {' or '.join(present)}, or leave --device out."
        )
    if (name == "auto" or kind == "cuda") and (problem := cuda_problem(int(index or 0))):
        # One rank that went to the CPU would leave the others waiting for it.
        if kind == "cuda" and (name != "auto" or process_count() > 1):
            raise InputError(f"{problem} To go on without it, pass --device cpu.")
        _warn_once(f"Using the CPU. {problem}")
        return torch.device("cpu")
    return torch.device(kind, int(index)) if index and kind != "cpu" else torch.device(kind)


@cache
def cuda_problem(index: int = 0) -> str | None:
    """Why torch cannot use an NVIDIA card that is there, and the remedy."""
    remedy = "Install a build of torch that suits the card and driver, from pytorch.org."
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return f"There is an NVIDIA driver, but torch {torch.__version__} has no CUDA. {remedy}"
    if not (count := torch.cuda.device_count()):
        return None
    # The count comes from NVML, which knows nothing of this build. Only running a kernel tells.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", index)) % count)
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        if is_out_of_memory(error):
            return f"The memory of {device} is full. End the programs that nvidia-smi lists."
        cause = first_line(error).partition(". Please")[0].rstrip(".")
        return f"torch {torch.__version__} cannot use {device}: {cause}. {remedy}"
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@contextmanager
def _native_output_as_progress() -> Iterator[None]:
    """In torch 2.10 gloo announces its peers on standard output, which is for results."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _refuse_sharing(device: torch.device) -> None:
    """Each process of `torchrun` needs a GPU of its own."""
    if device.type == "mps" and process_count() > 1:
        raise InputError(
            "torchrun cannot share a Mac's one GPU among processes. Start smallforge without "
            "torchrun, or pass --device cpu."
        )
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type == "cuda" and processes > (count := torch.cuda.device_count()):
        raise InputError(
            f"torchrun started {processes} processes on this machine, which has {count} "
            f"GPU{'s' * (count > 1)}. Pass --nproc-per-node {count}, or --device cpu."
        )


def has_native_bf16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware. Elsewhere it is far slower than float32."""
    return bool(_cpu().get("avx512_bf16") or _cpu().get("amx_bf16"))


def _cpu_imitates(precision: str) -> bool:
    """Known only of an x86 CPU, under a torch that lists its features."""
    features = [_cpu().get(f"{unit}_{precision}") for unit in ("avx512", "amx")]
    return features == [False, False]


def mkl_is_narrow() -> bool:
    """Whether this is an AMD CPU with AVX-512, where oneDNN multiplies faster than MKL."""
    return "AMD" in _cpu().get("cpu_name", "") and bool(_cpu().get("avx512_f"))


def _cpu() -> Mapping[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()


def limit_threads() -> None:
    """torch counts the host's cores. In a container with fewer, its threads would fight."""
    quota = _container_limit("cpu.max")
    if quota and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), -(-quota[0] // quota[1])))


def _container_limit(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.is_file() else ["max"]
    return [] if words[0] == "max" else list(map(int, words))


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in text for words in _OUT_OF_MEMORY)
    )
