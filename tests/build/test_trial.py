import numpy as np
import pytest
import torch
from helpers import fit
from research import ActNorm
from torch import nn

ON_POINTS = ["data=points", "task=classification"]


@pytest.mark.parametrize("flag_is_buffer", [True, False])
def test_the_first_look_at_the_model_leaves_no_trace(flag_is_buffer):
    fit("run", *ON_POINTS, "train.max_steps=1", "optimizer.lr=1e-9", model=(model := ActNorm(flag_is_buffer)))
    batch, *draws = model.first
    assert len(batch) == 8 and model.sizes == model.helper.deep[0]["calls"].sizes == [8, 16]
    torch.testing.assert_close(model.scale.detach(), 1 / batch.std(0))
    assert draws == [torch.rand((), generator=torch.Generator().manual_seed(1)), np.random.default_rng(1).random()]


def test_a_model_may_collect_features_with_a_forward_hook():
    class Tapped(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + self.features["hidden"]

    model = Tapped(nn.Linear(5, 3), nn.Linear(3, 3))
    features = model.features = {}
    model[0].register_forward_hook(lambda _, __, output: features.update(hidden=output))
    assert fit("run", *ON_POINTS, "train.max_steps=2", model=model)["step"] == 2
