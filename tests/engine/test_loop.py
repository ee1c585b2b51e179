"""The loop against plain PyTorch, and against itself under other splits."""

import ast
import copy
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import assert_close_runs, assert_same_run, checkpoint, column, fit, lines, summary

import trainer
from trainer.errors import RunError


def recorded(path):
    return [torch.tensor(ast.literal_eval(line)) for line in Path(f"{path}.0").read_text().splitlines()]


def targets_of(inputs, data):
    return torch.stack([data.targets[(data.inputs == row).all(1)][0] for row in inputs])


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_weights_ema_and_metrics_equal_a_plain_loop(name):
    settings = ["optimizer.lr=0.02", "optimizer.weight_decay=0.1", "scheduler.warmup_steps=3", "seed=5"]
    more = {
        "sgd": ["optimizer.momentum=0.8", "optimizer.nesterov=false"],
        "adamw": ["optimizer.betas=[0.9,0.99]"],
    }
    result = fit(
        "run",
        f"optimizer={name}",
        *settings,
        *more[name],
        "task=scripted",
        "task.record=seen",
        "train.clip_grad_norm=0.9",
        "train.ema_decay=0.7",
        "log.every=2",
    )

    torch.manual_seed(5)
    model, data = toys.Net(), toys.Tokens()
    ema = copy.deepcopy(model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = (
        torch.optim.SGD(groups, momentum=0.8)
        if name == "sgd"
        else torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-3)
    )
    losses, counts, norms = [], [], []
    for t, inputs in enumerate(recorded("seen")):
        for group in groups:
            group["lr"] = 0.02 * ((t + 1) / 3 if t < 3 else (1 + math.cos(math.pi * (t - 3) / 9)) / 2)
        targets = targets_of(inputs, data)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.9).item())
        optimizer.step()
        for average, p in zip(ema.parameters(), model.parameters(), strict=True):
            average.data = 0.7 * average.data + 0.3 * p.data
        losses.append(loss.item())
        counts.append(int((targets != -100).sum()))

    assert len(losses) == 12 and max(norms) > 0.9
    torch.testing.assert_close(checkpoint("run")["model"], model.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(checkpoint("run")["ema"], ema.state_dict(), rtol=0, atol=1e-5)
    assert column("run", "grad_norm") == pytest.approx(norms[1::2], rel=1e-4)
    means = [(losses[i] * counts[i] + losses[i + 1] * counts[i + 1]) / sum(counts[i : i + 2]) for i in range(0, 12, 2)]
    assert column("run", "train/loss") == pytest.approx(means, rel=1e-4)
    val = toys.Tokens(21, seed=1)
    for prefix, net in (("val", model), ("val_ema", ema)):
        logits, targets = net(val.inputs).flatten(0, 1), val.targets.flatten()
        assert result[f"{prefix}/loss"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-4)
        accuracy = (logits.argmax(1) == targets)[targets != -100].float().mean().item()
        assert result[f"{prefix}/accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "gmuon"])
def test_passes_of_any_size_give_the_same_weights(optimizer):
    for size in (8, 4, 3, 1):  # in passes of one, every seventh has nothing to count
        fit(
            f"run{size}",
            f"optimizer={optimizer}",
            "train.effective_batch_size=8",
            f"train.batch_size={size}",
            "train.max_steps=20",
            "data.train.noisy=true",
        )
        assert_close_runs("run8", f"run{size}")


def test_an_epoch_takes_every_sample_once_and_a_short_last_batch_is_one_update():
    fit(
        "run",
        "data.train.size=21",
        "train.drop_last=false",
        "train.max_epochs=2",
        "task=scripted",
        "task.record=seen",
    )
    batches = recorded("seen")
    assert [len(batch) for batch in batches] == [8, 8, 5] * 2
    first, second = torch.cat(batches[:3]).tolist(), torch.cat(batches[3:]).tolist()
    assert sorted(first) == sorted(second) == sorted(toys.Tokens(21).inputs.tolist())
    assert first != second


def test_the_seed_alone_decides_the_samples_and_their_augmentation():
    variants = {
        "a": [],
        "b": ["optimizer=sgd", "scheduler=wsd", "hardware.workers=2", "model.dropout=0.5"],
        "c": ["seed=1"],
    }
    for name, overrides in variants.items():
        fit(name, "data.train.noisy=true", "task=scripted", f"task.record=seen_{name}", *overrides)
    a, b, c = (torch.cat(recorded(f"seen_{name}")) for name in variants)
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert len({tuple(row) for row in a[:, :3].tolist()}) > 80


def test_a_batch_with_nothing_to_count_is_skipped_and_moves_nothing():
    common = ["train.effective_batch_size=1", "train.max_steps=34", "scheduler=linear", "train.ema_decay=0.5"]
    result = fit("run", *common)  # 6 of the 40 samples count nothing
    assert result["step"] == 34 and result["skipped_updates"] in (4, 5, 6)
    assert checkpoint("run")["progress"]["position"] == 34 + result["skipped_updates"]
    fit("unskipped", *common, "data=points", "model=mlp")
    assert column("run", "lr") == column("unskipped", "lr")


def test_fifty_skipped_updates_in_a_row_fail_the_run():
    with pytest.raises(RunError, match="50 updates in a row"):
        fit("run", "data.train.blank=all")
    assert summary("run")["status"] == "failed" and summary("run")["skipped_updates"] == 50


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon", "rmsprop"])
def test_a_nan_never_reaches_the_weights_or_a_checkpoint(optimizer):
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 3))
    with pytest.raises(RunError, match="diverged"):
        fit(
            "run",
            "data=points",
            "data.train.nan_at=17",
            f"optimizer={optimizer}",
            "log.every=100",
            "eval.every=100",
            "checkpoint.every=6",
            model=model,
        )
    assert all(p.isfinite().all() for p in model.parameters())
    assert summary("run")["status"] == "failed" and "diverged" in summary("run")["error"]
    assert not list(Path("run").glob("checkpoints/*"))


def test_a_task_that_knows_its_targets_beforehand_gives_the_same_run_as_one_whose_count_is_read():
    common = ["train.effective_batch_size=2", "train.batch_size=1", "data.train.blank=[1,2,3,4,5,6,8,9,10,11,12]"]
    assert fit("asked", *common, "train.max_steps=30")["skipped_updates"] > 0
    fit("read", *common, "train.max_steps=30", "task=scripted")
    assert_close_runs("asked", "read")


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_an_overflow_skips_the_update_and_halves_the_scale(optimizer):
    result = fit(
        "run",
        "hardware.precision=fp16",
        f"optimizer={optimizer}",
        "train.effective_batch_size=2",
        "data=points",
        "model=mlp",
        "model.width=8",
        "task=regression",
        "data.train.regression=true",
    )
    assert result["skipped_updates"] > 0
    assert column("run", "loss_scale")[-1] == 2**16 / 2 ** result["skipped_updates"]
    assert checkpoint("run")["scheduler"]["last_epoch"] == 12
    assert {int(state["step"]) for state in checkpoint("run")["optimizer"]["state"].values() if "step" in state} == {12}


def test_a_fixed_loss_scale_is_removed_before_clipping_and_one_too_large_fails():
    fit("fp32", "optimizer=sgd")
    fit("fp16", "optimizer=sgd", "hardware.precision=fp16", "hardware.loss_scale=128")
    fit("bf16", "optimizer=sgd", "hardware.precision=bf16")
    for name in ("fp16", "bf16"):
        assert column(name, "grad_norm") == pytest.approx(column("fp32", "grad_norm"), rel=0.03)
        assert column(name, "grad_norm") != column("fp32", "grad_norm")
    with pytest.raises(RunError, match=r"50 updates in a row .* overflowed"):
        fit("huge", "hardware.precision=fp16", "hardware.loss_scale=1e12")


def test_the_run_folder_has_its_stated_files_and_keys():
    result = fit("run", "log.every=5", "checkpoint.keep=2", "optimizer=gmuon", "optimizer.adamw_lr=1e-3")
    assert result == summary("run")
    assert {
        "lr",
        "effective_batch_size",
        "world_size",
        "train_seconds",
        "versions",
        "git_commit",
    } <= result.keys()
    assert [(r["step"], "val/loss" in r) for r in lines("run")] == [
        (4, True),
        (5, False),
        (8, True),
        (10, False),
        (12, False),
        (12, True),
    ]
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "best.pt",
        "step_00000008.pt",
        "step_00000012.pt",
    ]
    assert result["best"]["val/loss"] == min(column("run", "val/loss"))
    assert torch.load("run/checkpoints/best.pt")["step"] == result["best"]["step"]
    assert column("run", "lr/adam") == pytest.approx([lr * 1e-3 / result["lr"] for lr in column("run", "lr")])
    assert column("run", "val/perplexity") == pytest.approx([math.exp(x) for x in column("run", "val/loss")])


def test_diagnostics_measure_the_update_and_change_nothing():
    common = ["optimizer=gmuon", "checkpoint.every=1", "train.max_steps=3", "scheduler=noop"]
    fit("on", *common, "log.diagnostics=true")
    fit("off", *common)
    torch.testing.assert_close(checkpoint("on")["model"], checkpoint("off")["model"], rtol=0, atol=0)
    old, new = (torch.load(f"on/checkpoints/step_0000000{step}.pt")["model"] for step in (2, 3))
    old, new = (torch.cat([state["up.weight"].flatten(), state["down.weight"].flatten()]) for state in (old, new))
    assert column("on", "update_ratio/muon")[-1] == pytest.approx(float((new - old).norm() / old.norm()), rel=1e-4)
    assert 0 < column("on", "orthogonality_error/muon")[-1] < 1
    assert not column("off", "update_ratio/muon")


def test_evaluating_and_logging_do_not_disturb_training():
    fit("often", "model.dropout=0.3", "eval.every=1", "train.ema_decay=0.9")
    fit("once", "model.dropout=0.3", "eval.every=null", "log.every=null")
    torch.testing.assert_close(checkpoint("often")["model"], checkpoint("once")["model"], rtol=0, atol=0)


def test_one_run_repeats_exactly():
    for name in ("one", "other"):
        fit(name, "model.dropout=0.3", "data.train.noisy=true", "optimizer=gmuon")
    assert_same_run("one", "other")


def test_a_scheduler_of_timms_is_stepped():
    schedulers = pytest.importorskip("timm.scheduler")
    Path("conf/scheduler").mkdir(parents=True)
    Path("conf/scheduler/timm.yaml").write_text("{_target_: timm.scheduler.CosineLRScheduler, t_initial: 3}")
    keys = ["--config-dir", "conf", "scheduler=timm", "scheduler.interval=epoch", "optimizer.lr=0.1", "log.every=1"]
    keys += ["task=classification", "train.max_epochs=3", "wandb.mode=disabled", "hydra.run.dir=run"]
    trainer.fit(keys, model=torch.nn.Linear(5, 3), train_data=toys.Points(32))
    plain, rates = torch.optim.SGD([torch.zeros(1)], 0.1), []
    scheduler = schedulers.CosineLRScheduler(plain, t_initial=3)
    for epoch in range(3):
        scheduler.step(epoch)
        rates.append(plain.param_groups[0]["lr"])
    assert column("run", "lr") == pytest.approx(rates)


def test_a_test_set_that_does_not_fit_is_refused_before_the_run():
    wide = torch.utils.data.TensorDataset(torch.randn(4, 6), torch.zeros(4).long())
    with pytest.raises(trainer.UsageError, match=r"data\.test does not fit the model"):
        fit("run", "task=classification", model=torch.nn.Linear(5, 3), train_data=toys.Points(), test_data=wide)
    assert not Path("run").exists()


def test_the_speed_and_the_time_left_leave_out_the_first_update(monkeypatch, capsys):
    class Clock:
        """Each update takes a second, but the first an hour."""

        now = 0.0
        perf_counter = monotonic = classmethod(lambda clock: clock.now)

    def task(model, batch, context):
        Clock.now += toys.is_training(model) * (1 if context.step else 3600)
        return toys.plain_task(model, batch)

    for module in ("engine.diagnostics", "tracking.console"):
        monkeypatch.setattr(f"trainer.{module}.time", Clock)
    fit("run", "log.every=4", task=task, model=torch.nn.Linear(5, 3), train_data=toys.Points())
    assert re.search(r"step 4/12 .* 8 samples/s  0:00:08 left", capsys.readouterr().out)
