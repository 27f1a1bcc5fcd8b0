"""A second process for work that a stranger's file directs, such as rendering a chat template.

Nothing inside a process can stop `'x' * 10**12` or a loop in C, but the system can stop a process.
"""

import atexit
import faulthandler
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from smallforge.system.errors import SmallforgeError

SECONDS, SECONDS_PER_BYTE = 2.0, 2e-5
"""The processor time that one item may take. Time spent waiting or suspended does not count."""
MEMORY, MEMORY_PER_BYTE = 512 << 20, 100

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}
"""By the id of the process that started it, so that a fork starts its own."""


class Runaway(Exception):
    """The item at `index` took more time or memory than it may."""

    def __init__(self, index: int) -> None:
        self.index = index


def confined_map(factory: str, shared: Any, items: Sequence[Any]) -> list[Any]:
    """`map(factory(shared), items)` in the second process. `factory` is `module:name`."""
    results: list[Any] = []
    with _lock:
        worker = _worker()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((factory, shared, [pickle.dumps(item) for item in items]), worker.stdin)
            worker.stdin.flush()
            for _ in items:
                results.append(pickle.load(worker.stdout))
                if isinstance(results[-1], MemoryError):
                    raise Runaway(len(results) - 1)
        except (EOFError, OSError, pickle.UnpicklingError):
            if sys.platform == "win32" or worker.wait() == -signal.SIGPROF:
                raise Runaway(len(results)) from None
            raise SmallforgeError(
                f"The process that runs {factory} ended with status {worker.wait()}."
            ) from None
        finally:
            if len(results) < len(items) or any(isinstance(r, MemoryError) for r in results[-1:]):
                _stop()  # its next answers would belong to this request
    return results


def _worker() -> subprocess.Popen[bytes]:
    if os.getpid() not in _workers or _workers[os.getpid()].poll() is not None:
        _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],  # -P: import nothing from the current folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent. This one ends with its input.
        )
    return _workers[os.getpid()]


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(OSError), worker:
            worker.kill()


def _limit_memory(allowance: int) -> None:
    if sys.platform == "linux":  # macOS accepts no such limit
        import resource

        import psutil

        most = resource.getrlimit(resource.RLIMIT_AS)[1]
        wanted = psutil.Process().memory_info().vms + allowance
        soft = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
        resource.setrlimit(resource.RLIMIT_AS, (soft, most))


def _limit_time(seconds: float) -> None:
    """The signal has no handler, so it ends the process whatever that is doing. 0 lifts it."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:  # Windows has only the clock on the wall, so it gets longer
        faulthandler.dump_traceback_later(5 * seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        factory, shared, items = pickle.load(sys.stdin.buffer)
        work = pkgutil.resolve_name(factory)(shared)
        _limit_memory(MEMORY + MEMORY_PER_BYTE * max(map(len, items), default=0))
        for item in items:
            _limit_time(SECONDS + SECONDS_PER_BYTE * len(item))
            try:
                result = work(pickle.loads(item))
            except MemoryError:
                result = MemoryError()
            _limit_time(0)
            pickle.dump(result, answers)
            answers.flush()
        _limit_memory(1 << 50)


if __name__ == "__main__":
    try:
        _serve()
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):  # the parent was killed
        os._exit(0)
