"""Shares a machine's GPUs out among the parallel jobs of a sweep. joblib shares out the cores."""

import contextlib
import fcntl
import functools
import os
import tempfile
from pathlib import Path
from typing import IO


def share_of(gpus: list[str], slot: int, slots: int) -> list[str]:
    return gpus[slot::slots] if len(gpus) >= slots else [gpus[slot % len(gpus)]]


@functools.cache
def claim_gpus(slots: int, sweep: str) -> IO[bytes] | None:
    """Acts once in a worker's life, before CUDA starts in it. The cache keeps the lock open."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    else:
        import torch

        gpus = [str(index) for index in range(torch.cuda.device_count())]
    if len(gpus) < 2:
        return None
    # Each worker holds one byte of the file for as long as it lives.
    lock = (Path(tempfile.gettempdir()) / f"trainer{sweep}.lock").open("ab")
    for slot in range(2 * slots):  # a worker that is being replaced may not have gone yet
        with contextlib.suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share_of(gpus, slot % slots, slots))
            break
    return lock
