"""Models, tasks and hooks with all that makes sharding, recomputing and running out of memory hard."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from toys import VOCAB, rank

from trainer.tasks import Classification


class Block(nn.Module):
    def __init__(self, width, dropout, batchnorm):
        super().__init__()
        self.norm = nn.BatchNorm1d(width) if batchnorm else nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 14), nn.Linear(14, width)
        self.gate = nn.Linear(width, 1)  # fewer rows than ranks
        self.rare = nn.Linear(width, width)  # only some micro-batches use it
        self.gain, self.dropout = nn.Parameter(torch.tensor(0.9)), nn.Dropout(dropout)
        if batchnorm:
            nn.utils.parametrizations.spectral_norm(self.up)  # its forward pass reads the buffers that it moves

    def forward(self, x, is_rare):
        h = self.norm(x.flatten(0, 1)).view_as(x)
        x = x + self.gain * self.gate(h).sigmoid() * self.down(self.dropout(F.gelu(self.up(h))))
        return x + is_rare[:, None, None] * self.rare(h) if is_rare.any() else x


class Deep(nn.Module):
    """Its head is tied, its first block is frozen, and its last two share a weight. `fault` names a misuse."""

    def __init__(self, width=10, dropout=0.0, batchnorm=False, fault=None):
        super().__init__()
        self.embedding, self.head, self.fault = nn.Embedding(VOCAB, width), nn.Linear(width, VOCAB), fault
        self.blocks = nn.ModuleList(Block(width, dropout, batchnorm) for _ in range(5))
        self.blocks[0].requires_grad_(False)
        self.head.weight, self.blocks[4].down.weight = self.embedding.weight, self.blocks[3].down.weight
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, tokens):
        x, blocks = self.embedding(tokens), list(self.blocks)
        if self.fault == "order" and self.training and rank() == 1:
            blocks[1], blocks[2] = blocks[2], blocks[1]
        for block in blocks:
            x = block(x, tokens[:, 0] == 3)
        if self.fault == "penalty" and self.training:
            x = x + torch.autograd.grad(x.sum(), self.embedding.weight, create_graph=True)[0].mean()
        if self.fault == "decay" and self.training:
            x = x + self.blocks[1].up.weight.square().sum()
        if self.fault == "number" and self.training:
            x = x / self.blocks[1].up.weight.detach().norm().item()
        if self.fault == "number in backward" and self.training:
            x.register_hook(lambda gradient: gradient / self.blocks[1].up.weight.detach().norm().item())
        return self.head(x)


class Normalising(nn.Linear):
    """Sets its bias from its first batch, as ActNorm does."""

    is_set = False

    def forward(self, x):
        if self.training and not self.is_set:
            self.bias.data.fill_(7.0)
            self.is_set = True
        return super().forward(x)


def layers():
    """Plain layers, one of them lazy, whose results are views that the next layer changes in place."""
    first = [nn.Embedding(VOCAB, 8), nn.LazyLinear(8), nn.ReLU(inplace=True), Normalising(8, 8)]
    return nn.Sequential(*first, nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, VOCAB))


class Meddler:
    """Clips the weights, and on the first rank alone calls both models, as often as the step says."""

    def after_update(self, run):
        for p in run.model.parameters():
            p.clamp_(-0.5, 0.5)

    def after_evaluation(self, run):
        if run.is_first_rank:
            tokens = torch.arange(12, device=run.device).view(2, 6) % VOCAB
            for _ in range(run.step // 4):
                logits = run.model(tokens) - run.ema_model(tokens)
            return {"gap": (logits.abs().mean() + run.ema_model.head.weight.norm()).item()}


class Weigher:
    def __init__(self, whole):
        self.whole = whole

    def after_evaluation(self, run):
        weight = run.model.blocks[1].up.weight
        return {"norm": (weight.full_tensor() if self.whole else weight).norm().item()}


def fit_given_model():
    """What a script does on each of a launcher's ranks."""
    from helpers import checkpoint, fit

    model = Deep()
    fit("run", "train.max_steps=2", "hardware.shard_size=all", model=model)
    torch.testing.assert_close(model.state_dict(), checkpoint("run")["model"], rtol=0, atol=0)
    assert model(torch.ones(2, 3, dtype=torch.long)).isfinite().all()


class Cramped(Classification):
    """Runs out of memory above `room` samples, from step `since` on and on one rank, after the model has run."""

    def __init__(self, room=3, since=0, on_rank=0, backward=False):
        super().__init__()
        self.room, self.since, self.on_rank, self.backward = room, since, on_rank, backward

    def __call__(self, model, batch, context):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free.")

        is_due = context.training and context.step >= self.since and rank() == self.on_rank
        is_due = is_due and len(batch[0]) > self.room
        hooks = [model.blocks[1].register_full_backward_pre_hook(fail)] if is_due and self.backward else []
        result = super().__call__(model, batch, context)
        for hook in hooks:
            hook.remove()
        return fail() if is_due and not self.backward else result


class Planted:
    """Touches a file when it is unpickled."""

    def __reduce__(self):
        return os.system, (f"touch {Path('planted').absolute()}",)


class OwnSgd(torch.optim.SGD):
    """Not known to be element-wise."""
