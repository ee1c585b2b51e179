"""All that the package uses of torch's insides, each with its reason. A test fails when one of them moves.

The `torch._foreach_*` functions are not among them: torch's manual documents those, despite their names.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils.collate import default_collate_fn_map

COLLATE_FUNCTIONS = default_collate_fn_map  # documented as the way to extend collation, under this private path
BatchNorm = _BatchNorm  # the base of all BatchNorm layers, timm's among them, has no public name
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # which torch's FLOP counter leaves out
DispatchMode = TorchDispatchMode  # documented, but only under this private path


class UnscalesIfFused(Optimizer):
    """Tells GradScaler that fused kernels unscale and skip by themselves, so that it need not wait for the device."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return all(group["fused"] for group in self.param_groups)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructors set it, but it follows from the groups."""


def uncompiled(model: Any) -> Any:
    """The module that was given to torch.compile, whose parameter names have no prefix."""
    return getattr(model, "_orig_mod", model)


def compile_per_shape(function: Callable[..., Any], shapes: int, **options: Any) -> Callable[..., Any]:
    """Compiles a graph for each of up to `shapes` shapes. By default torch gives up after eight."""
    compiled = torch.compile(function, **{"dynamic": False, **options})
    return torch._dynamo.config.patch(recompile_limit=shapes)(compiled)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still inline `function`, but leaves it alone when it is called from uncompiled code.

    Compiled by itself, a mode's `__torch_function__` is reused for other Tensor methods: `exp()` then gives `tanh()`.
    """
    torch._dynamo.eval_frame.skip_code(function.__code__)


def cpu_has_bf16() -> bool:
    """oneDNN's own answer would also be yes for processors on which it only emulates bf16."""
    if not hasattr(torch.cpu, "get_capabilities"):  # older versions have no public way to ask
        return torch.cpu._is_avx512_bf16_supported()
    stated = torch.cpu.get_capabilities()
    return any(stated.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def persistent_buffer_names(module: nn.Module) -> list[str]:
    """The buffers that this module itself saves. `named_buffers` omits one that is None, and lists unsaved ones."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def has_forward_hooks(module: nn.Module) -> bool:
    """Hooks can be added and removed by public means, but not listed."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_view(tensor: Tensor) -> bool:
    """There is no public test for a view."""
    return tensor._is_view()


def copy_layer_versions(source: Any, state_dict: Any) -> None:
    """A module's `state_dict` carries its layers' versions, which some need in order to load. A copy loses them."""
    if hasattr(source, "_metadata"):
        state_dict._metadata = source._metadata


def abort_process_groups() -> None:
    """`destroy_process_group` would wait for an NCCL collective that is stuck."""
    torch.distributed.distributed_c10d._abort_process_group()


def stop_loader_workers(batches: Any) -> None:
    """Ends the workers of a DataLoader's iterator now. torch waits for the iterator to be garbage."""
    if workers := getattr(batches, "_workers", None):
        batches._shutdown_workers()
        for worker in workers:
            worker.kill()  # one that is stuck would not heed torch's SIGTERM


def piece_location(write_result: Any) -> dict[str, Any]:
    """Where `torch.distributed.checkpoint` has written a piece. Otherwise only its pickled `.metadata` says."""
    where = write_result.storage_data
    return {"file": where.relative_path, "start": where.offset, "length": where.length}
