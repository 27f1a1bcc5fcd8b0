"""Settings for the whole process. The command applies them, and the Python API never does."""

import ctypes
import gc
import io
import os
import platform
import sys
import time

STARTED = time.monotonic() - time.process_time()
"""About when the process began. Until this import, all of its time was CPU time."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune() -> None:
    tune_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # whatever the locale
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def tune_memory() -> None:
    # Importing torch makes millions of objects that all stay, and each collection visits them.
    gc.set_threshold(200_000, 20, 100)
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Otherwise each step hands its activations back to the system, and faults them in anew.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
