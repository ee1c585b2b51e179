"""Applies torch's `fully_shard` to any module, and lets code that does not know of it call that module."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from trainer.config.schema import Hardware
from trainer.errors import UsageError
from trainer.hardware.blocks import Blocks
from trainer.hardware.layout import Layout
from trainer.hardware.parallel import Parallel
from trainer.hardware.ranks import Ranks
from trainer.hardware.sharding.lockstep import Gather, Lockstep, Reduce
from trainer.hardware.sharding.parallel import Sharded
from trainer.hardware.sharding.partial_numbers import refusing_partial_numbers
from trainer.optim.dtypes import DTYPES
from trainer.optim.shards import is_sharded, local, row_bounds

Place = tuple[nn.Module, str]  # of a parameter: its module, and its name there
_REST = "the weights outside the blocks"


class _Root(nn.Module):
    """FSDP's outermost unit. While it makes a call, all parameters outside the blocks are whole."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[..., Any], *inputs: Any) -> Any:
        return call(*inputs)


class ShardedLayout(Layout):
    """Each rank of a shard group holds some rows of every parameter, and a block is gathered only while it runs.

    A block that shares a parameter with another part is gathered with the rest, for the whole of a call.
    What FSDP cannot take stays `replicated`: a scalar, a dtype unlike its neighbours', and those that are `kept_whole`.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Blocks,
        kept_whole: Iterable[Tensor],
        hardware: Hardware,
        ranks: Ranks,
        shards: int,
        device: torch.device,
        has_own_rows: bool,
    ) -> None:
        """With `has_own_rows`, each rank has made its part of the first weights. Otherwise rank 0's are taken."""
        super().__init__(ranks)
        self.shards, self.lockstep, self._mesh = shards, Lockstep(ranks), ranks.mesh(device, shards)
        self.root: Any = _Root(module)
        self.blocks = _self_contained(module, blocks)
        self.replicated = set(kept_whole)
        self.gathered: dict[Tensor, Tensor] = {}  # FSDP's whole parameter for each sharded one
        self.keeps_changes = False  # whether what a forward pass does to the parameters reaches the shards
        self._is_in_forward = False
        self._places: dict[nn.Module, dict[Tensor, Place]] = {}

        for buffer in module.buffers():
            buffer.data = buffer.to(device)
        policy = MixedPrecisionPolicy(reduce_dtype=DTYPES[hardware.grad_dtype] if hardware.grad_dtype else None)
        for name, unit in [*self.blocks.items(), (_REST, self.root)]:
            parameters = [p for p in unit.parameters() if not is_sharded(p)]
            self.replicated |= _unshardable(parameters)
            for p in parameters:
                p.data = p.to(device).contiguous()
            ranks.copy_from_first([] if has_own_rows else parameters)
            self._shard(name, unit, policy)
            for p in set(parameters) - self.replicated:  # a reference that user code has kept must fail, not go stale
                p.data = p.new_empty(0)
        # By default FSDP prefetches in the order of earlier calls, which differs between ranks after `reading`.
        units: list[Any] = [*self.blocks.values(), self.root]
        for before, unit in zip([units[0], *units], units, strict=False):
            unit.set_modules_to_backward_prefetch([before])

    def _shard(self, name: str, unit: Any, policy: MixedPrecisionPolicy) -> None:
        places = [place for place, p in parameter_places(unit) if not (is_sharded(p) or p in self.replicated)]
        unit.register_forward_hook(torch.compiler.disable(lambda _, __, output: self._after(name, unit, output)))
        fully_shard(unit, mesh=self._mesh, mp_policy=policy, ignored_params=self.replicated)  # type: ignore[arg-type]
        self._places[unit] = {getattr(*place): place for place in places}
        unit.set_force_sum_reduction_for_comms(True)  # gloo cannot average
        unit.set_custom_all_gather(Gather(self.lockstep, f"gather {name}"))
        unit.set_custom_reduce_scatter(Reduce(self.lockstep, f"exchange the gradients of {name}"))

        def gather(is_wanted_here: bool) -> None:
            unit.reshard()  # a call that raised an error may have left it whole on this rank alone
            unit.unshard()
            if not is_wanted_here:
                unit.reshard()

        ask = self.lockstep.service(gather)
        if unit is not self.root:
            before = torch.compiler.disable(lambda *_: ask() if self.lockstep.is_read else None)
            unit.register_forward_pre_hook(before, prepend=True)

    def _after(self, name: str, unit: nn.Module, output: Any) -> Any:
        """Runs after a unit's forward pass, while its parameters are still whole."""
        if self.keeps_changes:
            self._write_back(unit)
        if not torch.is_grad_enabled():
            return output
        self.gathered |= {p: getattr(*place) for p, place in self._places[unit].items()}

        def refuse_early_backward(_: Tensor) -> None:
            if self._is_in_forward or self.lockstep.is_read:
                raise UsageError(
                    f"Your code takes a gradient through {name} itself, as for a gradient penalty, and a sharded "
                    "block allows no such pass. Leave it out of hardware.shard_modules."
                )

        def guarded(value: Any) -> Any:
            if isinstance(value, Tensor) and value.requires_grad:
                # FSDP's hook on a view is lost if the next layer works in place. torch has no public test for one.
                value = value.clone() if value._is_view() else value
                value.register_hook(refuse_early_backward)
            return value

        if unit is self.root:
            return output
        return type(output)(map(guarded, output)) if type(output) in (tuple, list) else guarded(output)

    @torch.no_grad()
    def _write_back(self, unit: nn.Module) -> None:
        index = self._mesh.get_local_rank("shards")
        for p, place in self._places[unit].items():
            if not is_sharded(whole := getattr(*place)):
                local(p).copy_(whole[slice(*row_bounds(len(whole), self.shards)[index : index + 2])])

    def call(self, module: nn.Module, *inputs: Any) -> Any:
        """A forward pass of training."""
        self._is_in_forward = True
        try:
            with _explaining_mixed_tensors():
                return self.root(module, *inputs)
        finally:
            self._is_in_forward = False

    def parallel(self, module: nn.Module, hardware: Hardware) -> Parallel:
        return Sharded(module, self)

    @torch.no_grad()
    def local(self, tensors: list[Tensor]) -> list[Tensor]:
        return [local(tensor) for tensor in tensors]

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = [[t for t in tensors if is_sharded(t) == wanted] for wanted in (True, False)]
        zero = torch.zeros((), device=tensors[0].device)
        spread, whole = (Layout.norm(self, self.local(part)).square() if part else zero.clone() for part in parts)
        dist.all_reduce(spread, group=self._mesh.get_group("shards"))
        return (spread + whole).sqrt()

    def guarding(self) -> contextlib.AbstractContextManager[None]:
        return refusing_partial_numbers()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self.lockstep.is_read = True
        with torch.no_grad():
            self.root(lambda: None)  # FSDP leaves its outermost unit whole after a call
        try:
            with _explaining_mixed_tensors():
                yield
        finally:
            self.lockstep.serve_the_others()
            self._write_back(self.root)  # a hook may have changed weights
            self.root.reshard()
            self.lockstep.is_read = False

    @torch.no_grad()
    def align_replicas(self, parameters: Iterable[Tensor]) -> None:
        for p in parameters:
            if not is_sharded(p):
                self.ranks.copy_from_first([p])
            elif self._mesh.ndim > 1 and local(p).numel():
                dist.broadcast(local(p), group=self._mesh.get_group("replicas"), group_src=0)


def parameter_places(module: nn.Module) -> list[tuple[Place, Tensor]]:
    """Returns each place at which a parameter stands. A tied one has several."""
    named = ((part, part.named_parameters(recurse=False, remove_duplicate=False)) for part in module.modules())
    return [((part, name), p) for part, parameters in named for name, p in parameters]


def _self_contained(module: nn.Module, blocks: Blocks) -> Blocks:
    """The blocks whose parameters are reached only through them."""

    def names_per_parameter(part: nn.Module) -> collections.Counter[Tensor]:
        return collections.Counter(p for _, p in part.named_parameters(remove_duplicate=False))

    everywhere = names_per_parameter(module)
    uses = collections.Counter(part for _, part in module.named_modules(remove_duplicate=False))
    return {
        name: block
        for name, block in blocks.items()
        if all(everywhere[p] == count * uses[block] for p, count in names_per_parameter(block).items())
    }


def _unshardable(parameters: Sequence[Tensor]) -> set[Tensor]:
    """FSDP takes no scalars, and in one unit it trains one dtype."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for p in parameters:
        sizes[p.dtype] += p.numel() if p.requires_grad and p.is_floating_point() else 0
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return {p for p in parameters if not p.ndim or p.is_complex() or (p.requires_grad and p.dtype != usual)}


@contextlib.contextmanager
def _explaining_mixed_tensors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        error.add_note(Sharded.OUTSIDE_FORWARD)
        raise
