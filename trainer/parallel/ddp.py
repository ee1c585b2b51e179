"""DDP: every rank holds the whole model, and torch's DistributedDataParallel averages the gradients."""

import contextlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainer.config.schema import Hardware
from trainer.optim.dtypes import DTYPES
from trainer.parallel.batchnorm import has_synchronised_layers
from trainer.parallel.device import Device
from trainer.parallel.graph import parameters_reached_by
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy


@dataclass
class _Wrapper:
    """One phase's DistributedDataParallel."""

    ddp: DistributedDataParallel
    parameters: list[Tensor]
    overlaps: bool | None  # whether the all-reduce runs during the last backward pass. None until one update has shown


class DDP(Strategy):
    """The ranks all-reduce once an update, during the last backward pass if they can."""

    def __init__(self, ranks: Ranks, device: Device, hardware: Hardware) -> None:
        super().__init__(ranks, device, hardware)
        self._wrappers: dict[str, _Wrapper] = {}
        self._is_unfinished = False

    def add_phase(self, phase: str, module: nn.Module) -> None:
        anchored = _Anchored(module, self.device.torch)
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        ddp = DistributedDataParallel(
            anchored,
            # Also keeps DDP from regrouping its buckets after one update: a resumed run would add in another order.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            # The loop broadcasts the buffers itself, once an update.
            **{"forward_sync_buffers" if renamed else "broadcast_buffers": False},  # type: ignore[arg-type]
        )
        if self.hardware.grad_dtype is not None:
            ddp.register_comm_hook(DTYPES[self.hardware.grad_dtype], _all_reduce_in)
        trained: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        self._wrappers[phase] = _Wrapper(ddp, trained, False if has_synchronised_layers(module) else None)

    def prepare_optimizer(self, optimizer: Optimizer, label: str) -> None:
        if hasattr(optimizer, "share_work"):
            optimizer.share_work()

    def begin(self, phase: str, may_be_redone: bool) -> None:
        self.discard()
        self._wrapper, self._is_unfinished = self._wrappers[phase], True
        self._in_graph: set[Tensor] = set()
        self._will_reduce, self._has_reduced, self._may_be_redone = False, False, may_be_redone
        # For a parameter without a gradient here, DDP would wait for the GPU to learn whether another rank has one.
        self._wrapper.ddp.module.spare.backward()

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        self._will_reduce = is_last and bool(self._wrapper.overlaps) and not self._may_be_redone
        with contextlib.nullcontext() if self._will_reduce else self._wrapper.ddp.no_sync():
            return self._wrapper.ddp(*inputs)

    def can_backward(self, loss: Tensor) -> bool:
        return self._wrapper.ddp.module.had_graph  # the model's own collectives need this rank too

    def backward(self, loss: Tensor, weight: float) -> None:
        if weight and self._wrapper.overlaps is None:
            self._in_graph |= parameters_reached_by(loss)
        with contextlib.ExitStack() as hooks:
            for p in () if weight else filter(lambda p: p.requires_grad, self._wrapper.parameters):
                hooks.enter_context(get_gradient_edge(p).node.register_prehook(lambda _: (None,)))
            loss.backward(torch.full_like(loss, weight))
        self._has_reduced = self._will_reduce

    def working_parameters(self) -> Iterable[Tensor]:
        return [wrapper.ddp.module.anchor for wrapper in self._wrappers.values()]

    def finish(self) -> None:
        wrapper = self._wrapper
        if wrapper.overlaps is None:
            # Reentrant checkpointing hides parameters from the graph. DDP would send their buckets too early.
            hides = any(p.grad is not None and p not in self._in_graph for p in wrapper.parameters)
            is_known, any_hides = self.ranks.all_reduce_max([bool(self._in_graph), hides])
            wrapper.overlaps = not any_hides if is_known else None
        self._all_reduce()

    def discard(self) -> None:
        """DDP remembers which parameters had gradients until it has all-reduced them."""
        if self._is_unfinished:
            for p in self._wrapper.parameters:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            self._all_reduce()

    def _all_reduce(self) -> None:
        ddp, self._is_unfinished = self._wrapper.ddp, False
        if not self._has_reduced:
            ddp()[0].backward()
        ddp.module.anchor.grad = ddp.module.spare.grad = None


class _Anchored(nn.Module):
    """Adds two parameters that stay zero.

    `anchor` is added to the loss, and makes a pass by itself if there are no inputs. That is how the all-reduce is
    started after the passes. `spare` is in no loss: DDP advises
    against `find_unused_parameters`, which is not the user's to turn off, whenever it finds none.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module = module
        self.anchor, self.spare = (nn.Parameter(torch.zeros((), device=device)) for _ in range(2))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        loss, *rest = self.module(*inputs) if inputs else [0.0]
        self.had_graph = isinstance(loss, Tensor) and loss.grad_fn is not None
        return loss + self.anchor, *rest


def _all_reduce_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """As torch's compression hooks, which refuse bf16 on a CPU."""
    gradients = bucket.buffer()
    summing = dist.all_reduce((gradients / dist.get_world_size()).to(dtype), async_op=True)
    return summing.get_future().then(lambda summed: gradients.copy_(summed.value()[0]))
