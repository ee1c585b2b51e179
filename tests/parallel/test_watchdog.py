import threading

import pytest

from trainer.parallel.watchdog import watching


def test_a_probe_that_never_returns_is_reported():
    released, stalled = threading.Event(), threading.Event()
    with watching(released.wait, 0.2, stalled.set):
        assert stalled.wait(30)
    released.set()


def fail():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize("probe", [lambda: None, fail], ids=["answers", "fails"])
def test_a_gpu_that_answers_or_fails_has_not_hung(probe):
    stalled = threading.Event()
    with watching(probe, 0.5, stalled.set):
        assert not stalled.wait(0.8)
