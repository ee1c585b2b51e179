"""The project's own data and model: a periodic signal, and a network that learns it."""

import math

import torch
from torch import nn
from torch.utils.data import TensorDataset


def samples(size: int, seed: int, frequency: float, sharpness: float) -> TensorDataset:
    """Pairs of a time in [-0.5, 0.5) and the signal there. A high `sharpness` turns the sine into a square wave."""
    times = torch.rand(size, 1, generator=torch.Generator().manual_seed(seed)) - 0.5  # (size, 1)
    sine = torch.sin(2 * math.pi * frequency * times)
    return TensorDataset(times, torch.tanh(sharpness * sine) / math.tanh(sharpness))


class WaveNet(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
