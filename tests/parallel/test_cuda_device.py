"""What only a CUDA GPU can show of devices and ranks."""

import pytest
import torch
from forked import start_process
from helpers import fit

from trainer.loading.workers import worker_options
from trainer.parallel.device import Device
from trainer.parallel.ranks import _introduce

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def use_the_gpu():
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_a_rank_can_use_cuda_after_the_fork_servers_imports():
    process = start_process(use_the_gpu)
    process.join()
    assert process.exitcode == 0


def test_expanded_tensors_reach_the_gpu_and_others_keep_their_layout():
    batch = [torch.arange(3).expand(4, 3), torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)]
    moved = Device(torch.device("cuda", 0), "fp32", 1).put(batch)
    torch.testing.assert_close([tensor.cpu() for tensor in moved], batch, rtol=0, atol=0)
    assert moved[0].is_cuda and moved[1].stride() == batch[1].stride()


def test_the_loader_pins_expanded_tensors():
    (batch,) = torch.utils.data.DataLoader([{"mask": torch.arange(3).expand(4, 3)}], **worker_options(1, pin=True))
    assert batch["mask"].is_pinned() and batch["mask"].tolist() == [[0, 1, 2]] * 4


def test_a_gpu_has_a_name_by_which_ranks_can_tell_it_from_another():
    assert len(_introduce(Device(torch.device("cuda", 0), "fp32", 1))["gpu"]) >= 32


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_run_starts_after_the_user_has_set_the_new_precision_flags(precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"  # monkeypatch would try to delete it
    try:
        assert fit("run", "hardware=gpu", f"hardware.precision={precision}")["status"] == "finished"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
