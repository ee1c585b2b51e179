"""The process group of one run. With one rank, every exchange is free."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import RunError, UsageError
from trainer.hardware.device import Device
from trainer.hardware.launcher import Place, meeting_point
from trainer.hardware.scheduling import patient_threads

_MEETING_SECONDS = 1800  # at most; ranks that start at all do so within minutes of each other
# torch raises plain RuntimeErrors for these, in gloo's words, the store's or NCCL's.
_TIMED_OUT = r"Timed out waiting \d+ms|timeout caused pair closure|[wW]ait timeout|collective operation timeout"
_CUT_OFF = r"gloo.*Connection (closed|reset) by peer"
_runs = itertools.count()
_stores: dict[tuple[str, int], Any] = {}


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
        self._timeout_seconds = 0.0

    def join(self, device: Device, timeout_seconds: float = 7200) -> None:
        """Meets the other ranks. From then on, an exchange fails if one of them is `timeout_seconds` late."""
        if self.size == 1:
            return
        self._timeout_seconds = timeout_seconds
        _check_agreement(self._meet(_introduce(device)))
        backend, timeout = "nccl" if device.torch.type == "cuda" else "gloo", timedelta(seconds=timeout_seconds)
        with patient_threads() if backend == "gloo" else contextlib.nullcontext():
            dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout)
        self._host_group = self.new_host_group()

    def new_host_group(self) -> Any:
        """Returns a further group between the hosts, for exchanges that are in no fixed order with the others."""
        with patient_threads():
            return dist.new_group(backend="gloo", timeout=timedelta(seconds=self._timeout_seconds))

    def mesh(self, device: torch.device, shards: int) -> Any:
        """Returns the DeviceMesh in which each `shards` neighbouring ranks share one copy of a model."""
        from torch.distributed.device_mesh import DeviceMesh

        if shards == self.size:
            return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("shards",))  # type: ignore[arg-type]
        grid, timeout = torch.arange(self.size, device="cpu").view(-1, shards), timedelta(seconds=self._timeout_seconds)
        groups: Any = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout)[0] for lines in (grid.T, grid)]
        return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("replicas", "shards"))

    def _meet(self, introduction: dict[str, str]) -> list[dict[str, str]]:
        """Returns every rank's introduction. It needs no process group, which ranks that disagree could not form."""
        seconds = min(self._timeout_seconds, _MEETING_SECONDS)
        if self._place.store_file is not None:
            self._store = dist.FileStore(self._place.store_file, -1)
        else:
            prefix = f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
            self._store = dist.PrefixStore(prefix, _launcher_store(self.rank, self.size, seconds))
        keys = [f"introduction/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(introduction))
        if self._store.add("arrived", 1) == self.size:
            self._store.set("complete", "")
        start = time.monotonic()
        while not self._store.check(["complete"]):  # `wait` would be deaf to Ctrl-C
            waited = time.monotonic() - start
            if waited > seconds:
                arrived = self._store.add("arrived", 0)
                raise RunError(
                    f"Only {arrived} of {self.size} ranks had started after {seconds:g} seconds. Look at the others' "
                    "output, and start the same command on every rank, as srun and torchrun do."
                )
            time.sleep(min(0.001 + waited / 20, 0.2))
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def leave(self, failed: bool) -> None:
        """Ends the process groups, so that the next run in this process can make its own."""
        if self._store is not None and dist.is_initialized():
            self._host_group = None
            if failed and dist.get_backend() == "nccl":
                # Destroying would wait for a collective that is stuck, and torch has no public way to abort all.
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()

    def explain_timeout(self, error: Exception) -> Exception:
        """Returns a RunError in place of torch's error for a rank that is late or gone, and any other as it is."""
        text = str(error) if self.size > 1 and isinstance(error, RuntimeError) else ""
        limit = f"hardware.timeout={self._timeout_seconds:g} seconds"
        if re.search(_TIMED_OUT, text):
            return RunError(
                f"Rank {self.rank} waited for the others longer than {limit}. "
                "One of them hangs; or, if it only needs longer (to prepare data, say), raise hardware.timeout."
            )
        if re.search(_CUT_OFF, text):
            return RunError(f"Rank {self.rank} lost another rank, which has died or has given up after {limit}.")
        return error

    def first_error(self, message: str) -> tuple[int, str]:
        """Returns the rank that failed first, and its message. The errors of the others only follow from it."""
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
        """Begins `maximum` in the background, and returns a function that waits for its result.

        A rank that does not need the result need not call it: gloo keeps the exchange alive until it is done.
        """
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
        """Runs the block on rank 0, then on one rank of each other machine, then on the rest, to download once."""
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
    address = host, port = meeting_point()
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
