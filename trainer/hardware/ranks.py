"""The process group of one run. With one rank, every exchange is free."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.hardware.launcher import Place, meeting_point

_runs = itertools.count()


class Ranks:
    """The processes that train one run together, as one of them sees them.

    Tensors travel on the main group, which DDP uses too. Decisions travel on a second group between the hosts, so
    that they never wait for a device. Every rank must call the same methods in the same order.
    """

    def __init__(self, place: Place) -> None:
        self.rank, self.size, self.local_rank = place.rank, place.size, place.local_rank
        self._place = place
        self._store: Any = None
        self._host_group: Any = None

    def join(self, device: torch.device, timeout_seconds: float = 7200) -> None:
        """Meets the other ranks. From then on, an exchange fails if one of them is `timeout_seconds` late."""
        if self.size == 1:
            return
        if self._place.store_file is not None:
            self._store = dist.FileStore(self._place.store_file, -1)
        else:
            prefix = f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
            self._store = dist.PrefixStore(prefix, _launcher_store(self.rank, self.size))
        backend = "nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=timeout_seconds)
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout)
        self._host_group = dist.new_group(backend="gloo", timeout=timeout)

    def leave(self, failed: bool) -> None:
        if self._store is not None and dist.is_initialized():
            self._host_group = None
            if failed and dist.get_backend() == "nccl":  # destroying would wait for a collective that is stuck
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()

    def first_error(self, message: str) -> tuple[int, str]:
        """The rank that failed first, and its message. The errors of the others only follow from it."""
        claim = f"{self.rank}:{message}"
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # the store's host may be gone
                claim = self._store.compare_set("error", "", claim).decode()
        rank, _, message = claim.partition(":")
        return int(rank), message

    def maximum(self, values: list[int]) -> list[int]:
        """Returns the largest of each value over the ranks."""
        return self.start_maximum(values)()

    def start_maximum(self, values: list[int]) -> Callable[[], list[int]]:
        """Begins `maximum` in the background, and returns a function that waits for its result."""
        if self.size == 1:
            return lambda: values
        result = _start_reduce(
            torch.tensor(values, dtype=torch.int64, device="cpu"), dist.ReduceOp.MAX, self._host_group
        )
        return lambda: result().tolist()

    def start_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Begins to sum a device's tensor over the ranks, in place, and returns a function that waits for it."""
        if self.size == 1:
            return lambda: tensor
        return _start_reduce(tensor, dist.ReduceOp.SUM, group=None)

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._host_group)
        return values

    def gather_on_first(self, value: Any) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self._host_group)
        return values

    def from_first(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self._host_group)
        return values[0]

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[Tensor], together: bool = False) -> None:
        """Overwrites `tensors` with rank 0's. `together` is for small ones: one exchange per dtype."""
        if self.size == 1:
            return
        bundles: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            bundles.setdefault(tensor.dtype if together else id(tensor), []).append(tensor)
        for bundle in bundles.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bundle])
            dist.broadcast(flat, 0)
            parts = flat.split([tensor.numel() for tensor in bundle])
            torch._foreach_copy_(bundle, [part.view(t.shape) for part, t in zip(parts, bundle, strict=True)])

    @contextlib.contextmanager
    def first_goes_first(self) -> Iterator[None]:
        """Rank 0, then one rank of each other machine, then the rest: so that a download happens once."""
        turn = 0 if self.rank == 0 else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.maximum([0])
        yield
        for _ in range(2 - turn):
            self.maximum([0])


def _start_reduce(tensor: Tensor, operation: Any, group: Any) -> Callable[[], Tensor]:
    work = dist.all_reduce(tensor, operation, group, async_op=True)

    def result() -> Tensor:
        work.wait()
        return tensor

    return result


@functools.cache
def _launcher_store(rank: int, size: int) -> Any:
    """Kept for the life of the process: the jobs of a sweep all meet in it."""
    host, port = meeting_point()
    hosts_it = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return dist.TCPStore(host, port, size, hosts_it, timeout=timedelta(minutes=30), wait_for_workers=False)
