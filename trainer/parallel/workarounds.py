"""Ways around faults of torch that give wrong gradients without an error."""

import torch
from torch import nn


def image_memory_format() -> torch.memory_format:
    """channels_last is faster, but on an Apple GPU BatchNorm's backward pass gets it wrong (pytorch#175189).

    Models and data sets are built before they know their device, so this goes by the machine.
    """
    return torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last


def mend_average_pools(model: nn.Module) -> None:
    """Compiled, a window that `ceil_mode` lets hang over the edge gets too small a gradient (pytorch#198119).

    That happens only with `count_include_pad`, which means nothing in a layer without padding.
    """
    for layer in model.modules():
        is_pool = isinstance(layer, nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d)
        if is_pool and layer.ceil_mode and not torch.tensor(layer.padding, device="cpu").any():
            layer.count_include_pad = False  # type: ignore[assignment]
