"""Small data sets, models and tasks, as a user would write them. Ranks import this module too."""

import os
import random
import signal
import sys
import threading
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from trainer.tasks import Classification

VOCAB, LENGTH = 11, 6


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def is_training(module):
    """Whether this is a pass of an update, and not one of a check."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("trainer.checks"):
        frame = frame.f_back
    return module.training and frame is None


class Tokens(Dataset):
    """Sample i counts i % 7 of its 6 targets, so some count none. `noisy` draws on all three generators."""

    vocab_size = VOCAB

    def __init__(self, size=40, seed=0, noisy=False, blank=()):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randint(VOCAB, (size, LENGTH), generator=generator)
        self.targets = (self.inputs * 3 + 1) % VOCAB
        for i in range(size):
            self.targets[i, 0 if blank == "all" or i in blank else i % 7 :] = -100
        self.noisy = noisy

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, i):
        inputs = self.inputs[i].clone()
        if self.noisy:
            inputs[:3] = torch.tensor([random.randrange(VOCAB), np.random.randint(VOCAB), torch.randint(VOCAB, ())])
        return inputs, self.targets[i]


class Points(Dataset):
    def __init__(self, size=40, seed=0, regression=False, as_dict=False, nan_at=None):
        self.x = torch.randn(size, 5, generator=torch.Generator().manual_seed(seed))
        self.y = self.x.sum(1) if regression else self.x[:, :3].argmax(1)
        self.as_dict = as_dict
        if nan_at is not None:
            self.x[nan_at] = torch.nan

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return {"inputs": self.x[i], "labels": self.y[i]} if self.as_dict else (self.x[i], self.y[i])


class Stream(IterableDataset):
    """`sizes` has a length per rank if it shards itself, and one length if it does not."""

    vocab_size = VOCAB

    def __init__(self, sizes=(20,), by_worker=True):
        self.data, self.sizes, self.by_worker = Tokens(100, noisy=True), sizes, by_worker

    def indices(self):
        mine = rank() if len(self.sizes) > 1 else 0
        worker = get_worker_info() if self.by_worker else None
        indices = range(50 * mine, 50 * mine + self.sizes[mine])
        self.data.noisy = self.by_worker
        return indices[worker.id :: worker.num_workers] if worker else indices

    def __iter__(self):
        return (self.data[i] for i in self.indices())


class StatefulStream(Stream):
    done = 0

    def __iter__(self):
        for i in self.indices()[self.done :]:
            self.done += 1
            yield self.data[i]
        self.done = 0

    def state_dict(self):
        return {"done": deque([np.array([self.done], dtype=np.uint32)])}  # types that torch.load refuses

    def load_state_dict(self, state):
        self.done = int(state["done"].popleft().astype(int)[0])


class Net(nn.Module):
    def __init__(self, width=12, dropout=0.0, batchnorm=False, tied=False, spare=False, fail_on_rank=None):
        super().__init__()
        if fail_on_rank == rank():
            raise ValueError("my model is broken")
        self.embedding = nn.Embedding(VOCAB, width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width, bias=not batchnorm)
        self.norm = nn.BatchNorm1d(width) if batchnorm else nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.spare = nn.Linear(width, width) if spare else None
        self.head = nn.Linear(width, VOCAB)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.down(self.dropout(F.gelu(self.up(self.embedding(tokens)))))
        return self.head(self.norm(x.flatten(0, 1)).view_as(x))


class Tempered:
    """A task that is no module, with a module and a bare parameter of its own."""

    def __init__(self):
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.mix = nn.Linear(VOCAB, VOCAB)

    def __call__(self, model, batch):
        logits = self.mix(model(batch[0])) * self.log_temperature.exp()
        loss = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="sum")
        return loss, int((batch[1] != -100).sum()), {"right": (logits.argmax(-1) == batch[1]).sum()}


class Scripted(Classification):
    """Does `action` in training pass number `at` (or in evaluation pass -`at`), unless the file `once` exists."""

    def __init__(self, at=0, action="SIGTERM", on_rank=0, once=None, record=None):
        super().__init__()
        self.at, self.action, self.on_rank, self.once, self.record = at, action, on_rank, once, record
        self.passes = {True: 0, False: 0}

    def __call__(self, model, batch):
        if model.training and not is_training(model):
            return super().__call__(model, batch)
        self.passes[model.training] += model.training or self.passes[True] > 0  # not the check before the run
        time.sleep(float(os.environ.get("TOY_PAUSE", 0)))
        if self.record and model.training:
            with Path(f"{self.record}.{rank()}").open("a") as file:
                print(batch[0].tolist(), file=file)
        is_due = self.at and self.passes[model.training] == (self.at if model.training else -self.at)
        if is_due and rank() == self.on_rank and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            if self.action == "raise":
                raise ValueError("my task is broken")
            if self.action == "hang":
                time.sleep(600)
            os.kill(os.getpid(), getattr(signal, self.action))
        return super().__call__(model, batch)


def stack_pairs(samples, scale=1):
    return torch.stack([x for x, _ in samples]) * scale, torch.stack([y for _, y in samples])


class LastWords:
    """Reading it from a worker fails, and the worker is dead a moment later."""

    def __reduce__(self):
        return _hang_up, (os.getpid(),)


def _hang_up(worker):
    threading.Timer(0.1, os.kill, (worker, signal.SIGKILL)).start()
    raise ConnectionResetError


def dying_collate(samples):
    return (*stack_pairs(samples), LastWords()) if get_worker_info() else stack_pairs(samples)


class DyingStream(Stream):
    def __iter__(self):
        return ((*sample, LastWords()) if get_worker_info() else sample for sample in super().__iter__())


def plain_task(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]), {}


def lazy_task(model, batch):
    """Does not call the model when there is nothing to count."""
    if not (count := int((batch[1] != -100).sum())):
        return torch.tensor(torch.nan), 0, {}
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum"), count, {}


def constant_on_rank_1(model, batch, context):
    if context.training and context.step == 2 and rank() == 1:
        return torch.zeros((), requires_grad=True), len(batch[1]), {}
    return plain_task(model, batch)
