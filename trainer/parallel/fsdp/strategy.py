"""FSDP: applies torch's `fully_shard` to any module, and lets code that does not know of it call that module."""

import contextlib
import copy
import functools
import itertools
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
from trainer.parallel.fsdp.collectives import AllGather, ReduceScatter
from trainer.parallel.fsdp.ema_model import ShardedEmaModel, meta_copies
from trainer.parallel.fsdp.guard import NoNumbersFromShards
from trainer.parallel.fsdp.precision import can_narrow, used_in_fp32
from trainer.parallel.fsdp.requests import Requests
from trainer.parallel.fsdp.sharded_init import ShardedInit, complete_rows
from trainer.parallel.fsdp.units import Slot, parameter_slots, self_contained, unshardable, whole_parameters
from trainer.parallel.graph import parameters_reached_by
from trainer.parallel.lockstep import Lockstep
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy, check_right_on_shards
from trainer.torch_internals import hide_sharding, is_view

_LARGE_BYTES = 2**26  # of weights, from which host memory counts for more than speed
_ROOT = "the weights outside the blocks"
_SAME_BLOCKS = (
    "In training, all ranks must run the same sharded blocks in the same order. "
    "Leave those that depend on the data or on chance out of hardware.shard_modules."
)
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
    Under autocast a block is gathered in 16 bits, and the few weights that it uses in fp32 stay replicated too.
    """

    uses_blocks = True
    allows_overlap = False  # they would fall between FSDP's collectives, at another point on each rank

    def __init__(self, ranks: Ranks, device: Device, hardware: Hardware, shards: int) -> None:
        super().__init__(ranks, device, hardware)
        self.shards = shards
        self._has_sharded_init = False  # else rank 0's initial weights are broadcast
        self._slots: dict[nn.Module, dict[Tensor, Slot]] = {}  # by unit
        self._gathered: dict[Tensor, Tensor] = {}  # FSDP's whole parameter for each sharded one
        self._trained_by: dict[str, list[Tensor]] = {}  # by phase
        self._updated_phases: set[str] = set()
        self._in_forward = self._in_inference = False
        self._zeroes_gradients = False  # this rank's gradients count for nothing, and may be NaN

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
        self,
        module: nn.Module,
        blocks: Blocks,
        keep_replicated: Iterable[Tensor],
        ema_of: nn.Module | None,
        trial_passes: Iterable[Callable[[], Any]],
    ) -> None:
        if sum(p.nbytes for p in module.parameters()) > _LARGE_BYTES:
            save_memory(True)
        device, self.blocks = self.device.torch, self_contained(module, blocks)
        is_mixed = self.needs_autocast = self.device.precision != "fp32" and bool(self.blocks)
        wide = used_in_fp32(module, trial_passes, self.device) if is_mixed else set()
        wide = self._as_on_rank_zero(wide, list(module.parameters()))
        self._meta_copies = {} if ema_of is None else meta_copies(ema_of)
        self._lockstep = Lockstep(self.ranks, _SAME_BLOCKS, values=len(list(module.parameters())))
        self._requests, self._mesh = Requests(self.ranks), self.ranks.mesh(device, self.shards)
        self._root: Any = _Root(module)
        for buffer in module.buffers():
            buffer.data = buffer.to(device)
        replicated = set(keep_replicated)  # FSDP could not swap them for their shards
        for name, unit in [*self.blocks.items(), (_ROOT, self._root)]:
            parameters = [p for p in unit.parameters() if not is_sharded(p)]
            # The root stays in fp32: it has the embeddings, and is what hooks read and change.
            is_narrow = is_mixed and unit is not self._root and can_narrow(parameters, wide)
            replicated |= unshardable(parameters) | (wide.intersection(parameters) if is_narrow else set())
            for p in parameters:
                p.data = p.to(device).contiguous()
            self.ranks.broadcast_tensors([] if self._has_sharded_init else parameters)
            for p in parameters if self._has_sharded_init and is_narrow else ():
                if p in wide and p.ndim > 1:  # each rank has built only its own rows of it
                    p.data = complete_rows(p.data, self._mesh.get_group("shards"))
            self._shard(name, unit, is_narrow, replicated)
            for p in set(parameters) - replicated:  # a reference that user code has kept must fail, not go stale
                p.data = p.new_empty(0)
        for part in filter(lambda part: hasattr(part, "generate"), module.modules()):
            hide_sharding(part)  # in `inference` each rank may make any calls
        # By default FSDP prefetches in the order of earlier calls, which differs between ranks after `inference`.
        units: list[Any] = [*self.blocks.values(), self._root]
        for before, unit in zip([units[0], *units], units, strict=False):
            unit.set_modules_to_backward_prefetch([before])
        self._end_of_forward = self._lockstep.new_step("end a forward pass")
        self._end_of_passes = self._lockstep.new_step("end its passes")
        self.notes.append(
            f"sharded over {self.shards} ranks, and gathered one at a time: {describe_blocks(self.blocks)}"
            if self.blocks
            else "the model is sharded, but gathered whole for each pass. Name its parts in hardware.shard_modules"
        )

    def _as_on_rank_zero(self, chosen: set[Tensor], parameters: list[Any]) -> set[Tensor]:
        return set(itertools.compress(parameters, self.ranks.broadcast([p in chosen for p in parameters])))

    def _shard(self, name: str, unit: Any, is_narrow: bool, replicated: set[Tensor]) -> None:
        slots = [slot for slot, p in parameter_slots(unit) if not (is_sharded(p) or p in replicated)]
        reduce_dtype = self.hardware.grad_dtype or ("fp32" if is_narrow else None)
        policy = MixedPrecisionPolicy(
            param_dtype=DTYPES[self.device.precision] if is_narrow else None,
            reduce_dtype=DTYPES[reduce_dtype] if reduce_dtype else None,
            cast_forward_inputs=False,
        )
        after_forward = torch.compiler.disable(lambda _, __, output: self._after_forward(name, unit, output))
        unit.register_forward_hook(after_forward)
        fully_shard(unit, mesh=self._mesh, mp_policy=policy, ignored_params=replicated)  # type: ignore[arg-type]
        self._slots[unit] = {getattr(*slot): slot for slot in slots}
        unit.set_force_sum_reduction_for_comms(True)  # gloo cannot average
        gathering, reducing = map(self._lockstep.new_step, (f"gather {name}", f"reduce the gradients of {name}"))
        unit.set_custom_all_gather(AllGather(lambda _: None if self._in_inference else self._lockstep.reach(gathering)))
        unit.set_custom_reduce_scatter(ReduceScatter(functools.partial(self._before_reducing, reducing)))
        if unit is not self._root:
            self._serve_in_inference(unit, {slot: getattr(*slot) for slot in slots} if is_narrow else {})

    def _before_reducing(self, step: int, gradients: Tensor) -> None:
        self._lockstep.reach(step)
        if self._zeroes_gradients:
            gradients.zero_()

    def _serve_in_inference(self, unit: Any, narrowed: dict[Slot, Tensor]) -> None:
        """Outside autocast, as in a hook, the `narrowed` parameters are gathered once more, as they are."""

        def gather(is_wanted_here: bool) -> None:
            unit.reshard()  # a call that raised an error may have left it whole on this rank alone
            unit.unshard()
            if not is_wanted_here:
                unit.reshard()

        def gather_exactly(is_wanted_here: bool) -> None:
            gather(is_wanted_here)
            whole = whole_parameters(narrowed, lambda p: p)
            for (module, name), p in whole.items() if is_wanted_here else ():
                setattr(module, name, p)

        ask, ask_exactly = map(self._requests.offer, (gather, gather_exactly))

        def before_forward(*_: Any) -> None:
            if self._in_inference:
                (ask_exactly if narrowed and not torch.is_autocast_enabled(self.device.torch.type) else ask)()

        unit.register_forward_pre_hook(torch.compiler.disable(before_forward), prepend=True)

    def add_phase(self, phase: str, module: nn.Module) -> None:
        super().add_phase(phase, module)
        self._trained_by[phase] = [p for p in module.parameters() if p.requires_grad]

    def check_can_retry(self) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise UsageError(
                f"torch {torch.__version__} cannot take up a sharded update again after a failure. Upgrade it to "
                "2.14, or give train.batch_size a number and set hardware.compile=false."
            )

    def prepare_optimizer(self, optimizer: Optimizer, label: str) -> None:
        check_right_on_shards(optimizer, label, self.hardware)

    def ema_model(self, model: nn.Module, ema: Averages) -> EmaModel:
        return ShardedEmaModel(model, ema, self._meta_copies, self.blocks, self._requests)

    # One update

    def begin(self, phase: str, may_be_redone: bool) -> None:
        super().begin(phase, may_be_redone)
        self._lockstep.begin(phase, always_agrees=may_be_redone)
        self._may_defer = self._mesh.ndim > 1 and not may_be_redone
        self._has_deferred = False  # gradients that have been summed over the shards wait for the other replicas'
        self._phase, self._trained = phase, self._trained_by[phase]
        self._replicated = [p for p in self._trained if not is_sharded(p)]
        self._reached: set[Tensor] = set()  # by any pass of this update, on any rank
        self._counted: set[Tensor] = set()  # by one that had targets

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        self._in_forward, self._is_last = True, is_last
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
            if self._in_forward or self._in_inference:
                raise UsageError(
                    f"Your code takes a gradient through the module '{name}', as for a gradient penalty, and a sharded "
                    "block allows no such pass. List other blocks in hardware.shard_modules, or none with []."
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
                shard, rows = local(p), whole[own_rows(p)]
                shard.copy_(torch.where(rows == shard.to(rows.dtype), shard, rows))  # rounding alone is no change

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
        self._zeroes_gradients = not weight
        # A backward pass that starts from a tensor would leave `forbid_partial_reads`, and users' hooks with it.
        torch.autograd.backward([get_gradient_edge(loss)], [torch.full_like(loss, weight)])
        for p, grad in kept.items():
            p.grad = grad

    def _agree_on_gradients(self, reached: set[Tensor], has_targets: bool) -> None:
        """FSDP sends only the gradients that a rank has. So a parameter that only others have used gets zeros."""
        if any(map(is_sharded, reached)):
            raise UsageError(_USED_OUTSIDE_FORWARD)
        whole = [self._gathered.get(p, p) for p in self._trained]
        # 0: no rank has used it; 1: only in a pass without targets; 2: in one with.
        uses = [(1 + has_targets) * (p in reached) for p in whole]
        if all(use == 2 for use in uses):  # so no other rank's can be higher
            self._lockstep.tell(self._end_of_forward, uses)
        else:
            uses = self._lockstep.meet(self._end_of_forward, uses)
        for p, gathered, use in zip(self._trained, whole, uses, strict=True):
            if (use or self._has_deferred) and gathered is not p and gathered not in reached:
                gathered.grad = torch.zeros(p.shape, dtype=gathered.dtype, device=p.device)
            if use:
                (self._counted if use == 2 else self._reached).add(p)
        if self._may_defer:
            # FSDP adds up what it defers in one tensor a block, so from then on each pass must send every gradient.
            is_complete = self._has_deferred or all(p in self._counted for p in self._trained if is_sharded(p))
            self._has_deferred = is_complete and not self._is_last
            self._root.set_requires_all_reduce(not self._has_deferred)

    def working_parameters(self) -> Iterable[Tensor]:
        return self._gathered.values()

    def finish(self) -> None:
        assert not self._has_deferred
        for p in self._reached - self._counted:
            p.grad = None
        self._updated_phases.add(self._phase)
        if self._replicated:
            has_gradient = self._lockstep.meet(self._end_of_passes, [p.grad is not None for p in self._replicated])
            used = list(itertools.compress(self._replicated, has_gradient))
            for p in used:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            self.ranks.average_tensors([p.grad for p in used if p.grad is not None])

    def any_rank_failed(self, failed_here: bool) -> bool:
        if not self._lockstep.has_failed:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._lockstep.meet(self._end_of_passes, failed=failed_here)
        has_failed, self._lockstep.has_failed = bool(self._lockstep.has_failed), False
        if has_failed:
            self.check_can_retry()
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
    def inference(self, is_repeated: bool = False) -> Iterator[None]:
        self._in_inference = True
        self._requests.begin(is_repeated)
        with torch.no_grad():
            self._root(lambda: None)  # FSDP leaves its outermost unit whole after a call
        try:
            with _explaining_mixed_tensors():
                yield
        finally:
            self._requests.finish()
            self._write_back(self._root)  # a hook may have changed weights
            self._copy_requires_grad(self._root)
            self._root.reshard()
            self._in_inference = False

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
