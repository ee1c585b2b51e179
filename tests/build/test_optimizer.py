from pathlib import Path

import pytest
import torch
from helpers import column, command, fit


class Sam(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None
        return super().step(closure)


def test_an_optimizer_that_only_seems_to_do_without_a_closure_is_refused_up_front(capsys):
    assert command("optimizer=rmsprop", f"optimizer._target_={__name__}.Sam") == 2
    assert "Sam needs a closure" in capsys.readouterr().err and not list(Path().iterdir())


class Lionish(torch.optim.SGD):
    scaling_rule = staticmethod(lambda node: {"hidden": 0.25})


@pytest.mark.parametrize(
    "words", [["optimizer._target_=test_optimizer.Lionish"], ["optimizer.scaling_rule.hidden=0.25"]]
)
def test_a_users_optimizer_states_its_own_scaling_rule(words):
    sizes = ["model=gpt", "model.n_embd=64", "lr_scaling.base.model.n_embd=4", "model.n_head=2", "train.max_steps=1"]
    fit(
        "run",
        *sizes,
        "optimizer=rmsprop",
        "optimizer.lr=0.01",
        "scheduler=noop",
        *words,
    )
    assert column("run", "lr/decay_hidden") == [pytest.approx(0.01 / 16**0.25)]
