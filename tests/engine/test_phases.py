"""Further optimizers, against a plain loop with two."""

import ast
import copy
from pathlib import Path

import pytest
import research
import torch
from helpers import GAN, assert_same_run, checkpoint, column, command, fit, lines

import trainer


def test_phases_equal_a_plain_loop_with_two_optimizers(capsys):
    fit(
        "run",
        *GAN,
        *("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.5", "optimizer.nesterov=false", "scheduler=noop"),
        *("optimizer.weight_decay=0", "phases.critic.optimizer.weight_decay=0", "phases.critic.optimizer.blr=0.64"),
        *("phases.critic.optimizer.betas=[0.5,0.9]", "phases.critic.start_step=3", "phases.critic.every=2"),
        *("scheduler@phases.critic.scheduler=linear", "phases.critic.scheduler.warmup_steps=1"),
        *("train.clip_grad_norm=0.3", "train.ema_decay=0.5", "task.record=seen", "seed=3"),
    )

    torch.manual_seed(3)
    generator, critic = research.mlp(), research.mlp(5, 1)
    averaged = copy.deepcopy(critic)
    optimizers = {
        "main": torch.optim.SGD(generator.parameters(), 0.1, momentum=0.5),
        "critic": torch.optim.Adam(critic.parameters(), betas=(0.5, 0.9), eps=1e-3),
    }
    rates = iter([0.02, 0.02, 0.015, 0.01, 0.005])  # blr × 8/256, over the phase's own five updates
    passes = {call[:2]: call[2:] for call in map(ast.literal_eval, Path("seen").read_text().splitlines())}
    losses, norms = {"main": [], "critic": []}, {"main": [], "critic": []}
    for step in range(12):
        for phase in ["main", "critic"] if step in (3, 5, 7, 9, 11) else ["main"]:
            real, noise = map(torch.tensor, passes.pop((step, phase)))
            (group,) = optimizers[phase].param_groups
            group["lr"] = next(rates) if phase == "critic" else 0.1
            optimizers[phase].zero_grad()
            loss = research.gan_loss(generator, critic, real, noise, phase) / len(real)
            loss.backward()
            norms[phase].append(torch.nn.utils.clip_grad_norm_(group["params"], 0.3).item())
            optimizers[phase].step()
            losses[phase].append(loss.item())
        for average, p in zip(averaged.parameters(), critic.parameters(), strict=True):
            average.data = (average.data + p.data) / 2

    assert not passes and min(max(values) for values in norms.values()) > 0.3
    saved = checkpoint("run")
    torch.testing.assert_close(saved["model"], generator.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(saved["task"], critic.state_dict(prefix="critic."), rtol=0, atol=1e-5)
    torch.testing.assert_close(saved["task_ema"], averaged.state_dict(prefix="critic."), rtol=0, atol=1e-5)
    for key, values in {"train/loss": losses["main"], "train/critic/loss": losses["critic"]}.items():
        assert column("run", key) == pytest.approx(values, rel=1e-5)
    assert column("run", "grad_norm/critic") == pytest.approx(norms["critic"], rel=1e-4)
    assert column("run", "train/critic/size") == column("run", "train/size")[3::2]
    assert "critic: 85 parameters, from step 3 every 2 updates" in capsys.readouterr().out


def test_without_a_scheduler_the_rate_is_constant_and_rules_reach_each_phases_own_parameters():
    rules = "param_groups.rules=[{name:out,match:'*2.weight',lr_scale:0.5},{match:'task.critic.0.bias',frozen:true}]"
    fit("run", *GAN, "phases.critic.optimizer.lr=0.01", rules, "checkpoint.every=1", "train.max_steps=3")
    assert column("run", "lr/critic") == [0.01] * 3 and column("run", "lr/critic/out") == [0.005] * 3
    assert column("run", "lr/out") == pytest.approx([rate / 2 for rate in column("run", "lr")])
    first, last = torch.load("run/checkpoints/step_00000001.pt")["task"], checkpoint("run")["task"]
    assert [name for name in first if torch.equal(first[name], last[name])] == ["critic.0.bias"]


def test_a_phase_has_its_own_loss_scale_and_an_overflow_skips_it_alone(monkeypatch):
    loss = research.gan_loss
    monkeypatch.setattr(research, "gan_loss", lambda *a: loss(*a) * (100 if a[-1] == "critic" else 0.01))
    result = fit("unbroken", *GAN, "hardware.precision=fp16")
    skipped = result["skipped_updates/critic"]
    assert result["skipped_updates"] == 0 < skipped < 12
    assert (lines("unbroken", "lr")[-1]["loss_scale"], column("unbroken", "loss_scale/critic")[-1]) == (
        2**16,
        2**16 / 2**skipped,
    )
    states = checkpoint("unbroken")["phases"]["critic"]["optimizer"]["state"].values()
    assert {int(state["step"]) for state in states} == {12 - skipped}
    fit("broken", *GAN, "hardware.precision=fp16", "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")


def test_a_given_model_is_left_as_trainable_as_it_came():
    model = research.mlp()
    fit("run", *[line for line in GAN if "model" not in line], model=model)
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["phases.critic.match='task.critc.*'"], "Did you mean task.critic.*?"),
        (["phases.critic.match='*'"], "leave none to the main optimizer"),
        (["optimizer@phases.b.optimizer=sgd", "phases.b.match='task.critic.0.*'"], "both match task.critic.0.weight"),
        (["scheduler@phases.critic.scheduler=cosine", "phases.critic.scheduler.final_lr=5"], "phases.critic.scheduler"),
    ],
)
def test_a_mistake_in_a_phase_is_named(overrides, message, capsys):
    assert command(*GAN, *overrides) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())
