"""Two savings in how a process manages its memory."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Keeps glibc from handing an update's activations back to the system, only to fault them in again.

    It cannot be undone, so it is for processes of our own.
    """
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with contextlib.suppress(AttributeError, OSError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_TRIM_THRESHOLD, 512 * 2**20)


@contextlib.contextmanager
def resting_collector() -> Iterator[None]:
    """Pauses the garbage collector for the first import of torch, which makes many objects and no garbage."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
