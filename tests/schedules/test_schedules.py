import math

import pytest
import torch
from helpers import column, fit, options
from torch.optim import lr_scheduler

from trainer import schedules

QUIET = ["eval.every=null", "checkpoint.every=null", "data=points", "model=mlp", "model.width=4"]
FROM_TORCH = {
    "step": lambda o: lr_scheduler.StepLR(o, 4, 0.1),
    "multistep": lambda o: lr_scheduler.MultiStepLR(o, [6, 9], 0.1),
    "onecycle": lambda o: lr_scheduler.OneCycleLR(o, 0.01, total_steps=12, cycle_momentum=False),
    "cosine_annealing": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.99),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=4), lr_scheduler.CosineAnnealingLR(o, 8)], [4]
    ),
}


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


def decaying(shape, end=40, final=1e-5):
    return lambda t: final + (PEAK - final) * shape(min(1, (t - 5) / (end - 5)))


def stages(t):
    if t < 4:
        return 1e-7 + (PEAK - 1e-7) * t / 4
    return PEAK if t < 20 else PEAK * (1e-5 / PEAK) ** ((t - 20) / 20)


# The keys of `scheduler`, its rate at t < 5, and its rate from there on. Update k has t = k − 1.
PEAK, LCM = 1e-3, "start_lr=1e-7 final_lr=1e-5"
FROM_ZERO, FROM_A_STEP, FROM_LCMS = (
    (lambda t: PEAK * t / 5),
    (lambda t: PEAK * (t + 1) / 5),
    (lambda t: 1e-7 + (PEAK - 1e-7) * t / 5),
)
FORMULAS = {
    "constant start_lr=0.0": (FROM_ZERO, lambda t: PEAK),
    "cosine start_lr=0.0 final_lr=1e-5": (FROM_ZERO, decaying(cosine)),
    "linear final_lr=1e-5 decay_end_steps=30": (FROM_A_STEP, decaying(lambda share: 1 - share, 30)),
    "cosine final_lr=1e-5 decay_end_steps=30": (FROM_A_STEP, decaying(cosine, 30)),
    "cosine final_lr=1e-5 decay_end_steps=30 warmup_from_zero=false": (lambda t: PEAK, decaying(cosine, 30)),
    "myle start_lr=1e-7": (FROM_LCMS, lambda t: PEAK * math.sqrt(5 / t)),
    f"cosine {LCM} decay_end_steps=41": (FROM_LCMS, decaying(cosine, 41)),
    f"polynomial {LCM} power=200": (FROM_LCMS, decaying(lambda share: (1 - share) ** 200)),
    f"wsd {LCM} decay=exponential stage_ratio=[0.1,0.4,0.5]": (stages, stages),
}


@pytest.mark.parametrize("case", FORMULAS)
def test_the_rates_are_the_formulas(case):
    (name, *keys), expected = case.split(), [FORMULAS[case][t >= 5](t) for t in range(40)]
    common = [*QUIET, f"scheduler={name}", f"optimizer.lr={PEAK}", "train.max_steps=40"]
    common += ["scheduler.warmup_steps=5"] * (name != "wsd")
    fit("run", *common, *(f"scheduler.{key}" for key in keys))
    assert column("run", "lr") == pytest.approx(expected, rel=1e-6, abs=0)
    if "start_lr=1e-7" in keys:
        fit("recipe", "recipe=lcm", *common)
        assert column("recipe", "lr") == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("name", options("scheduler"))
def test_every_option_moves_once_per_update_and_keeps_each_groups_ratio(name):
    common = [*QUIET, f"scheduler={name}", "optimizer=gmuon", "optimizer.lr=0.01", "optimizer.adamw_lr=0.002"]
    common += ["param_groups.rules=[{name:head,match:head.weight,lr_scale:3}]"]
    fit("whole", *common)
    fit("split", *common, "train.effective_batch_size=8", "train.batch_size=3")
    rates = column("whole", "lr")
    assert rates == column("split", "lr") and len(rates) == 12
    assert max(rates) == pytest.approx(0.01, rel=0.05) and min(rates) >= 0
    for group, ratio in (("muon", 1), ("adam_no_decay", 0.2), ("head", 0.6)):
        assert column("whole", f"lr/{group}") == pytest.approx([rate * ratio for rate in rates])


@pytest.mark.parametrize("name", FROM_TORCH)
def test_torchs_schedulers_give_their_own_rates(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    scheduler, expected = FROM_TORCH[name](optimizer), []
    for _ in range(12):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    fit("run", *QUIET, f"scheduler={name}", "optimizer.lr=0.01")
    assert column("run", "lr") == pytest.approx(expected)


def test_stepping_per_epoch():
    fit(
        "run",
        *QUIET,
        "scheduler=exponential",
        "scheduler.gamma=0.5",
        "scheduler.interval=epoch",
        "optimizer.lr=0.01",
    )
    assert column("run", "lr") == [0.01] * 5 + [0.005] * 5 + [0.0025] * 2


def test_plateau_follows_the_objective():
    fit("run", "scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.9", "optimizer.lr=0.01")
    assert column("run", "lr") == [0.01] * 8 + [0.005] * 4


def test_lengths_in_epochs_and_ratios():
    common = [*QUIET, "scheduler=linear", "optimizer.lr=0.01", "train.max_epochs=4"]
    fit(
        "epochs",
        *common,
        "scheduler.warmup_epochs=0.9",
        "scheduler.decay_end_epoch=2.5",
        "scheduler.final_lr_ratio=0.2",
    )
    expected = [0.0025, 0.005, 0.0075, 0.01] + [0.01 - 0.001 * i for i in range(8)] + [0.002] * 8
    assert column("epochs", "lr") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("decay", "middle"),
    [
        ("linear", 0.775),
        ("cosine", 0.1 + 0.45 * (1 + math.sqrt(0.5))),
        ("sqrt", 0.55),
        ("exponential", 0.1**0.25),
    ],
)
def test_wsd(decay, middle):
    curve = schedules.wsd(1.0, 103, decay=decay, final_lr=0.1, warmup_steps=10)  # stages of 5, 77 and 20
    assert [curve(t) for t in (0, 9, 10, 82, 87, 102)] == pytest.approx([0.1, 1, 1, 1, middle, 0.1])


@pytest.mark.parametrize(("ratio", "steps", "warmup"), [(0.05, 4, 1), (0.05, 50, 3), (0.05, 49, 2), (0, 50, 1)])
def test_a_ratio_rounds_to_the_nearest_update(ratio, steps, warmup):
    assert schedules.constant(1.0, steps, warmup_ratio=ratio)(0) == 1 / warmup


def test_a_hold_and_phases_of_no_length():
    assert [schedules.linear(1.0, 6, warmup_steps=0, decay_start_steps=4)(t) for t in range(6)] == [
        1,
        1,
        1,
        1,
        1,
        0.5,
    ]
    assert [schedules.cosine(1.0, 4, warmup_steps=2, decay_end_steps=1)(t) for t in range(4)] == [
        0.5,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("myle", {"warmup_steps": 0}, "1 or more"),
        ("cosine", {"start_lr": 2}, "start_lr=2 is above the peak learning rate 1"),
        ("cosine", {"warmup_steps": -1}, "warmup_steps=-1"),
        ("cosine", {"warmup_steps": 1, "warmup_ratio": 0.1}, "alternatives"),
        ("cosine", {"warmup_epochs": 1}, "known length"),
        ("wsd", {"final_lr": 1}, "below the peak"),
        ("wsd", {"decay": "exponential"}, "above 0"),
        ("wsd", {"stage_ratio": [0.5, 0.5, 0.5]}, "sum to 1"),
        ("wsd", {"warmup_steps": 90}, "runs into the decay"),
    ],
)
def test_bad_settings_are_named(name, keys, message):
    with pytest.raises(ValueError, match=message):
        getattr(schedules, name)(1.0, 100, **keys)
