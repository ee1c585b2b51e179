"""FSDP: applies torch's `fully_shard` to any module, and lets code that does not know of it call that module."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from trainer.config.schema import Hardware
from trainer.errors import UsageError
from trainer.optim.dtypes import DTYPES
from trainer.optim.shards import is_sharded, local, own_rows
from trainer.parallel.allocator import save_memory
from trainer.parallel.blocks import Blocks, describe_blocks
from trainer.parallel.device import Device
from trainer.parallel.ema_model import Averages, EmaModel, detached_attributes
from trainer.parallel.fsdp.ema_model import ShardedEmaModel, meta_copies
from trainer.parallel.fsdp.guard import NoNumbersFromShards
from trainer.parallel.fsdp.lockstep import AllGather, Lockstep, ReduceScatter
from trainer.parallel.fsdp.sharded_init import ShardedInit
from trainer.parallel.fsdp.units import Slot, parameter_slots, self_contained, unshardable
from trainer.parallel.graph import parameters_reached_by
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy, check_right_on_shards
from trainer.torch_internals import is_view

_LARGE_BYTES = 2**26  # of weights, from which host memory counts for more than speed
_ROOT = "the weights outside the blocks"
_USED_OUTSIDE_FORWARD = (
    "A sharded block's weights are whole only inside that block's own forward, and they are used elsewhere. "
    "Call the block itself, or leave it out of hardware.shard_modules."
)


class _Root(nn.Module):
    """FSDP's outermost unit. While it makes a call, all parameters outside the blocks are whole."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[..., Any], *inputs: Any) -> Any:
        return call(*inputs)


class FSDP(Strategy):
    """Each of `shards` ranks holds some rows of every parameter, and a block is all-gathered only while it runs.

    All ranks make every pass together, and its gradients are reduce-scattered at once. A block that shares a parameter
    with another part is gathered with the root, for the whole of a call. What FSDP cannot take stays replicated.
    """

    uses_blocks = True
    allows_overlap = False  # they would fall between FSDP's collectives, at another point on each rank

    def __init__(self, ranks: Ranks, device: Device, hardware: Hardware, shards: int) -> None:
        super().__init__(ranks, device, hardware)
        self.shards = shards
        self._has_sharded_init = False  # else rank 0's first weights are broadcast
        self._slots: dict[nn.Module, dict[Tensor, Slot]] = {}  # by unit
        self._gathered: dict[Tensor, Tensor] = {}  # FSDP's whole parameter for each sharded one
        self._trained_by: dict[str, list[Tensor]] = {}  # by phase
        self._updated_phases: set[str] = set()
        self._in_forward = False

    # Building

    def build_model(self, build: Callable[[], nn.Module], supports_sharded_init: bool) -> nn.Module:
        if supports_sharded_init:
            with (init := ShardedInit(self.ranks.rank % self.shards, self.shards)).building():
                model = build()
            if not init.was_read:
                self._has_sharded_init = True
                return model
            self.notes.append("this model reads its weights as it is built, so each rank builds all of it on the host")
        return build()

    def adopt(self, given: dict[str, Any]) -> dict[str, Any]:
        """Copies, as torch cannot make a sharded module whole again."""
        modules = nn.ModuleList(part for part in given.values() if isinstance(part, nn.Module))
        return copy.deepcopy(given, detached_attributes(modules))

    def distribute(
        self, module: nn.Module, blocks: Blocks, keep_replicated: Iterable[Tensor], ema_of: nn.Module | None
    ) -> None:
        if sum(p.nbytes for p in module.parameters()) > _LARGE_BYTES:
            save_memory(True)
        device, grad_dtype = self.device.torch, self.hardware.grad_dtype
        self._meta_copies = {} if ema_of is None else meta_copies(ema_of)
        self._lockstep, self._mesh = Lockstep(self.ranks), self.ranks.mesh(device, self.shards)
        self._root: Any = _Root(module)
        self._blocks = self_contained(module, blocks)
        for buffer in module.buffers():
            buffer.data = buffer.to(device)
        replicated = set(keep_replicated)  # FSDP could not swap them for their shards
        policy = MixedPrecisionPolicy(reduce_dtype=DTYPES[grad_dtype] if grad_dtype else None)
        for name, unit in [*self._blocks.items(), (_ROOT, self._root)]:
            parameters = [p for p in unit.parameters() if not is_sharded(p)]
            replicated |= unshardable(parameters)
            for p in parameters:
                p.data = p.to(device).contiguous()
            self.ranks.broadcast_tensors([] if self._has_sharded_init else parameters)
            self._shard(name, unit, policy, replicated)
            for p in set(parameters) - replicated:  # a reference that user code has kept must fail, not go stale
                p.data = p.new_empty(0)
        # By default FSDP prefetches in the order of earlier calls, which differs between ranks after `inference`.
        units: list[Any] = [*self._blocks.values(), self._root]
        for before, unit in zip([units[0], *units], units, strict=False):
            unit.set_modules_to_backward_prefetch([before])
        self._end_of_forward = self._lockstep.step("end a forward pass")
        self._end_of_passes = self._lockstep.step("end its passes")
        self.notes.append(
            f"sharded over {self.shards} ranks, and gathered one at a time: {describe_blocks(self._blocks)}"
            if self._blocks
            else "the model is sharded, but gathered whole for each pass. Name its parts in hardware.shard_modules"
        )

    def _shard(self, name: str, unit: Any, policy: MixedPrecisionPolicy, replicated: set[Tensor]) -> None:
        slots = [slot for slot, p in parameter_slots(unit) if not (is_sharded(p) or p in replicated)]
        after_forward = torch.compiler.disable(lambda _, __, output: self._after_forward(name, unit, output))
        unit.register_forward_hook(after_forward)
        fully_shard(unit, mesh=self._mesh, mp_policy=policy, ignored_params=replicated)  # type: ignore[arg-type]
        self._slots[unit] = {getattr(*slot): slot for slot in slots}
        unit.set_force_sum_reduction_for_comms(True)  # gloo cannot average
        unit.set_custom_all_gather(AllGather(self._lockstep, f"gather {name}"))
        unit.set_custom_reduce_scatter(ReduceScatter(self._lockstep, f"reduce the gradients of {name}"))

        def gather(is_wanted_here: bool) -> None:
            unit.reshard()  # a call that raised an error may have left it whole on this rank alone
            unit.unshard()
            if not is_wanted_here:
                unit.reshard()

        ask = self._lockstep.service(gather)
        if unit is not self._root:
            before_forward = torch.compiler.disable(lambda *_: ask() if self._lockstep.in_inference else None)
            unit.register_forward_pre_hook(before_forward, prepend=True)

    def add_phase(self, phase: str, module: nn.Module) -> None:
        super().add_phase(phase, module)
        self._trained_by[phase] = [p for p in module.parameters() if p.requires_grad]

    def check_can_retry(self) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise UsageError(
                f"torch {torch.__version__} cannot take up a sharded update again after running out of memory. "
                "Upgrade it to 2.14, or give train.batch_size a number."
            )

    def prepare_optimizer(self, optimizer: Optimizer, label: str) -> None:
        check_right_on_shards(optimizer, label, self.hardware)

    def ema_model(self, model: nn.Module, ema: Averages) -> EmaModel:
        return ShardedEmaModel(model, ema, self._meta_copies, self._blocks, self._lockstep)

    # One update

    def begin(self, phase: str) -> None:
        super().begin(phase)
        self._phase, self._trained = phase, self._trained_by[phase]
        self._replicated = [p for p in self._trained if not is_sharded(p)]
        self._reached: set[Tensor] = set()  # by any pass of this update, on any rank
        self._counted: set[Tensor] = set()  # by one that had targets

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        self._in_forward = True
        try:
            with _explaining_mixed_tensors():
                return self._root(self._module, *inputs)
        finally:
            self._in_forward = False

    def _after_forward(self, name: str, unit: nn.Module, output: Any) -> Any:
        """Runs after each call of a unit, while its parameters are still whole."""
        if self._in_forward and self._phase not in self._updated_phases:  # a layer may initialise itself from its input
            self._write_back(unit)
        if self._in_forward:
            self._copy_requires_grad(unit)
        if not torch.is_grad_enabled():
            return output
        self._gathered |= {p: getattr(*slot) for p, slot in self._slots[unit].items()}

        def refuse_early_backward(_: Tensor) -> None:
            if self._in_forward or self._lockstep.in_inference:
                raise UsageError(
                    f"Your code takes a gradient through {name} itself, as for a gradient penalty, and a sharded "
                    "block allows no such pass. Leave it out of hardware.shard_modules."
                )

        def guarded(value: Any) -> Any:
            if isinstance(value, Tensor) and value.requires_grad:
                # FSDP's hook on a view is lost if the next layer works in place.
                value = value.clone() if is_view(value) else value
                value.register_hook(refuse_early_backward)
            return value

        if unit is self._root:
            return output
        return type(output)(map(guarded, output)) if type(output) in (tuple, list) else guarded(output)

    @torch.no_grad()
    def _write_back(self, unit: nn.Module) -> None:
        """Copies what was done to a unit's whole parameters into their shards."""
        for p, slot in self._slots[unit].items():
            if not is_sharded(whole := getattr(*slot)):
                local(p).copy_(whole[own_rows(p)])

    def _copy_requires_grad(self, unit: nn.Module) -> None:
        """FSDP would undo in silence what user code has set on a whole parameter. On the shard, the engine sees it."""
        for p, slot in self._slots[unit].items():
            if (flag := getattr(*slot).requires_grad) != p.requires_grad:
                p.requires_grad = flag

    def can_backward(self, loss: Tensor) -> bool:
        return loss.requires_grad  # the other ranks' backward passes need this one's collectives

    def backward(self, loss: Tensor, weight: float) -> None:
        self._agree_on_gradients(parameters_reached_by(loss), has_targets=bool(weight))
        if not loss.requires_grad:
            self._root.reshard()
            return
        kept = {} if weight else {p: p.grad for p in self._replicated}  # from the NaN that weight zero allows
        for p in kept:
            p.grad = None
        self._lockstep.zeroes_gradients = not weight
        # A backward pass that starts from a tensor would leave `forbid_partial_reads`, and users' hooks with it.
        torch.autograd.backward([get_gradient_edge(loss)], [torch.full_like(loss, weight)])
        for p, grad in kept.items():
            p.grad = grad

    def _agree_on_gradients(self, reached: set[Tensor], has_targets: bool) -> None:
        """FSDP sends only the gradients that a rank has. So a parameter that only others have used gets zeros."""
        if any(map(is_sharded, reached)):
            raise UsageError(_USED_OUTSIDE_FORWARD)
        self._end_of_forward()
        whole = [self._gathered.get(p, p) for p in self._trained]
        # 0: no rank has used it; 1: only in a pass without targets; 2: in one with.
        uses = self._lockstep.all_reduce_max([(1 + has_targets) * (p in reached) for p in whole])
        for p, gathered, use in zip(self._trained, whole, uses, strict=True):
            if use and gathered is not p and gathered not in reached:
                gathered.grad = torch.zeros(p.shape, dtype=p.dtype, device=p.device)
            if use:
                (self._counted if use == 2 else self._reached).add(p)

    def finish(self) -> None:
        for p in self._reached - self._counted:
            p.grad = None
        self._updated_phases.add(self._phase)
        if self._replicated:
            has_gradient = self._lockstep.all_reduce_max([p.grad is not None for p in self._replicated])
            for p, is_used in zip(self._replicated, has_gradient, strict=True):
                if is_used:
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad / self.ranks.world_size
                    dist.all_reduce(p.grad)

    def any_rank_failed(self, failed_here: bool) -> bool:
        if not self._lockstep.has_failed:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._end_of_passes(failed_here)
        has_failed, self._lockstep.has_failed = bool(self._lockstep.has_failed), False
        if has_failed:
            self._root.reset_iter_state()
            for gathered in self._gathered.values():
                gathered.grad = None
        return has_failed

    # The parameters, between updates

    @torch.no_grad()
    def local_shards(self, tensors: list[Tensor]) -> list[Tensor]:
        return [local(tensor) for tensor in tensors]

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        def squared_norm(part: list[Tensor]) -> Tensor:
            return (
                Strategy.norm(self, self.local_shards(part)).square()
                if part
                else torch.zeros((), device=self.device.torch)
            )

        of_shards = squared_norm([tensor for tensor in tensors if is_sharded(tensor)])
        dist.all_reduce(of_shards, group=self._mesh.get_group("shards"))
        return (of_shards + squared_norm([tensor for tensor in tensors if not is_sharded(tensor)])).sqrt()

    def sum_over_shards(self, tensors: list[Tensor], of: Callable[[Tensor], Tensor]) -> Tensor:
        own = super().sum_over_shards(self.local_shards(tensors), of)  # (tensors, ...)
        summed = torch.stack(self.ranks.all_gather(own)[: self.shards]).sum(0)
        return torch.stack([summed[i] if is_sharded(tensor) else own[i] for i, tensor in enumerate(tensors)])

    @torch.no_grad()
    def sync_replicas(self, parameters: Iterable[Tensor]) -> None:
        for p in parameters:
            if not is_sharded(p):
                self.ranks.broadcast_tensors([p])
            elif self._mesh.ndim > 1 and local(p).numel():
                dist.broadcast(local(p), group=self._mesh.get_group("replicas"), group_src=0)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        self._lockstep.in_inference = True
        with torch.no_grad():
            self._root(lambda: None)  # FSDP leaves its outermost unit whole after a call
        try:
            with _explaining_mixed_tensors():
                yield
        finally:
            self._lockstep.serve_the_others()
            self._write_back(self._root)  # a hook may have changed weights
            self._copy_requires_grad(self._root)
            self._root.reshard()
            self._lockstep.in_inference = False

    def forbid_partial_reads(self) -> contextlib.AbstractContextManager[Any]:
        return NoNumbersFromShards()

    def new_checkpoint_group(self) -> Any:
        return self.ranks.new_cpu_group()


@contextlib.contextmanager
def _explaining_mixed_tensors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            error.add_note(_USED_OUTSIDE_FORWARD)
        raise
