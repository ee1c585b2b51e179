"""The process group of one run. With one rank, every collective returns at once."""

import contextlib
import itertools
import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import RunError, UsageError
from trainer.parallel.device import Device
from trainer.parallel.launcher import RankInfo, master_address, own_cores
from trainer.torch_internals import abort_process_groups

_RENDEZVOUS_SECONDS = 1800  # at most; ranks that start at all do so within minutes of each other
_PATIENCE_SECONDS = 30
_BEFORE_NCCL_SECONDS = 120  # in which our watchdog reports a hang, before NCCL's aborts the process
# torch raises plain RuntimeErrors for these, in gloo's words, the store's or NCCL's.
_TIMED_OUT = r"Timed out waiting \d+ms|timeout caused pair closure|[wW]ait timeout|collective operation timeout"
_CUT_OFF = r"gloo.*Connection (closed|reset) by peer"
_T = TypeVar("_T")
_runs = itertools.count()
_stores: dict[tuple[str, int], Any] = {}


class Ranks:
    """The processes that train one run together, as one of them sees them.

    Tensors travel on the main group, which DDP uses too. Flags and Python objects travel on a gloo group, so
    that they never wait for a GPU. Every rank must call the same methods in the same order.
    """

    def __init__(self, rank_info: RankInfo) -> None:
        self.rank, self.world_size, self.local_rank = rank_info.rank, rank_info.world_size, rank_info.local_rank
        self.cores = own_cores(rank_info)
        self.local_world_size = rank_info.local_world_size
        self._rank_info = rank_info
        self._store: Any = None
        self._cpu_group: Any = None
        self._timeout_seconds = self.collective_seconds = self.patience_seconds = 0.0

    def join(self, device: Device, timeout_seconds: float = 7200, collective_seconds: float = 600) -> None:
        """Meets the other ranks. From then on, each may be `timeout_seconds` late, or less where tensors travel."""
        if self.world_size == 1:
            return
        self._timeout_seconds, self.collective_seconds = timeout_seconds, min(timeout_seconds, collective_seconds)
        is_nccl = device.torch.type == "cuda"
        # For ranks that were together at their last collective. A GPU's host may have run far ahead of it.
        self.patience_seconds = min(self.collective_seconds / 2, math.inf if is_nccl else _PATIENCE_SECONDS)
        self._tensor_timeout = timedelta(seconds=self.collective_seconds + is_nccl * _BEFORE_NCCL_SECONDS)
        _check_agreement(self._rendezvous(_introduce(device)))
        backend, timeout = "nccl" if is_nccl else "gloo", self._tensor_timeout
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.world_size, timeout=timeout)
        self._cpu_group = self.new_cpu_group()

    def new_cpu_group(self) -> Any:
        """Returns an extra gloo group, for collectives that are in no fixed order with the others."""
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=self._timeout_seconds))

    def mesh(self, device: torch.device, shards: int) -> Any:
        """Returns the DeviceMesh in which each `shards` neighbouring ranks share one copy of a model."""
        from torch.distributed.device_mesh import DeviceMesh

        if shards == self.world_size:
            return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("shards",))  # type: ignore[arg-type]
        grid, timeout = torch.arange(self.world_size, device="cpu").view(-1, shards), self._tensor_timeout
        groups: Any = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout)[0] for lines in (grid.T, grid)]
        return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("replicas", "shards"))

    def _rendezvous(self, introduction: dict[str, str]) -> list[dict[str, str]]:
        """Returns every rank's introduction. It needs no process group, which ranks that disagree could not form."""
        seconds = min(self._timeout_seconds, _RENDEZVOUS_SECONDS)
        if self._rank_info.store_file is not None:
            self._store = dist.FileStore(self._rank_info.store_file, -1)
        else:
            prefix = f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
            self._store = dist.PrefixStore(prefix, _launcher_store(self.rank, self.world_size, seconds))
        keys = [f"introduction/{rank}" for rank in range(self.world_size)]
        self._store.set(keys[self.rank], json.dumps(introduction))
        if self._store.add("arrived", 1) == self.world_size:
            self._store.set("complete", "")
        start = time.monotonic()
        while not self._store.check(["complete"]):  # `wait` would be deaf to Ctrl-C
            waited = time.monotonic() - start
            if waited > seconds:
                arrived = self._store.add("arrived", 0)
                raise RunError(
                    f"Only {arrived} of {self.world_size} ranks had started after {seconds:g} seconds. "
                    "Look at the others' output, and start the same command on every rank, as srun and torchrun do."
                )
            time.sleep(min(0.001 + waited / 20, 0.2))
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def leave(self, failed: bool) -> None:
        """Ends the process groups, so that the next run in this process can make its own."""
        if self._store is not None and dist.is_initialized():
            self._cpu_group = None
            if failed and dist.get_backend() == "nccl":
                abort_process_groups()
            else:
                dist.destroy_process_group()

    def explain_timeout(self, error: Exception) -> Exception:
        """Returns a RunError in place of torch's error for a rank that is late or gone, and any other as it is."""
        text = str(error) if self.world_size > 1 and isinstance(error, RuntimeError) else ""
        limit = f"hardware.timeout={self._timeout_seconds:g} seconds"
        is_of_tensors = re.search(f"{self.collective_seconds * 1000:.0f}ms|timeout caused pair closure", text)
        if is_of_tensors and self.collective_seconds < self._timeout_seconds:
            return self.hung_error()
        if re.search(_TIMED_OUT, text):
            return RunError(
                f"Rank {self.rank} waited for the others longer than {limit}. "
                "One of them hangs; or, if it only needs longer (to prepare data, say), raise hardware.timeout."
            )
        if re.search(_CUT_OFF, text):
            return RunError(f"Rank {self.rank} lost another rank, which has died or has given up after {limit}.")
        return error

    def hung_error(self) -> RunError:
        return RunError(
            f"Rank {self.rank} waited for the others' tensors longer than hardware.collective_timeout="
            f"{self.collective_seconds:g} seconds. A rank or the network hangs. If one is only slow, raise that key."
        )

    def first_error(self, message: str) -> tuple[int, str]:
        """Returns the rank that failed first, and its message. The errors of the others only follow from it."""
        claim = f"{self.rank}:{message}"
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # the store's host may be gone
                claim = self._store.compare_set("error", "", claim).decode()
        rank, _, message = claim.partition(":")
        return int(rank), message

    def barrier(self) -> None:
        """Waits for all ranks, and not for their GPUs."""
        self.all_reduce_max([0])

    def all_reduce_max(self, values: list[int]) -> list[int]:
        """Returns the largest of each value over the ranks."""
        return self.start_all_reduce_max(values)()

    def start_all_reduce_max(self, values: list[int]) -> Callable[[], list[int]]:
        """Begins `all_reduce_max` in the background, and returns a function that waits for its result.

        A rank that does not need the result need not call it: gloo keeps the all-reduce alive until it is done.
        """
        if self.world_size == 1:
            return lambda: values
        result = _start_reduce(
            torch.tensor(values, dtype=torch.int64, device="cpu"), dist.ReduceOp.MAX, self._cpu_group
        )
        return lambda: result().tolist()

    def start_all_reduce_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Begins to sum a device's tensor over the ranks, in place, and returns a function that waits for it."""
        if self.world_size == 1:
            return lambda: tensor
        return _start_reduce(tensor, dist.ReduceOp.SUM, group=None)

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self._cpu_group)
        return values

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.world_size if self.rank == 0 else []
        if self.world_size > 1:
            dist.gather_object(value, values or None, dst=0, group=self._cpu_group)
        return values

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=0, group=self._cpu_group)
        return values[0]

    def broadcast_tensors(self, tensors: Iterable[Tensor], coalesce: bool = False) -> None:
        """Overwrites `tensors` with rank 0's. `coalesce` is for small ones: one broadcast per dtype."""
        if self.world_size > 1:
            _in_bundles(tensors, coalesce, lambda flat: dist.broadcast(flat, 0))

    def average_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites small tensors with their means over the ranks, in one all-reduce per dtype."""
        _in_bundles(tensors, True, lambda flat: dist.all_reduce(flat.div_(self.world_size)))

    @contextlib.contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Runs the block on rank 0, then on one rank of each other machine, then on the rest, to download once."""
        turn = 0 if self.rank == 0 else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.barrier()
        yield
        for _ in range(2 - turn):
            self.barrier()


@contextlib.contextmanager
def as_the_only_rank() -> Iterator[None]:
    """For users' code that one rank runs alone. Libraries such as torchmetrics would wait for the others."""
    is_initialized, thread = dist.is_initialized, threading.get_ident()
    dist.is_initialized = lambda: threading.get_ident() != thread and is_initialized()
    try:
        yield
    finally:
        dist.is_initialized = is_initialized


def in_turns(rank_info: RankInfo, timeout_seconds: float, work: Callable[[Any], _T]) -> _T:
    """Joins the ranks for `work` alone. Rank 0 calls it with None, and then the others with rank 0's result."""

    def attempt(first: _T | None) -> _T | UsageError:
        try:
            return work(first)
        except UsageError as error:
            return error

    ranks = Ranks(rank_info)
    try:
        ranks.join(Device(torch.device("cpu"), "fp32", 1), timeout_seconds, timeout_seconds)
        result = ranks.broadcast(attempt(None) if ranks.rank == 0 else None)
        with ranks.rank_zero_first():
            result = result if ranks.rank == 0 or isinstance(result, UsageError) else attempt(result)
    except RuntimeError as error:
        raise ranks.explain_timeout(error) from None
    finally:
        ranks.leave(failed=False)
    if isinstance(result, UsageError):
        raise result
    return result


@torch.no_grad()
def _in_bundles(tensors: Iterable[Tensor], coalesce: bool, collective: Callable[[Tensor], object]) -> None:
    bundles: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        bundles.setdefault(tensor.dtype if coalesce else id(tensor), []).append(tensor)
    for bundle in bundles.values():
        collective(flat := torch.cat([tensor.reshape(-1) for tensor in bundle]))
        parts = flat.split([tensor.numel() for tensor in bundle])
        torch._foreach_copy_(bundle, [part.view(t.shape) for part, t in zip(parts, bundle, strict=True)])


def _start_reduce(tensor: Tensor, operation: Any, group: Any) -> Callable[[], Tensor]:
    work = dist.all_reduce(tensor, operation, group, async_op=True)

    def result() -> Tensor:
        work.wait()
        return tensor

    return result


def _introduce(device: Device) -> dict[str, str]:
    gpu = str(torch.cuda.get_device_properties(device.torch).uuid) if device.torch.type == "cuda" else ""
    return {"host": os.uname().nodename, "computes": f"{device.torch.type} in {device.precision}", "gpu": gpu}


def _check_agreement(ranks: list[dict[str, str]]) -> None:
    """With `auto`, each rank chooses its device and precision by itself, and machines may differ."""
    owners: dict[tuple[str, str], int] = {}
    for rank, own in enumerate(ranks):
        if own["computes"] != ranks[0]["computes"]:
            raise UsageError(
                f"Rank 0 on {ranks[0]['host']} would train on {ranks[0]['computes']}, but rank {rank} on "
                f"{own['host']} on {own['computes']}. Give all the same hardware.device and hardware.precision."
            )
        if own["gpu"] and (owner := owners.setdefault((own["host"], own["gpu"]), rank)) != rank:
            raise UsageError(
                f"Ranks {owner} and {rank} have the same GPU on {own['host']}, and each needs its own. "
                "Start fewer ranks on that machine, or ask for more GPUs."
            )


def _launcher_store(rank: int, size: int, seconds: float) -> Any:
    """Returns the store at rank 0's address. It lasts as long as the process: the jobs of a sweep all meet in it."""
    address = host, port = master_address()
    if address not in _stores:
        hosts_it = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            _stores[address] = dist.TCPStore(
                host, port, size, hosts_it, timeout=timedelta(seconds=seconds), wait_for_workers=False
            )
        except dist.DistError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise RunError(
                f"Rank {rank} cannot meet the others at {host}:{port}: {cause}. Check MASTER_ADDR and MASTER_PORT."
            ) from None
    return _stores[address]
