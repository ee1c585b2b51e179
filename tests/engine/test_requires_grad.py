import pytest
import torch
import toys
from helpers import checkpoint, fit, summary

from trainer.errors import RunError


def unfreezing(model, batch, context):
    model[0].requires_grad_(context.step >= 2)
    return toys.plain_task(model, batch)


def freezing(model, batch, context):
    model[2].requires_grad_(context.step < 2)
    return toys.plain_task(model, batch)


def pausing(model, batch, context):
    model[0].requires_grad_(context.step >= 2)
    result = toys.plain_task(model, batch)
    model[0].requires_grad_(True)
    return result


class Freezing:
    def after_update(self, run):
        run.model[0].requires_grad_(run.step < 2 or not run.is_first_rank)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([f"task._target_={__name__}.unfreezing"], "True on 0.weight in mid-run, but no optimizer"),
        ([f"task._target_={__name__}.freezing"], "False on 2.weight"),
        ([f"task._target_={__name__}.freezing", "hardware=fsdp_cpu"], "False on 2.weight"),
        ([f"hooks.a._target_={__name__}.Freezing", "hardware=ddp_cpu"], "hooks.a.after_update.*False on 0.weight"),
        ([f"hooks.a._target_={__name__}.Freezing", "hardware=fsdp_cpu"], "hooks.a.after_update.*False on 0.weight"),
    ],
)
def test_a_change_of_requires_grad_stops_the_run_with_the_cause(overrides, cause):
    with pytest.raises(RunError, match=cause):
        fit("run", "data=points", "model=small", "task=denoising", *overrides)
    assert summary("run")["step"] == 2


def test_a_layer_that_a_task_freezes_only_during_its_call_is_trained_as_asked():
    fit(
        "run", "data=points", "model=small", "task=denoising", f"task._target_={__name__}.pausing", "checkpoint.every=1"
    )
    first, second, third = (checkpoint("run", f"step_*0{step}.pt")["model"]["0.weight"] for step in (1, 2, 3))
    assert torch.equal(first, second) and not torch.equal(second, third)
