"""`hardware.float8`: the matrix products of the blocks' large linear layers in float8, by torchao, in training only."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import UsageError, import_extra
from trainer.parallel import compiling

_MULTIPLE = 16  # that the kernels need of both sides
_MOST_ELONGATED = 16  # a layer that is narrower than this, such as an adapter or a router, would only lose digits


def train_in_float8(blocks: Iterable[nn.Module], device: torch.device) -> str:
    """Changes the layers' `forward` in place, so that they keep their class and their hooks. Returns a note."""
    float8 = import_extra("torchao.float8", "float8", "hardware.float8")
    layers = [layer for block in blocks for layer in block.modules() if type(layer) is nn.Linear and _is_large(layer)]
    if not layers:
        raise UsageError(
            f"hardware.float8 finds no nn.Linear in the model's blocks whose sides are multiples of {_MULTIPLE}. "
            "Leave it out."
        )
    is_emulated = device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)
    config = float8.Float8LinearConfig(emulate=is_emulated, pad_inner_dim=True)  # a batch may have any length
    stand_ins = {
        has_bias: float8.convert_to_float8_training(nn.Linear(1, 1, has_bias, device="meta"), config=config)
        for has_bias in (False, True)
    }
    for layer in layers:
        layer.forward = functools.partial(_forward, layer.forward, layer, stand_ins[layer.bias is not None])  # type: ignore[method-assign]
    return f"{len(layers)} linear layers train in float8" + (", which this device only emulates" if is_emulated else "")


def _is_large(layer: nn.Linear) -> bool:
    short, long = sorted((layer.in_features, layer.out_features))
    return short % _MULTIPLE == long % _MULTIPLE == 0 and short * _MOST_ELONGATED >= long


def _forward(plain: Callable[[Tensor], Tensor], layer: nn.Linear, stand_in: nn.Module, /, x: Tensor) -> Any:
    """An evaluation scores the weights as they are saved."""
    if not compiling.is_training_pass():
        return plain(x)
    if torch.is_autocast_enabled(x.device.type):  # torchao knows only a GPU's autocast
        x = x.to(torch.get_autocast_dtype(x.device.type))
    weights = {"weight": layer.weight} | ({} if layer.bias is None else {"bias": layer.bias})
    return torch.func.functional_call(stand_in, weights, (x,))
