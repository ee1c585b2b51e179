"""The CUDA kernels of the optional gram-newton-schulz package."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.optim.newton_schulz import GRAM_EPS, Coefficients, restarts

_GENERATIONS = (9, 10)  # Hopper and Blackwell
_TILE = 256
_ALIGNMENT = 8  # fp16 elements in 16 bytes


def check(device: torch.device, ns_dtype: str, coefficients: Coefficients) -> None:
    """Raise a ValueError unless the kernels can run with these settings."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] not in _GENERATIONS:
        found = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        raise ValueError(
            f"ns_use_kernels=true needs a Hopper or Blackwell GPU, but the parameters are on {found}. "
            "Set ns_use_kernels=false, which runs the same iteration anywhere."
        )
    if ns_dtype != "fp16":
        raise ValueError(
            f"ns_use_kernels=true computes in fp16, but ns_dtype is {ns_dtype}. "
            "Set ns_dtype=fp16 or ns_use_kernels=false."
        )
    try:
        load(coefficients)
    except ImportError as error:
        raise ValueError(
            f"ns_use_kernels=true needs the gram-newton-schulz package ({error}). "
            "Run pip install '.[kernels]', or set ns_use_kernels=false."
        ) from error


def suit(stack: Tensor) -> bool:
    return stack.is_cuda and all(side > _TILE and side % _ALIGNMENT == 0 for side in stack.shape[1:])


@functools.cache
def load(coefficients: Coefficients) -> Callable[[Tensor], Tensor]:
    from gram_newton_schulz import GramNewtonSchulz

    return GramNewtonSchulz(
        ns_epsilon=GRAM_EPS,
        ns_use_kernels=True,
        ns_coefficients=[list(row) for row in coefficients],
        gram_newton_schulz_reset_iterations=restarts(len(coefficients), torch.float16),
        # Its default compiles with fullgraph=True, which fails on a model with many shapes.
        compile_kwargs=None,
    )
