"""Flow matching in the space of a frozen encoder, as in ELF: draws garments of a given class. In this folder:

trainer-train --config-dir conf experiment=flow
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 10
NO_CLASS = CLASSES


class PrincipalComponents(nn.Module):
    """The frozen encoder: an image's leading principal components, fitted once to training images."""

    def __init__(self, data: Any, size: int, fit_samples: int) -> None:
        super().__init__()
        count = min(fit_samples, len(data.train))
        pixels = torch.stack([data.train[index][0].flatten() for index in range(count)]).double()  # (N, 784)
        variances, axes = torch.linalg.eigh(pixels.T.cov())  # in rising order
        variances, axes = variances[-size:], axes[:, -size:]  # (size,), (784, size)
        axes = axes * axes.sum(0).sign()  # eigh may return either sign
        # Whitened only halfway, so that an outline still counts for more in the loss than a fine pattern.
        scales = variances**0.25 * variances.sqrt().mean().sqrt()
        for name, value in {"mean": pixels.mean(0), "axes": axes, "scales": scales}.items():
            self.register_buffer(name, value.float())

    def forward(self, images: Tensor) -> Tensor:
        return (images.flatten(1) - self.mean) @ self.axes / self.scales  # (B, size)

    def decode(self, latents: Tensor) -> Tensor:
        return (latents * self.scales @ self.axes.T + self.mean).view(-1, 1, 28, 28)


class Velocity(nn.Module):
    """A residual MLP that tells where a noisy latent should move, given the time and the class."""

    def __init__(self, size: int, width: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", math.pi * torch.arange(1, 9), persistent=False)
        self.embed = nn.Linear(size + 2 * len(self.frequencies) + CLASSES + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, size)
        self.skip = nn.Linear(2 * len(self.frequencies), size)

    def forward(self, noisy: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        angles = time * self.frequencies / 2  # (B, 1) to (B, 8)
        clock = torch.cat([angles.sin(), angles.cos()], 1)  # (B, 16)
        hidden = self.embed(torch.cat([noisy, clock, F.one_hot(labels, CLASSES + 1)], 1))  # (B, width)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden) + self.skip(clock) * noisy  # (B, size)


class FlowMatching(nn.Module):
    """The squared error of the velocity on a straight path from noise, at time 0, to an image's latent, at time 1."""

    def __init__(self, encoder: nn.Module, label_dropout: float) -> None:
        super().__init__()
        self.encoder, self.label_dropout = encoder, label_dropout

    def forward(self, model: nn.Module, batch: tuple[Tensor, Tensor], context: Any) -> tuple[Tensor, int, dict]:
        images, labels = batch
        latents = self.encoder(images)  # (B, size)
        noise, time = context.randn(latents.shape[1]), context.randn(1).sigmoid()  # (B, size), (B, 1)
        labels = labels.masked_fill(context.rand() < self.label_dropout, NO_CLASS)  # which guidance needs
        velocity = model(noise.lerp(latents, time), time, labels)
        return (velocity - (latents - noise)).square().mean(1).sum(), len(images), {}


class Samples:
    """A hook that draws garments with the EMA weights, a class to a row, from the same noise every time."""

    def __init__(self, size: int, steps: int, guidance: float) -> None:
        self.steps, self.guidance = steps, guidance
        self.labels = torch.arange(CLASSES).repeat_interleave(8)  # a grid has eight columns
        self.noise = torch.randn(len(self.labels), size)

    def after_evaluation(self, run: Any) -> None:
        latents, labels = self.noise.to(run.device), self.labels.to(run.device)
        for step in range(self.steps):  # Euler's method, with classifier-free guidance
            time = torch.full_like(latents[:, :1], step / self.steps)
            unguided = run.ema_model(latents, time, torch.full_like(labels, NO_CLASS))
            latents = latents + unguided.lerp(run.ema_model(latents, time, labels), self.guidance) / self.steps
        run.log_image("samples", run.task.encoder.decode(latents))
