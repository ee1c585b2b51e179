import pytest
from helpers import TESTS

from trainer.config.compose import Composer
from trainer.config.resolve import resolve
from trainer.plan.origin import Origin
from trainer.plan.run import plan_batch, plan_run

COMPOSER = Composer(str(TESTS / "conf"))


def config(*overrides):
    return resolve(COMPOSER.request(overrides))[0]


def plan(*overrides, ranks=1):
    resolved = config(*overrides)
    return plan_run(resolved, plan_batch(resolved, ranks), 1000, None, Origin())


@pytest.mark.parametrize(
    ("overrides", "ranks", "expected"),
    [
        ([], 2, (32, 16, 1, False)),
        (["train.effective_batch_size=8", "train.batch_size=3"], 1, (8, 3, 3, False)),
        (["train.effective_batch_size=10", "train.batch_size=4"], 3, (10, 4, 1, False)),
        (["train.effective_batch_size=9", "train.batch_size=8"], 1, (9, 5, 2, False)),
        (["train.effective_batch_size=8", "train.grad_accum=2"], 2, (8, 2, 2, False)),
        (["train.batch_size=4"], 2, (8, 4, 1, True)),
        (["train.batch_size=2", "train.grad_accum=3"], 2, (12, 2, 3, True)),
        (["train.grad_accum=2"], 1, (64, 32, 2, True)),
        (["train.effective_batch_size=8", "train.batch_size=2", "train.grad_accum=2"], 2, (8, 2, 2, False)),
    ],
)
def test_the_batch(overrides, ranks, expected):
    batch = plan(*overrides, ranks=ranks).batch
    assert (batch.effective, batch.micro, batch.grad_accum, batch.depends_on_ranks) == expected
