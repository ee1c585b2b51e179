"""How an update is distributed: parameter placement, and the forward and backward passes."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config.schema import Hardware
from trainer.errors import UsageError
from trainer.optim.shards import is_right_on_shards
from trainer.parallel.blocks import Blocks
from trainer.parallel.device import Device
from trainer.parallel.ema_model import Averages, EmaModel
from trainer.parallel.ranks import Ranks


class Strategy:
    """The strategy of a single process, and the interface that DDP and FSDP override.

    All ranks call each method together. After `finish`, each has the mean of all ranks' gradients.
    """

    shards = 1  # the ranks over which one copy of the model is spread
    uses_blocks = False  # whether `distribute` needs the model's blocks
    needs_autocast = False  # whether a training pass can only run in the run's precision
    allows_overlap = True  # whether a rank may start all-reduces of its own before its last backward pass

    def __init__(self, ranks: Ranks, device: Device, hardware: Hardware) -> None:
        self.ranks, self.device, self.hardware = ranks, device, hardware
        self.world_size = ranks.world_size  # of the run, which a dry run only plans
        self.is_on_cuda = device.torch.type == "cuda"  # likewise
        self.notes: list[str] = []  # for the printed plan
        self.blocks: Blocks = {}  # that are gathered one at a time
        self._modules: dict[str, nn.Module] = {}  # by phase

    # Building

    def build_model(self, build: Callable[[], nn.Module], supports_sharded_init: bool) -> nn.Module:
        """Returns what `build` makes."""
        return build()

    def adopt(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns what to train of the model and the task that were given to `trainer.fit`: those, or else copies."""
        return given

    def distribute(
        self,
        module: nn.Module,
        blocks: Blocks,
        keep_replicated: Iterable[Tensor],
        ema_of: nn.Module | None,
        trial_passes: Iterable[Callable[[], Any]],
    ) -> None:
        """Moves `module` to the device, and shards it if the strategy does.

        `keep_replicated` are the parameters of a task that is not an `nn.Module`.
        `ema_of` is the part of `module` for which `ema_model` will be called, if any.
        `trial_passes` call `module` as the run will, to show how it uses its weights.
        """
        module.to(self.device.torch)

    def add_phase(self, phase: str, module: nn.Module) -> None:
        """Prepares to train those parameters of `module` that require gradients now."""
        self._modules[phase] = module

    def check_can_retry(self) -> None:
        """Raises if an update cannot be retried after running out of memory."""

    def prepare_optimizer(self, optimizer: Optimizer, label: str) -> None:
        """Fits an optimizer to this strategy, or refuses it. `label` names it in messages."""

    def ema_model(self, model: nn.Module, ema: Averages) -> EmaModel:
        return EmaModel(model, ema)

    # One update

    def begin(self, phase: str, may_be_redone: bool) -> None:
        """Starts an update of `phase`. One that `may_be_redone` is followed by `any_rank_failed`."""
        self._module = self._modules[phase]

    def forward(self, *inputs: Any, is_last: bool) -> Any:
        """Calls the module, which returns its loss first. After `is_last`, no further backward pass comes."""
        return self._module(*inputs)

    def can_backward(self, loss: Tensor) -> bool:
        """Whether `backward` can take this loss. If not, the rank must make another pass in its stead."""
        return True

    def backward(self, loss: Tensor, weight: float) -> None:
        """Adds the gradient of `weight × loss`. A loss of weight zero may be NaN."""
        if weight and loss.requires_grad:
            loss.backward(torch.full_like(loss, weight))

    def working_parameters(self) -> Iterable[Tensor]:
        """Those of the strategy's own that a pass uses, beside the module's or in their place."""
        return ()

    def finish(self) -> None:
        """Completes the all-reduce of the gradients."""

    def discard(self) -> None:
        """Ends an update that has begun, and whose gradients are not wanted."""

    def any_rank_failed(self, failed_here: bool) -> bool:
        """Whether any rank ran out of memory. Call it before `finish`, in an update that may be redone."""
        return bool(self.ranks.all_reduce_max([failed_here])[0])

    def start_all_reduce(self, values: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Starts summing numbers or scalar tensors over the ranks. The result gives the sums when it is called."""
        if self.ranks.world_size == 1:
            return lambda: values
        zero = torch.zeros((), device=self.device.torch)
        wait = self.ranks.start_all_reduce_sum(torch.stack([zero + value for value in values]).float())
        return lambda: wait().unbind()

    # The parameters, between updates

    def local_shards(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns what this rank holds of tensors that are laid out like parameters."""
        return tensors

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the global L2 norm of tensors that are laid out like parameters."""
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors))))

    def sum_over_shards(self, tensors: list[Tensor], of: Callable[[Tensor], Tensor]) -> Tensor:
        """For each of the tensors, the sum of what `of` gives for its shards, on the host."""
        return torch.stack(list(map(of, tensors)))

    def sync_replicas(self, parameters: Iterable[Tensor]) -> None:
        """Makes all copies of the parameters equal to the first."""
        self.ranks.broadcast_tensors(parameters)

    def inference(self, is_repeated: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Inside, each rank may call the model as often as it likes, or not at all, but not train it.

        `is_repeated` says that the calls will probably be those of the last time that it said so.
        """
        return contextlib.nullcontext()

    def forbid_partial_reads(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, code that takes one rank's part of a parameter for the whole gets an error. It slows every call."""
        return contextlib.nullcontext()

    def new_checkpoint_group(self) -> Any:
        """Returns a process group in which all ranks save together, or None if rank 0 has the whole state."""
        return None


def count_shards(world_size: int, hardware: Hardware) -> int:
    shards = world_size if hardware.shard_size == "all" else hardware.shard_size or 1
    if world_size % shards:
        raise UsageError(
            f"hardware.shard_size={shards} does not divide the {world_size} rank(s). Change it, or hardware.processes."
        )
    return shards


def check_right_on_shards(optimizer: Optimizer, label: str, hardware: Hardware) -> None:
    if not (is_right_on_shards(optimizer) or hardware.trust_optimizer):
        raise UsageError(
            f"{label}: {type(optimizer).__name__} is not known to be right on shards. "
            "One that needs a whole tensor at once, for a norm or a product, may go wrong in silence. Choose "
            "another, or set hardware.trust_optimizer=true if it works element by element or is made for DTensors."
        )
