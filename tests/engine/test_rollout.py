"""Rollouts, against a plain loop. That they are the same run on any ranks is in test_same_run.py."""

import signal
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch
from features import ROLLOUTS
from helpers import assert_same_run, checkpoint, column, command, fit, hook, summary
from language_parts import save_model
from research import Guessing, mlp
from torch import nn
from toys import Points, is_training

import trainer
from trainer import UsageError
from trainer.loading.rollout_samples import stack

PLAIN = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "optimizer.weight_decay=0", "scheduler=noop"]
PLAIN += ["train.clip_grad_norm=null"]


class Step(NamedTuple):
    x: torch.Tensor
    y: float
    number: int


class Chasing:
    """Makes two samples of each point, with targets near the model's own outputs."""

    def __init__(self):
        self.trained_on = []

    def rollout(self, model, batch, context):
        assert not (model.training or torch.is_grad_enabled())
        targets = model(batch[0])[:, 0] + batch[0][:, 0]
        samples = [
            Step(x, np.float32(y + shift), 0) for x, y in zip(batch[0], targets, strict=True) for shift in (0, 1)
        ]
        return samples, {"y": (targets.sum(), len(targets)), "above": (batch[0][:, 0] > 0).sum()}

    def prepare(self, samples):
        mean = np.mean([sample.y for sample in samples])
        return [Step(x, y - mean, number) for number, (x, y, _) in enumerate(samples)]

    def __call__(self, model, batch):
        if is_training(model):
            self.trained_on.append(batch.number.tolist())
        return (model(batch.x)[:, 0] - batch.y).square().sum(), len(batch.y), {}


def chase(folder, *overrides, task=None, **objects):
    torch.manual_seed(0)
    objects = {"model": nn.Linear(5, 1), "train_data": Points(6), "task": task or Chasing()} | objects
    keys = [*PLAIN, "train.rollout.samples=6", "train.rollout.updates=3", *overrides]
    return fit(folder, *keys, **objects), objects["model"]


def test_the_run_is_a_plain_loop():
    result, model = chase("run", "train.effective_batch_size=12", "train.batch_size=5", val_data=Points(7, seed=1))
    torch.manual_seed(0)
    plain, x, logged = nn.Linear(5, 1), Points(6).x, []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(4):
        made = plain(x)[:, 0].detach() + x[:, 0]
        targets = torch.cat([made, made + 1])
        logged.append(made.mean().item())
        for _ in range(3):
            optimizer.zero_grad()
            (plain(x.repeat(2, 1))[:, 0] - (targets - targets.mean())).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert column("run", "rollout/y") == pytest.approx(logged, abs=1e-6)
    assert column("run", "epoch")[-1] == 4
    held_out = Points(7, seed=1).x
    assert result["val/y"] == pytest.approx((plain(held_out)[:, 0] + held_out[:, 0]).mean().item(), abs=1e-6)
    assert result["val/above"] == (held_out[:, 0] > 0).sum().item() / 7 and result["best"] is None


def test_the_samples_are_shuffled_anew_each_time_that_they_run_out():
    chase("run", "train.max_steps=3", task=(task := Chasing()))
    order = [number for batch in task.trained_on for number in batch]
    assert Counter(order[:12]) == Counter(order[12:]) == Counter(range(12)) and order[:12] != order[12:]


def test_named_tuples_and_numpys_numbers_resume_bit_for_bit():
    chase("unbroken"), chase("run", "train.max_steps=4")
    torch.manual_seed(0)
    trainer.fit(["resume=run", "train.max_steps=12"], nn.Linear(5, 1), Points(6), task=Chasing())
    torch.testing.assert_close(checkpoint("run")["model"], checkpoint("unbroken")["model"], rtol=0, atol=0)
    assert checkpoint("run")["rollout"] is None and checkpoint("run", "step_*4*")["rollout"]


def test_a_rollout_may_keep_nothing():
    class Picky(Chasing):
        def rollout(self, model, batch, context):
            samples, metrics = super().rollout(model, batch, context)
            return [sample for sample in samples if sample.x[0] > 1], metrics

    result, _ = chase("run", "train.rollout.samples=2", task=Picky(), train_data=Points(20))
    assert result["step"] == 12 and result["skipped_updates"] % 3 == 0 < result["skipped_updates"]


def test_a_branch_within_a_rollout_may_take_another_batch():
    fit("run", *ROLLOUTS)
    branch = ["resume=run/checkpoints/step_00000004.pt", "train.effective_batch_size=4", "hydra.run.dir=branch"]
    assert trainer.fit(branch)["step"] == 12
    assert column("branch", "epoch") == pytest.approx(column("run", "epoch")[4:])


def test_what_has_unequal_lengths_stays_a_list():
    samples = [{"a": torch.ones(size), "b": (torch.ones(2), "text", [1] * size), "c": size} for size in (1, 2)]
    expected = {"a": [torch.ones(1), torch.ones(2)], "c": torch.tensor([1, 2])}
    batch = stack(samples)
    torch.testing.assert_close({name: batch[name] for name in expected}, expected)
    assert batch["b"][0].shape == (2, 2) and batch["b"][1:] == (["text", "text"], [[1], [1, 1]])


class Counting(nn.Module, Guessing):
    forward = Guessing.__call__

    def __init__(self):
        super().__init__()
        self.draws_globally = False
        self.register_buffer("seen", torch.zeros(()))

    def rollout(self, model, batch, context):
        self.seen += len(batch[0])
        return super().rollout(model, batch, context)


def returning(result):
    return type("Task", (Chasing,), {"rollout": lambda *_: result, "prepare": None})()


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (Chasing(), [], r"Set train\.rollout\.samples"),
        (Chasing(), ["train.rollout.updates=2"], r"no effect without train\.rollout\.samples"),
        (Chasing().__call__, ["train.rollout.samples=4"], "needs a task with a method rollout"),
        (Chasing(), ["train.rollout.samples=41"], r"Lower train\.rollout\.samples"),
        (Chasing(), ["train.rollout.samples=4", "eval.patience=2"], r"val/loss is not a metric.*val/y"),
        (returning([1]), ["train.rollout.samples=4"], "must return"),
        (returning(([1], {"reward": 0.5})), ["train.rollout.samples=4"], "reward has no count"),
        (returning(([], {})), ["train.rollout.samples=4"], "made no samples from 32"),
        (returning(([object()], {})), ["train.rollout.samples=4"], "A checkpoint cannot hold"),
        (Counting(), ["train.rollout.samples=4", "hardware=ddp_cpu", "dry_run=true"], r"changes task\.seen"),
    ],
)
def test_a_mistake_is_refused_before_the_run(task, overrides, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        fit(tmp_path / "run", *overrides, model=mlp(), task=task, train_data=Points(), val_data=Points(5, seed=1))
    assert not (tmp_path / "run").exists()


def test_a_task_may_have_a_helper_of_that_name():
    class Simulator:
        def rollout(self, model, state, steps):
            return state if steps == 0 else self.rollout(model, model(state), steps - 1)

        def __call__(self, model, batch):
            return self.rollout(model, batch[0], 2).square().sum(), len(batch[0]), {}

    assert fit("run", model=mlp(), task=Simulator(), train_data=Points())["step"] == 12


class Continuing:
    """Generates with transformers, for as many tokens as each call happens to need."""

    def rollout(self, model, batch, context):
        made = model.generate(
            batch[0], do_sample=True, max_new_tokens=6, eos_token_id=list(range(90)), pad_token_id=0, use_cache=True
        )
        return [{"tokens": row, "weight": row[-1] % 3 - 1.0} for row in made], {"length": (made.numel(), len(made))}

    def __call__(self, model, batch):
        losses = [model(row[None], labels=row[None]).loss for row in batch["tokens"]]
        return torch.stack(losses) @ batch["weight"], len(losses), {}


@pytest.mark.parametrize("lora", [[], pytest.param(["model.lora_rank=2"], marks=pytest.mark.slow)])
def test_transformers_generates_inside_a_sharded_rollout_though_a_rank_has_no_call(lora):
    pytest.importorskip("peft")
    keys = [
        "model=hf_causal_lm",
        f"model.name={save_model('base')}",
        "model.vocab_size=280",
        *lora,
        *PLAIN,
        "train.max_steps=4",
    ]
    keys += ["task=denoising", f"task._target_={__name__}.Continuing", "train.ema_decay=0.5", "eval.max_samples=6"]
    keys += ["train.rollout.samples=6", "train.rollout.batch_size=2", "train.rollout.updates=2", "log.sample_tokens=0"]
    one, sharded = fit("one", *keys), fit("sharded", *keys, "hardware=fsdp_cpu")
    torch.testing.assert_close(checkpoint("sharded")["model"], checkpoint("one")["model"], rtol=0, atol=1e-5)
    assert [one[key] for key in ("val/length", "val_ema/length")] == [sharded["val/length"], sharded["val_ema/length"]]


@pytest.mark.parametrize("hardware", [["hardware=ddp_cpu"], ["hardware=fsdp_cpu", "hardware.precision=bf16"]])
def test_two_ranks_resume_bit_for_bit_within_a_rollout(hardware):
    keys = [*ROLLOUTS, *hardware, "task.draws_globally=true", hook("stop", "At", step=3, action="SIGTERM", once="once")]
    assert command("hydra.run.dir=run", *keys) == 128 + signal.SIGTERM and summary("run")["step"] % 3
    trainer.fit(["resume=run"]), fit("unbroken", *keys)
    assert_same_run("run", "unbroken")
