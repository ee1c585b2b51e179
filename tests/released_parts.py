"""A user's code, as written against commit 02b9973. The runs in fixtures/release_02b9973 name it: do not change it."""

import torch.nn.functional as F
from released_code import Points
from torch import nn
from torch.utils.data import IterableDataset


class Adversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, model, batch, context):
        real, fake = batch[0][:, :3], model(context.randn(5))
        if context.phase == "critic":
            losses = F.softplus(-self.critic(real)) + F.softplus(self.critic(fake))
        else:
            losses = F.softplus(-self.critic(fake))
        return losses.sum(), len(real), {}


class RunningNorm:
    """A hook with a state."""

    def __init__(self):
        self.total = 0.0

    def after_update(self, run):
        self.total += float(run.model.head.weight.norm())

    def after_evaluation(self, run):
        return {"norms": self.total}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class StatefulStream(IterableDataset):
    def __init__(self, size, seed):
        self.points, self.done = Points(size, seed, jitter=0.1), 0

    def __iter__(self):
        while self.done < len(self.points):
            self.done += 1
            yield self.points[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]
