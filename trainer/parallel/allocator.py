"""Savings in how a process manages its memory."""

import contextlib
import ctypes
import os
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_mallopt: Any = None  # glibc's, once this process is known to be ours


def keep_freed_memory() -> None:
    """Keeps glibc from handing an update's activations back to the system, only to fault them in again.

    glibc's own policy cannot be restored, so this is for processes of our own.
    """
    global _mallopt
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with contextlib.suppress(AttributeError, OSError):
            _mallopt = ctypes.CDLL(None).mallopt
            save_memory(False)


def save_memory(wanted: bool) -> None:
    """In a process that keeps freed memory, has large tensors handed back after all, or no longer.

    When short-lived tensors alternate with lasting ones, the gaps in the heap can grow larger than what it holds.
    """
    if _mallopt is not None:
        _mallopt(_MMAP_THRESHOLD, (1 if wanted else 32) * 2**20)
        _mallopt(_TRIM_THRESHOLD, 512 * 2**20)


def release_gaps() -> None:
    """Hands the unused pages inside glibc's heap back to the system."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
