import pytest
import torch
import toys
from deep import Deep
from helpers import assert_same_run, checkpoint, fit

import trainer
from trainer.parallel import recompute

NOISY = ["model=deep", "model.dropout=0.2", "model.batchnorm=true", "train.max_steps=4", "train.ema_decay=0.5"]


@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu", "fsdp_cpu"])
@pytest.mark.slow
def test_recomputing_changes_nothing_under_dropout_and_batchnorm(hardware):
    fit("kept", *NOISY, f"hardware={hardware}")
    fit("recomputed", *NOISY, f"hardware={hardware}", "hardware.recompute=true")
    assert_same_run("kept", "recomputed")


def test_recomputing_keeps_fewer_activations():
    def kept(*overrides):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            fit(f"run{len(overrides)}", *NOISY, *overrides)
        return sum(sizes)

    assert kept("hardware.recompute=true") < 0.35 * kept()


def test_a_given_model_recomputes_for_that_run_only():
    fit("run", "train.max_steps=1", "hardware.recompute=true", model=(model := Deep()))
    assert not any("forward" in vars(module) for module in model.modules())


def test_torch_is_shown_a_named_input_and_so_the_device_of_its_generator(monkeypatch):
    seen, block, x = [], torch.nn.Linear(2, 2), torch.ones(2)
    run = torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(recompute, "checkpoint", lambda f, *args, **how: seen.extend(args) or run(f, *args, **how))
    recompute.recompute([block])
    block(input=x).sum().backward()
    assert seen[0] is x and block.weight.grad.tolist() == [[1, 1], [1, 1]]


class Noisy(torch.nn.Linear):
    def forward(self, x, context):
        return super().forward(x * context.randn(5))


def noisy_task(model, batch, context):
    return model[1](model[0](batch[0], context), context).square().sum(), len(batch[0]), {}


def test_recomputing_refuses_what_it_cannot_do():
    model, common = torch.nn.ModuleList([Noisy(5, 5), Noisy(5, 5)]), ["data=points", "hardware.recompute=true"]
    with pytest.raises(trainer.UsageError, match="draw it outside the block"):
        fit("noise", *common, "task=denoising", "task._target_=test_recompute.noisy_task", model=model)
    with pytest.raises(trainer.UsageError, match="no repeated blocks"):
        fit("flat", "hardware.recompute=true")


def test_weights_that_a_task_substitutes_are_those_of_the_second_pass_too():
    def maml(model, batch):
        own = dict(model.named_parameters())
        slopes = torch.autograd.grad(model(batch[0]).square().sum(), [*own.values()], create_graph=True)
        adapted = {name: p - 0.1 * slope for (name, p), slope in zip(own.items(), slopes, strict=True)}
        return torch.func.functional_call(model, adapted, batch[0]).square().sum(), len(batch[0]), {}

    for folder, setting in (("kept", "false"), ("again", "true")):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh()) for _ in range(2)))
        fit(folder, f"hardware.recompute={setting}", model=model, task=maml, train_data=toys.Points())
    torch.testing.assert_close(checkpoint("again")["model"], checkpoint("kept")["model"], rtol=0, atol=1e-6)
