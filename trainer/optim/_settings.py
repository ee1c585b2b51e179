"""What each setting of an optimizer or of a group must be."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from trainer.optim.checks import Checks, is_list
from trainer.optim.dtypes import DTYPES

check = Checks("{key} is {value!r}, but")


def _betas(key: str, value: Any) -> tuple[float, ...]:
    check.require(key, value, is_list(value) and len(value) == 2, "two numbers, such as [0.9, 0.95]")
    return tuple(check.fraction(f"{key}[{index}]", beta) for index, beta in enumerate(value))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["weight_decay", "eps", "dampening"], check.number),
    **dict.fromkeys(["nesterov", "amsgrad", "maximize", "split_qkv", "ns_use_kernels", "cautious_decay"], check.flag),
    "lr": lambda key, value: value if isinstance(value, Tensor) else check.number(key, value),
    "adamw_lr": lambda key, value: None if value is None else check.number(key, value),
    **dict.fromkeys(["momentum", "normuon_beta"], check.fraction),
    "betas": _betas,
    "momentum_dtype": partial(check.choice, options=[None, *DTYPES]),
    "ns_dtype": partial(check.choice, options=["auto", *DTYPES]),
    "adjust_lr": partial(check.choice, options=["rms_norm", "spectral_norm", None]),
    "algorithm": partial(check.choice, options=["muon", "adam"]),
    "matrices": partial(check.choice, options=["hidden", "all_2d", None]),
}


def checked(**given: Any) -> dict[str, Any]:
    """The settings, with the known ones checked and in plain form."""
    return {key: _CHECKS[key](key, value) if key in _CHECKS else value for key, value in given.items()}
