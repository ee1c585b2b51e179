import pytest
from plans import plan


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        (["optimizer.lr=0.01"], 0.01),
        (["optimizer.blr=0.01"], 0.01 * 64 / 256),
        (["optimizer.blr=0.01", "optimizer.lr=0"], 0.01 * 64 / 256),
        (["optimizer.blr=0.01", "lr_scaling.rule=sqrt"], 0.005),
        (["optimizer.blr=0.01", "lr_scaling.rule=none"], 0.01),
        (["optimizer.blr=0.01", "lr_scaling.reference_batch_size=32"], 0.02),
        (["experiment=tuned"], 0.02),
        (["experiment=tuned", "optimizer.blr=0.04"], 0.01),
        (["experiment=tuned", "optimizer=adamw"], 0.003),
        (["experiment=tuned", "recipe=lcm"], 0.02),
        (["optimizer=rmsprop"], 1e-3),
        (["optimizer=rmsprop", "optimizer.blr=0.4"], 0.1),
        (["recipe=swin"], 5e-4 * 64 / 512),
    ],
)
def test_the_peak_rate(overrides, rate):
    assert plan("train.effective_batch_size=64", *overrides).peak_lr == pytest.approx(rate)
