"""Process-wide speed settings, for processes that are ours alone."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MEBIBYTE = 2**20


def keep_freed_memory() -> None:
    """Otherwise each step hands its activations back to the kernel, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 * _MEBIBYTE)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Import torch without the garbage collector's many passes over it, and keep freed buffers for reuse."""
    if "torch" in sys.modules:
        yield
        return
    keep_freed_memory()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
