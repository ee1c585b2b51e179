from pathlib import Path

import toys
from helpers import column, fit
from research import ActNorm
from torch import nn

ON_POINTS = ["data=points", "task=classification"]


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
