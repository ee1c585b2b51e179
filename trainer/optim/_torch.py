"""All that the optimizers use of torch's insides. tests/test_optim_torch.py fails when one of these moves.

The `torch._foreach_*` functions are not among them: torch's manual documents those, despite their names.
"""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

_ONE = torch.ones((), dtype=torch.float32, device="cpu")

# torch wraps these four in a guard whose first call imports torch._dynamo, which takes over a second.
add_param_group = inspect.unwrap(Optimizer.add_param_group)
load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
state_dict = inspect.unwrap(Optimizer.state_dict)
zero_grad = inspect.unwrap(Optimizer.zero_grad)


class UnscalesIfFused(Optimizer):
    """Tells GradScaler that fused kernels unscale and skip by themselves, so that it need not wait for the device."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return all(group["fused"] for group in self.param_groups)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructors set it, but it follows from the groups."""


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that was given to torch.compile, whose parameter names have no prefix."""
    return dict(model.named_children()).get("_orig_mod", model)


def compile_per_shape(function: Callable[..., Any], shapes: int, **options: Any) -> Callable[..., Any]:
    """Compiles a graph for each of up to `shapes` shapes. By default torch gives up after eight."""
    compiled = torch.compile(function, **{"dynamic": False, **options})
    return torch._dynamo.config.patch(recompile_limit=shapes)(compiled)


def cpu_has_bf16() -> bool:
    """oneDNN's own answer would also be yes for processors on which it only emulates bf16."""
    if not hasattr(torch.cpu, "get_capabilities"):  # older versions have no public way to ask
        return torch.cpu._is_avx512_bf16_supported()
    stated = torch.cpu.get_capabilities()
    return any(stated.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@functools.cache
def mkl_sgemm_batch() -> Callable[..., None] | None:
    """Returns `cblas_sgemm_batch` of the MKL in torch's library, or None for a build that does not export one."""
    if sys.platform != "linux" or not torch.backends.mkl.is_available():
        return None
    return getattr(ctypes.CDLL(torch._C.__file__), "cblas_sgemm_batch", None)


def quick_adamw(*columns: Any, fused: bool | None, **settings: Any) -> None:
    """torch's functional `adamw`. For fused steps on a CPU it calls the kernel, at half the cost for small tensors."""
    is_plain = fused and settings["grad_scale"] is settings["found_inf"] is None and not torch.compiler.is_compiling()
    if is_plain and isinstance(settings["lr"], float) and all(weight.is_cpu for weight in columns[0]):
        torch._foreach_add_(columns[-1], _ONE, alpha=1.0)  # the steps; a number would be wrapped anew for each
        torch._fused_adamw_(*columns, **settings)
    else:
        adamw(*columns, fused=fused, **settings)  # type: ignore[misc]
