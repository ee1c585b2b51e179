import copy

import pytest
import torch
from helpers import checkpoint, column, command, fit
from torch import nn

import trainer
from trainer.models.gpt import GPT
from trainer.tasks import Classification

float8 = pytest.importorskip("torchao.float8")
SGD = [
    "optimizer=sgd",
    "optimizer.lr=0.1",
    "optimizer.momentum=0",
    "optimizer.nesterov=false",
    "optimizer.weight_decay=0",
]
SGD += ["scheduler=constant", "scheduler.warmup_steps=0", "train.clip_grad_norm=null", "train.max_steps=3"]
SMALL = ["model=gpt", "model.n_embd=32", "model.n_layer=2", "hardware.float8=true", "train.batch_size=4", *SGD]


def test_the_run_is_a_plain_loop_over_torchaos_own_layers_and_is_scored_without_them(capsys):
    batches = []

    def task(model, batch):
        batches.extend([batch] * model.training)
        return Classification(class_axis=-1)(model, batch)

    model = GPT(11, n_layer=2, n_embd=32)
    plain = copy.deepcopy(model)
    result = fit("run", *SGD, "hardware.float8=true", model=model, task=task)
    assert "the scales of float8" in " ".join(capsys.readouterr().out.split())

    config = float8.Float8LinearConfig(emulate=True, pad_inner_dim=True)
    float8.convert_to_float8_training(plain.blocks, config=config)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for x, y in batches[-3:]:
        nn.functional.cross_entropy(plain(x).flatten(0, 1), y.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(checkpoint("run")["model"], plain.state_dict(), rtol=0, atol=2e-4)
    scored = fit("scored", "eval.only=true", "train.init_from=run/checkpoints/step_00000003.pt", model=model, task=task)
    assert scored["val/loss"] == result["val/loss"]


def test_float8_changes_the_loss_a_little():
    fit("narrow", *SMALL)
    fit("wide", *SMALL, "hardware.float8=false")
    gap = abs(column("narrow", "train/loss")[-1] - column("wide", "train/loss")[-1])
    assert 0 < gap < 0.02 and isinstance(trainer.load("narrow"), GPT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [["hardware.compile=true"], ["hardware=fsdp_cpu", "hardware.recompute=true"]], ids=["compiled", "shards"]
)
def test_it_combines_with_the_other_transforms_in_bf16(more):
    fit("plain", *SMALL, "hardware.precision=bf16")
    fit("other", *SMALL, "hardware.precision=bf16", *more)
    assert column("other", "train/loss") == pytest.approx(column("plain", "train/loss"), abs=5e-3)


def test_a_model_without_such_layers_is_refused(capsys):
    assert command("model=deep", "hardware.float8=true") == 2
    assert "multiples of 16" in capsys.readouterr().err
