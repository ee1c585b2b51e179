"""A model whose blocks need fp32 in places, and a task that records what its rank sends and keeps."""

import collections
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from toys import VOCAB, rank

from trainer.parallel.fsdp import collectives
from trainer.tasks import Classification

WIDTH, HIDDEN = 16, 112


class Routed(nn.Module):
    def __init__(self, batchnorm):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if batchnorm else nn.LayerNorm(WIDTH)
        self.up, self.down, self.router = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), nn.Linear(WIDTH, 1)
        self.gain = nn.Parameter(torch.full((WIDTH,), 1.001))  # bf16 would make that 1

    def forward(self, x):
        h = self.norm(x.flatten(0, 1)).view_as(x)
        with torch.autocast(x.device.type, enabled=False):
            gate = self.router(h.float()).sigmoid()
        return x + self.gain * gate * self.down(self.up(h).relu())


class Stack(nn.Module):
    """From step `departs_at` on, rank 1 runs its blocks backwards. From `changes_at` on, all do."""

    def __init__(self, depth=2, batchnorm=False, departs_at=99, changes_at=99):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.ModuleList(Routed(batchnorm) for _ in range(depth))
        self.departs_at, self.changes_at, self.step = departs_at, changes_at, 0

    def forward(self, tokens):
        x = self.embedding(tokens)
        is_reversed = self.step >= self.changes_at or (self.step >= self.departs_at and rank() == 1)
        for block in self.blocks[:: -1 if is_reversed and self.training else 1]:
            x = block(x)
        return self.head(x)


class Audited(Classification):
    """Each call adds a line to audit.jsonl, with what rank 0 has sent since the call before."""

    sent = None

    def __call__(self, model, batch, context):
        if Audited.sent is None and dist.is_initialized():
            Audited.sent = collections.Counter()
            count_calls(dist, "all_reduce", kind_of_all_reduce)
            count_calls(collectives, "_all_gather", lambda whole, *_: f"{whole.dtype} of {whole.numel() > 2000}")
        model.step, saved = context.step, []
        line = {"step": context.step, "training": context.training, "sent": dict(Audited.sent or {})}
        (Audited.sent or {}).clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            result = super().__call__(model, batch, context)
        if rank() == 0:
            line["kept"] = sum(t.untyped_storage().nbytes() for t in saved if sorted(t.shape) == [WIDTH, HIDDEN])
            with Path("audit.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
        return result


def kind_of_all_reduce(tensor, *_):
    return "large" if tensor.numel() > 500 else "statistics" if tensor.is_floating_point() else "agreement"


def count_calls(module, name, kind):
    function = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: Audited.sent.update([kind(*args)]) or function(*args, **kwargs))


def take_audit():
    lines = [json.loads(line) for line in Path("audit.jsonl").read_text().splitlines()]
    Path("audit.jsonl").unlink()
    return lines


class InFp32:
    def after_evaluation(self, run):
        return {"logit": run.model(torch.arange(6).view(2, 3)).square().mean().item()}
