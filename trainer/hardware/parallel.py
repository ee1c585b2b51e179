"""How a module's passes are run: by one process, or by every rank inside torch's DistributedDataParallel."""

import contextlib
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.config.schema import Hardware
from trainer.hardware.ranks import Ranks
from trainer.optim.dtypes import DTYPES


class Parallel:
    """The interface of every way to share out an update, and its implementation for one process.

    An update is any number of `forward` and `backward` calls, which may differ between ranks, and then one `finish`.
    After that, every rank holds the mean of all ranks' gradients.
    """

    is_in_lockstep = False  # whether all ranks must make the same number of passes after all

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self._module, self._ranks = module, ranks

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        """Calls the module, which returns its loss first. `is_last` marks this rank's last micro-batch."""
        return self._module(*inputs)

    def backward(self, loss: Tensor, weight: float) -> None:
        """Adds the gradient of `weight × loss`. A loss of weight zero may be NaN."""
        if weight and loss.requires_grad:
            (loss * weight).backward()  # given a gradient, `backward` would import sympy: half a second

    def finish(self) -> None:
        """Completes the exchange of the gradients."""

    def start_sums(self, values: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Starts adding up numbers or one-element tensors over the ranks. The result gives the sums when called."""
        if self._ranks.size == 1:
            return lambda: values
        zero = torch.zeros((), device=next(self._module.parameters()).device)
        wait = self._ranks.start_sum(torch.stack([zero + value for value in values]).float())
        return lambda: wait().unbind()

    def has_failed_anywhere(self, failed_here: bool) -> bool:
        """Asked before `finish`, if no pass was marked as the last. If so, the passes can be made anew."""
        return bool(self._ranks.maximum([failed_here])[0])


class Replicated(Parallel):
    """Every rank holds the whole module. It trains the parameters that require gradients when it is made."""

    def __init__(self, module: nn.Module, hardware: Hardware, ranks: Ranks) -> None:
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        super().__init__(_Anchored(module, self._parameters[0].device), ranks)
        _use_up_ddps_advice(self._parameters[0].device)
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        self._ddp = DistributedDataParallel(
            self._module,
            # Also keeps DDP from regrouping its buckets after one update: a resumed run would add in another order.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            # Ranks make different numbers of passes, so the update shares the buffers out itself.
            **{"forward_sync_buffers" if renamed else "broadcast_buffers": False},  # type: ignore[arg-type]
        )
        if hardware.grad_dtype is not None:
            self._ddp.register_comm_hook(DTYPES[hardware.grad_dtype], _average_in)
        self._syncs_batchnorm = hardware.sync_batchnorm
        # Whether the exchange runs during the last backward pass. None until one update has shown that it can.
        self._overlaps: bool | None = False if hardware.sync_batchnorm else None
        self._in_graph: set[Tensor] = set()
        self._is_armed = self._is_exchanged = False

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        self._is_armed = is_last and bool(self._overlaps)
        with contextlib.nullcontext() if self._is_armed else self._ddp.no_sync():
            return self._ddp(*inputs)

    def backward(self, loss: Tensor, weight: float) -> None:
        if weight or self._syncs_batchnorm:  # BatchNorm's exchange needs every rank
            if self._overlaps is None:
                self._in_graph |= leaves(loss)
            (loss * weight).backward()
            self._is_exchanged = self._is_armed

    def finish(self) -> None:
        if self._overlaps is None and self._in_graph:
            # Reentrant checkpointing hides parameters from the graph. DDP would send their buckets too early.
            self._overlaps = all(p.grad is None or p in self._in_graph for p in self._parameters)
        if not self._is_exchanged:
            self._ddp()[0].backward()
        self._is_exchanged, self._module.anchor.grad = False, None


class _Anchored(nn.Module):
    """Adds a parameter that stays zero to the loss. Called without inputs, it makes a pass of that parameter alone.

    So a rank with no samples, or with nothing to count, still has a backward pass with which to join the exchange.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.anchor = module, nn.Parameter(torch.zeros((), device=device))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        loss, *rest = self.module(*inputs) if inputs else [0.0]
        return loss + self.anchor, *rest


def _use_up_ddps_advice(device: torch.device) -> None:
    """Once a process, DDP's C++ side advises against find_unused_parameters. It is not the user's to turn off."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        DistributedDataParallel(_Anchored(nn.Identity(), device), find_unused_parameters=True, init_sync=False)()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _average_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """As torch's compression hooks, which refuse bf16 on a CPU."""
    gradients = bucket.buffer()
    summing = dist.all_reduce((gradients / dist.get_world_size()).to(dtype), async_op=True)
    return summing.get_future().then(lambda summed: gradients.copy_(summed.value()[0]))


def leaves(loss: Tensor) -> set[Tensor]:
    """The parameters that the graph of `loss` leads to."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
