"""Memory that is free, and that the C library has not handed back."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps the holes between blocks in use, and torch's aligned blocks seldom fit them."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
