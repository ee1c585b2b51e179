import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import toys
from helpers import column, fit
from torch import nn

ON_POINTS = ["data=points", "task=classification"]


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


def test_a_rank_whose_loss_reaches_no_parameter_still_joins_the_all_reduce():
    fit(
        "run",
        *ON_POINTS,
        "model=small",
        "task._target_=toys.constant_on_rank_1",
        "~task.label_smoothing",
        "hardware=ddp_cpu",
    )
    assert len(column("run", "grad_norm")) == 12 and min(column("run", "grad_norm")) > 0


def test_ranks_agree_on_a_layer_that_sets_itself_up():
    class Telling(ActNorm):
        def forward(self, x):
            Path(f"scale.{toys.rank()}").write_text(str(self.scale.tolist()))
            return super().forward(x)

    (model := Telling(True)).head = nn.Linear(5, 3)
    fit("run", *ON_POINTS, "hardware=ddp_cpu", "train.max_steps=2", model=model)
    assert Path("scale.0").read_text() == Path("scale.1").read_text() != str([1.0] * 5)
