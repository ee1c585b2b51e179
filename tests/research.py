"""Tiny versions of what researchers bring: a diffusion loss, a GAN, whole-set metrics and hooks."""

import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset
from toys import Points


def mlp(inputs=5, outputs=5):
    return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), nn.Linear(12, outputs))


def denoising(model, batch, context):
    x = batch[0]
    time, noise, flip = context.rand(1), context.randn(*x.shape[1:]), context.randint(2, 1)
    weight = 1 + context.step / context.max_steps if context.training else 1
    errors = (model(x * time + noise * (1 - time)) - (x - noise) * (2 * flip - 1)).square()
    return weight * errors.sum(), errors.numel(), {"by_column": errors.sum(0)}


class Gan(nn.Module):
    """The model is the generator, and the task owns the critic."""

    def __init__(self, record=None):
        super().__init__()
        self.critic, self.record = mlp(5, 1), record

    def forward(self, model, batch, context):
        real, noise = batch[0], context.randn(5)
        if self.record is not None and context.training:
            with Path(self.record).open("a") as file:
                print((context.step, context.phase, real.tolist(), noise.tolist()), file=file)
        return gan_loss(model, self.critic, real, noise, context.phase), len(real), {"size": real.abs().sum()}


def gan_loss(generator, critic, real, noise, phase):
    fake = generator(noise)  # not detached: a phase's gradients reach its own parameters alone
    if phase == "critic":
        return (F.softplus(-critic(real)) + F.softplus(critic(fake))).sum()
    return (F.softplus(-critic(fake)) + (fake - real).square().mean(1, keepdim=True)).sum()


class Ranking:
    """Its metric depends on the order of the whole set."""

    def __call__(self, model, batch, context):
        logits = model(batch[0])
        context.collect(preds=logits.softmax(1), target=batch[1], inputs=batch[0])
        return F.cross_entropy(logits, batch[1], reduction="sum"), len(logits), {}

    def finalize(self, means, collected):
        chances = collected["preds"][:, 0]
        return {"drift": (chances * torch.arange(len(chances))).mean(), "rows": len(chances)}


class Masks(Dataset):
    """Images of two channels with a class for each pixel. Sample i leaves i % 5 of its 4 rows out."""

    def __init__(self, size=40, seed=0, classes=3):
        self.x = torch.randn(size, 2, 4, 6, generator=torch.Generator().manual_seed(seed))
        self.y = (self.x > 0).sum(1).clamp(max=classes - 1)
        for i in range(size):
            self.y[i, : i % 5] = -100

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


class Labels(Masks):
    def __init__(self, size=40, seed=0):
        self.x = torch.randn(size, 5, generator=torch.Generator().manual_seed(seed))
        self.y = (self.x > 0).float()
        self.y[::3, 0] = -100


class Sampler:
    """A hook with a state, which draws noise, calls both models, and logs in every way."""

    def __init__(self):
        self.calls, self.total = 0, 0.0

    def after_update(self, run):
        self.calls += 1
        if run.step % 3 == 0:
            run.log({"sampler/calls": self.calls})

    def after_evaluation(self, run):
        noise = torch.randn(4, 5, device=run.device)
        samples = run.model(noise) + (run.ema_model(noise) if run.ema_model else 0)
        self.total += samples.abs().mean().item()
        run.log_image("samples", samples.sigmoid())
        run.log_text("report", f"{self.calls} calls")
        return {"spread": self.total / self.calls}

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class At:
    """Does `action` after update `step` on one rank, unless the file `once` exists."""

    def __init__(self, step, action, rank=0, once=None):
        self.step, self.action, self.rank, self.once = step, action, rank, once

    def after_update(self, run):
        is_mine = run.is_first_rank == (self.rank == 0)
        if run.step != self.step or not is_mine or (self.once and Path(self.once).exists()):
            return
        if self.once:
            Path(self.once).touch()
        if self.action == "raise":
            raise ValueError("my hook is broken")
        if self.action == "stop":
            return run.stop()
        os.kill(os.getpid(), getattr(signal, self.action))


class PointStream(IterableDataset):
    def __init__(self, **settings):
        self.points = Points(**settings)

    def __iter__(self):
        return (self.points[i] for i in range(len(self.points)))
