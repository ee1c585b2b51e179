"""`train.batch_size=auto`: the largest micro-batch that fits in memory."""

import gc
import re
from collections.abc import Callable
from typing import TypeVar

import torch

from trainer.errors import RunError
from trainer.parallel.buffers import Buffers
from trainer.parallel.strategy import Strategy
from trainer.plan.batch import BatchSplit

_T = TypeVar("_T")
_OUT_OF_MEMORY = r"DefaultCPUAllocator: |(CUDA|HIP|MPS).*out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED"


class AnotherRankRanOut(Exception):
    """The ranks have agreed, in the midst of their passes, that one of them is out of memory."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only the allocator of a CUDA GPU has a class for it. The driver, cuBLAS, cuDNN and other devices have words."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(re.search(_OUT_OF_MEMORY, str(error)))
    )


def out_of_memory_error(error: Exception, batch: BatchSplit | None, is_auto: bool) -> RunError:
    """Says what to do, in a way that keeps the effective batch and so the learning rate."""
    smaller = f"train.effective_batch_size={batch.effective} train.batch_size=auto, " if batch and not is_auto else ""
    evaluation = " If an evaluation ran out, lower eval.batch_size." if batch else ""
    return RunError(
        f"Out of memory: {'. '.join(str(error).splitlines()[0].split('. ')[:2]).rstrip('.')}. "
        f"These do not change the result: {smaller}hardware.recompute=true, or hardware=fsdp on more GPUs.{evaluation}"
    )


def fit_into_memory(
    passes: Callable[[], _T],
    batch: BatchSplit,
    resplit: Callable[[BatchSplit], None],
    strategy: Strategy,
    buffers: Buffers,
) -> _T:
    """Returns what the `passes` of an update return, once they fit on all ranks. All ranks call this.

    If they do not, it looks for the largest size that does, by bisection, and calls `resplit` for each try.
    """
    fits, too_large = 0, batch.micro + 1
    while True:
        restore_buffers, result, is_agreed = buffers.snapshot(), None, False
        try:
            result = passes()
        except AnotherRankRanOut:
            is_agreed = True
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if is_agreed or strategy.any_rank_failed(failed_here=result is None):
            fits, too_large = fits if fits < batch.micro else 0, batch.micro
            if too_large == 1:
                raise RunError(
                    "Out of memory, even with a micro-batch of 1. "
                    "Set hardware.recompute=true, or hardware=fsdp on more GPUs."
                )
        else:
            fits = batch.micro
        # Micro-batches are of equal size, so only some sizes come up.
        between = sorted({batch.with_micro(size).micro for size in range(fits + 1, too_large)} - {fits})
        if result is not None and fits == batch.micro and not between:
            return result
        restore_buffers()
        gc.collect()  # the error's frames held the activations
        torch.cuda.empty_cache()
        resplit(batch := batch.with_micro(between[len(between) // 2] if between else fits))
