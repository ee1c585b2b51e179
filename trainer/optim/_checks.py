"""Checks of settings. Each returns the value in plain form, or raises a ValueError that names the key."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def number(key: str, value: Any, below: float = math.inf) -> float:
    if not (is_number(value) and 0 <= value < below):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{key} is {value!r}, but must be a number of at least 0{limit}.")
    return float(value)


def fraction(key: str, value: Any) -> float:
    return number(key, value, below=1)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key} is {value!r}, but must be true or false.")
    return value


def choice(key: str, value: Any, options: Iterable[str | None]) -> Any:
    options = list(options)
    if value not in options:
        listed = ", ".join(option or "null" for option in options)
        raise ValueError(f"{key} is {value!r}, but must be one of: {listed}.")
    return value


def _betas(key: str, value: Any) -> tuple[float, ...]:
    if not is_list(value) or len(value) != 2:
        raise ValueError(f"{key} is {value!r}, but must be two numbers, such as [0.9, 0.95].")
    return tuple(fraction(f"{key}[{index}]", beta) for index, beta in enumerate(value))


_CHECKS = {
    "lr": lambda key, value: value if isinstance(value, torch.Tensor) else number(key, value),
    "weight_decay": number,
    "eps": number,
    "momentum": fraction,
    "dampening": number,
    "betas": _betas,
    "nesterov": flag,
    "amsgrad": flag,
    "maximize": flag,
    "momentum_dtype": lambda key, value: choice(key, value, [None, *DTYPES]),
    "ns_dtype": lambda key, value: choice(key, value, ["auto", *DTYPES]),
    "adjust_lr": lambda key, value: choice(key, value, ["rms_norm", "spectral_norm", None]),
    "algorithm": lambda key, value: choice(key, value, ["muon", "adam"]),
}


def settings(**given: Any) -> dict[str, Any]:
    """An optimizer's or a group's settings, with the known ones checked."""
    return {key: _CHECKS[key](key, value) if key in _CHECKS else value for key, value in given.items()}
