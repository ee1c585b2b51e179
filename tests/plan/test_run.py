import pytest
from plans import plan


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
