"""A user's code, as written against release 0.1. The runs in fixtures/release_0_1 name it, so it must not change."""

import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import trainer
from trainer import schedules
from trainer.optim import SGD, AdamW, GMuon, Muon, orthogonalize
from trainer.optim.groups import param_groups


class Points(Dataset):
    def __init__(self, size, seed, jitter=0.0):
        self.x = 2 * torch.rand(size, 5, generator=torch.Generator().manual_seed(seed)) - 1
        self.y, self.jitter = self.x[:, :3].argmax(1), jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] + self.jitter * torch.rand(5), self.y[i]


class Stream(IterableDataset):
    def __init__(self, size, seed):
        self.points = Points(size, seed, jitter=0.1)

    def __iter__(self):
        return (self.points[i] for i in range(len(self.points)))


class Net(nn.Module):
    """Gets a SIGTERM in its sixth training pass if the working directory has a file named `interrupt`."""

    def __init__(self, batchnorm=False, noise=0.0):
        super().__init__()
        self.stem, self.hidden = nn.Linear(5, 6), nn.Linear(6, 8, bias=False)
        self.norm = nn.BatchNorm1d(8) if batchnorm else nn.Identity()
        self.head = nn.Linear(8, 3)
        self.noise, self.passes = noise, 0

    def forward(self, x):
        if self.training:
            self.passes += 1
            if self.passes == 6 and Path("interrupt").exists():
                os.kill(os.getpid(), signal.SIGTERM)
            x = x + self.noise * torch.rand_like(x)  # not dropout, whose draws differ between processors
        return self.head(self.norm(self.hidden(self.stem(x).tanh())).tanh())


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, model, batch):
        logits = model(batch[0]) * self.log_scale.exp()
        confidence = logits.detach().softmax(1).amax(1).sum()
        return F.cross_entropy(logits, batch[1], reduction="sum"), len(logits), {"confidence": confidence}


def broken_task(model, batch):
    if model.training:
        raise ValueError("my task is broken")
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]), {}


def script():
    """Uses each public name, and returns what it found."""
    found, data = {}, Points(32, 0)

    def rules(model, **keys):
        head = {"name": "head", "match": "head.*", "lr_scale": 2}
        return param_groups(model, lr=0.02, weight_decay=0.1, rules=[head], **keys)

    optimizers = {
        "AdamW": lambda model: AdamW(rules(model), 0.02, (0.9, 0.99), 1e-3),
        "SGD": lambda model: SGD(model.parameters(), 0.02, 0.9, weight_decay=0.01, nesterov=True),
        "GMuon": lambda model: GMuon(model, lr=0.02, eps=1e-3, ns_dtype="fp32"),
        "Muon": lambda model: Muon(rules(model, matrices="hidden", adamw_lr=0.01), lr=0.02, eps=1e-3),
    }
    for name, make in optimizers.items():
        torch.manual_seed(0)
        model = Net()
        optimizer = make(model)
        scheduler = schedules.CurveLR(optimizer, schedules.cosine(0.02, 6, warmup_steps=2))
        for step in range(6):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.x), data.y)
            loss.backward()
            optimizer.step()
            scheduler.step()
            found[f"{name}/loss/{step}"] = loss.item()
        found[f"{name}/hidden"] = model.hidden.weight[0].tolist()

    for group in rules(Net(), matrices="hidden"):
        found[f"group/{group['name']}"] = [group["lr"], group["weight_decay"], *group["param_names"]]
    found["orthogonalize"] = orthogonalize(data.x[:3]).flatten().tolist()
    for name in ("constant", "cosine", "linear", "myle", "polynomial", "wsd"):
        curve = getattr(schedules, name)(0.1, 20, warmup_steps=2)
        found[name] = [curve(step) for step in (0, 1, 2, 10, 19)]
    found["noop"] = schedules.noop(0.1, 20)(5)
    found["Curve"] = schedules.Curve(lambda step: 0.1 / (1 + step), 0.1)(3)

    torch.manual_seed(0)
    model = Net()
    overrides = ["task=classification", "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled"]
    overrides += ["optimizer=sgd", "train.max_epochs=2", "train.effective_batch_size=8", "train.batch_size=4"]
    overrides += ["optimizer.blr=1"]  # the release's default, as the changelog says to keep it
    summary = trainer.fit(overrides, model=model, train_data=data, val_data=Points(16, 1))
    for key in ("status", "step", "lr", "effective_batch_size", "world_size", "train/loss", "val/loss", "val/accuracy"):
        found[f"fit/{key}"] = summary[key]
    found["fit/head"] = model.head.weight[0].tolist()
    try:
        trainer.fit(["optimizer.rl=0.1"])
    except trainer.UsageError as error:
        found["UsageError"] = "optimizer.lr" in str(error)
    return found
