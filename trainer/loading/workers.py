"""The processes in which torch's loaders read data: how they start, how they end, and what to say if one dies."""

import contextlib
import re
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.errors import RunError
from trainer.nested import layout_of, map_tensors
from trainer.parallel.ranks import Ranks
from trainer.parallel.stop import ignore_signals

_MOST_AUTOMATIC = 32
_BATCHES_HELD = 3  # by each worker: the two that it has read ahead, and the one that it is handing over


def spare_workers(ranks: Ranks, sample: Any, samples: int) -> int:
    """As many as this rank has spare cores, and as shared memory has room for. Each reads `samples` at a time."""
    workers = min(ranks.cores - (2 if ranks.cores > 4 else 1), _MOST_AUTOMATIC)  # for the loop, and for pinning
    if sys.platform == "linux":  # a container may have as little as 64 MB
        batch_bytes = samples * sum(tensor.nbytes for tensor in layout_of(sample)[0])
        room = shutil.disk_usage("/dev/shm").free // (
            2 * ranks.local_world_size
        )  # an evaluation has workers of its own
        workers = min(workers, room // max(1, _BATCHES_HELD * batch_bytes))
    return max(0, workers)


def worker_options(workers: int, pin: bool = False) -> dict[str, Any]:
    """Returns the arguments of a loader whose data set gives finished batches."""
    options: dict[str, Any] = {"num_workers": workers, "batch_size": None, "generator": torch.Generator()}
    options |= {"pin_memory": pin, "collate_fn": _unexpanded if pin else _unchanged}
    if workers:
        options["worker_init_fn"] = _ignore_signals
        options["multiprocessing_context"] = "fork" if sys.platform == "linux" else "spawn"
    return options


@contextlib.contextmanager
def awaiting_worker_death(workers: int) -> Iterator[None]:
    """A worker that dies while it hands over a batch breaks its connection just before torch reports the death."""
    try:
        yield
    except (OSError, EOFError):
        if workers:
            time.sleep(1)  # torch's signal handler would raise in here
        raise


def explain_worker_death(error: Exception) -> Exception:
    """Returns a RunError in place of torch's error for a loader worker that died, and any other as it is."""
    death = re.match(r"DataLoader worker \(pid.*?\) (is killed by signal: [\w ]+|exited unexpectedly)", str(error))
    if death is None:
        return error
    how = death[1].replace("is killed", "was killed")
    return RunError(f"A loader worker {how}. If memory or /dev/shm ran out, lower hardware.workers.")


def _unexpanded(item: Any) -> Any:
    """Returns `item` with copies in place of its expanded tensors, which torch cannot pin."""

    def unexpanded(tensor: Tensor) -> Tensor:
        is_expanded = tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride()
        return tensor.clone(memory_format=torch.contiguous_format) if is_expanded else tensor

    return map_tensors(item, unexpanded)


def _unchanged(item: Any) -> Any:
    return item


def _ignore_signals(worker: int) -> None:
    ignore_signals()
