"""All that the package uses of torch's insides, each with its reason. A test fails when one of them moves.

The `torch._foreach_*` functions are not among them: torch's manual documents those, despite their names.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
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


def unwrap_compiled_parts(root: Any) -> None:
    """Replaces each wrapper of torch.compile by its module, which stays compiled, so that no name has a prefix."""
    for parent in list(root.modules()):
        for name, wrapper in list(parent._modules.items()):
            if (original := uncompiled(wrapper)) is not wrapper:
                original._compiled_call_impl = wrapper.dynamo_ctx(original._call_impl)  # as Module.compile does
                setattr(parent, name, original)


@contextlib.contextmanager
def with_parameters(weights: list[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """Meanwhile each module has that tensor for its parameter of that name, as under `torch.func.functional_call`."""
    before = [(module, name, module._parameters[name]) for module, name, _ in weights]
    try:
        for module, name, tensor in weights:
            module._parameters[name] = tensor  # type: ignore[assignment]
        yield
    finally:
        for module, name, own in before:
            module._parameters[name] = own


def hide_sharding(module: nn.Module) -> None:
    """With FSDP's mark on a model, transformers' `generate` waits at every token for all ranks to generate too."""
    vars(module).pop("_is_fsdp_managed_module", None)


def compile_per_shape(function: Callable[..., Any], shapes: int, **options: Any) -> Callable[..., Any]:
    """Compiles a graph for each of up to `shapes` shapes. By default torch gives up after eight."""
    compiled = torch.compile(function, **{"dynamic": False, **options})
    return torch._dynamo.config.patch(recompile_limit=shapes)(compiled)


@contextlib.contextmanager
def compiling_with_limit(graphs: int, forgives_errors: bool, on_fallback: Callable[[str], None]) -> Iterator[None]:
    """Allows so many graphs of one function. Where torch runs code uncompiled after all, only its log says so."""

    def tell(record: logging.LogRecord) -> bool:
        if "hit config." in str(record.msg):
            on_fallback(f"the limit of {graphs} compiled variants is reached, as inputs or settings keep changing")
        elif "WON'T CONVERT" in str(record.msg):
            on_fallback("compiling failed for a new kind of input")
        return True

    limits: dict[str, Any] = {"recompile_limit": graphs, "accumulated_recompile_limit": max(graphs, 256)}
    log = logging.getLogger("torch._dynamo.convert_frame")
    log.addFilter(tell)
    try:
        # Under DDP, torch would cut a block's graph into buckets, which is of use only for a whole model.
        with torch._dynamo.config.patch(**limits, suppress_errors=forgives_errors, optimize_ddp=False):
            yield
    finally:
        log.removeFilter(tell)


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """torch's manual gives this as the way to compile for any size of one axis, under a private path."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still inline `function`, but leaves it alone when it is called from uncompiled code.

    Compiled by itself, a mode's `__torch_function__` is reused for other Tensor methods: `exp()` then gives `tanh()`.
    """
    torch._dynamo.eval_frame.skip_code(function.__code__)


def fake_tensors() -> contextlib.AbstractContextManager[Any]:
    """Inside, operations compute only shapes and dtypes. The meta device would do that too, but has no autocast."""
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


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


def has_backward_hooks(module: nn.Module) -> bool:
    """On the module or on its own parameters. These cannot be listed by public means either."""
    on_parameters = (p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters(recurse=False))
    return bool(module._backward_hooks or module._backward_pre_hooks or any(on_parameters))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Its own, or those of all optimizers. Nor can these be listed."""
    module = sys.modules[Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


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
