"""Shares a machine's GPUs out among the parallel jobs of a sweep. joblib shares out the cores."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

from filelock import SoftFileLock, Timeout


def share_of(gpus: list[str], slot: int, slots: int) -> list[str]:
    """Returns the GPUs of one of `slots` workers. With too few GPUs, several workers use the same."""
    return gpus[slot::slots] if len(gpus) >= slots else [gpus[slot % len(gpus)]]


@functools.cache
def claim_gpus(slots: int, sweep: str) -> SoftFileLock | None:
    """Hides the other workers' GPUs from this one. It acts once, before CUDA starts, and the cache keeps the lock."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    else:
        import torch

        gpus = [str(index) for index in range(torch.cuda.device_count())]
    if len(gpus) < 2:
        return None
    for slot in range(2 * slots):  # a worker that is being replaced may not have gone yet
        # A soft lock is a file that exists, so it works on a file system without locks too.
        lock = SoftFileLock(Path(tempfile.gettempdir()) / f"trainer{sweep}.{slot}.lock")
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=0.1)  # long enough to take it over from a worker that has died
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share_of(gpus, slot % slots, slots))
            return lock
    return None
