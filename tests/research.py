"""Tiny versions of what researchers bring: a diffusion loss, a GAN, whole-set metrics and hooks."""

import functools
import logging
import os
import random
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, default_collate
from toys import Points, Tokens, rank

from trainer.tasks import WholeBatch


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


class Wobbly(nn.Module):
    """A transformer with all that draws from a global generator: fused attention dropout, stochastic depth, noise."""

    def __init__(self, dropout=0.3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True) for _ in range(2))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            keep = torch.rand(len(x), 1, 1, device=x.device) > 0.2 if self.training else 1
            x = x + keep * block(x)
        return self.head(x + 0.1 * torch.randn_like(x) + 0.1 * random.random() + 0.1 * np.random.rand())


def swapping_collate(samples):
    """Mixes the samples of a micro-batch, by chance."""
    inputs, targets = default_collate(samples)
    return torch.where(torch.rand(inputs.shape) < 0.3, inputs.roll(1, 0), inputs), targets


def resnet():
    from torchvision.models.resnet import BasicBlock

    stem = [nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh()]
    return nn.Sequential(*stem, nn.Sequential(BasicBlock(4, 4), BasicBlock(4, 4)), nn.Conv2d(4, 3, 1))


class Towers(nn.Module):
    def __init__(self, dropout=0.0, batchnorm=False):
        super().__init__()
        # Over two samples that happen to be close, the default eps would magnify rounding 300 times.
        norm = functools.partial(nn.BatchNorm1d, eps=0.01) if batchnorm else nn.LayerNorm
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(n, 8, bias=False), norm(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))
            for n in (5, 3)
        )
        self.scale, self.mix = nn.Parameter(torch.tensor(0.5)), nn.Linear(4, 4)


class Matching(WholeBatch):
    """CLIP's loss, with weights that only `loss` uses, noise in both stages, and a buffer that `encode` reads."""

    def __init__(self, beta=1.0, room=None, global_noise=0.1):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.beta, self.room, self.global_noise = beta, room, global_noise

    def encode(self, model, batch, context):
        x, labels = batch
        if self.room and context.training and len(x) > self.room and rank() == dist_size() - 1:
            raise torch.OutOfMemoryError("no room")
        x += 0.1 * context.randn(5)  # in place
        context.collect(labels=labels)
        return {"a": model.towers[0](x) - self.centre, "b": model.towers[1](x[:, :3].sin()), "odd": labels % 2 == 1}

    def loss(self, model, rows, context):
        a = rows["a"] + 0.1 * context.randn(4) + self.global_noise * torch.randn_like(rows["a"])
        logits = model.scale.exp() * model.mix(a) @ rows["b"].T + self.beta * rows["odd"]
        if context.training:
            self.centre.lerp_(rows["a"].detach().float().mean(0), 0.5)
        context.collect(best=logits.argmax(1))
        places = torch.arange(len(a), device=a.device)
        return F.cross_entropy(logits, places, reduction="sum"), len(a), {"first": logits[0].sum()}


def dist_size():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


class Nodes:
    """Collects a number of rows that differs from sample to sample."""

    def __call__(self, model, batch, context):
        logits = model(batch[0])
        context.collect(chances=logits.softmax(-1)[batch[1] != -100], target=batch[1][batch[1] != -100])
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="sum"), (batch[1] != -100).sum(), {}


def by_index(dataset, power=1.0):
    return [float(index % 4) ** power for index in range(len(dataset))]


class TokenStream(PointStream):
    def __init__(self, **settings):
        self.points = Tokens(**settings)


class Garments(Labels):
    def __init__(self, size=40, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.x, self.y = (
            torch.rand(size, 1, 28, 28, generator=generator),
            torch.randint(10, (size,), generator=generator),
        )
        self.x *= torch.rand(size, 1, 28, 1, generator=generator)


class Guessing:
    """Policy gradient on `toys.Points`: each point gets one to three guesses at its class, in samples of any length."""

    def __init__(self, draws_globally=False):
        self.draws_globally = draws_globally

    def rollout(self, model, batch, context):
        (points, classes), samples = batch, []
        chances = model(points).softmax(-1)
        noise = torch.rand(len(points), 3, 3, device=points.device) if self.draws_globally else context.rand(3, 3)
        guesses = (noise.flatten(1)[..., None] > chances.cumsum(-1)[:, None, :-1]).sum(-1).view(-1, 3, 3)
        for point, wanted, chance, own in zip(points, classes, chances, guesses, strict=True):
            for length in range(1, 2 + int(wanted) % 3):
                made = own[length - 1, :length]
                reward = (made == wanted).float().mean()
                samples.append({"point": point, "guesses": made, "old": chance[made].log(), "advantage": reward})
        context.collect(first=guesses[:, 0, 0], words=[f"class {wanted}" for wanted in classes])
        total = sum(sample["advantage"] for sample in samples)
        return samples, {"reward": (total, len(samples)), "sure": (chances > 0.5).sum()}

    def prepare(self, samples):
        rewards = torch.stack([sample["advantage"] for sample in samples])
        return [sample | {"advantage": sample["advantage"] - rewards.mean()} for sample in samples]

    def __call__(self, model, batch):
        rows = zip(model(batch["point"]).log_softmax(-1), batch["guesses"], batch["old"], strict=True)
        ratios = [(scores[guesses] - old).exp() for scores, guesses, old in rows]
        loss = -sum((ratio * advantage).sum() for ratio, advantage in zip(ratios, batch["advantage"], strict=True))
        return loss, sum(map(len, ratios)), {"advantage": (batch["advantage"].sum(), len(ratios))}


class ActNorm(nn.Module):
    """Sets itself up from its first batch, and keeps traces of every call in every way."""

    def __init__(self, flag_is_buffer):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.ones(5)), nn.LazyLinear(3)
        self.register_buffer("ready", torch.tensor(False)) if flag_is_buffer else setattr(self, "ready", False)
        self.sizes, self.generator, self.numbers = [], torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.helper = SimpleNamespace(deep=[{"calls": SimpleNamespace(sizes=[])}], log=logging.getLogger())

    def forward(self, x):
        self.helper.deep[0]["calls"].sizes.append(len(x))
        if not self.ready:
            self.scale.data.copy_(1 / x.std(0))
            self.ready = self.ready | True
            self.first = x, torch.rand((), generator=self.generator).item(), self.numbers.random()
        self.sizes.append(len(x))
        return self.head(x * self.scale)


class Backboned(nn.Module):
    def __init__(self, use_gradients=True):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.BatchNorm1d(6, affine=False))
        self.norm, self.head, self.use_gradients = nn.BatchNorm1d(6), nn.Linear(6, 3), use_gradients

    def forward(self, x):
        with torch.set_grad_enabled(self.use_gradients and torch.is_grad_enabled()):
            x = self.backbone(x)
        return self.head(self.norm(x))
