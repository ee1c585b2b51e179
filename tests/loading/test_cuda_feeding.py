"""Images reach a GPU as bytes, from as many workers as there are spare cores."""

import pytest
import torch
from features import FEATURES
from helpers import assert_close_runs, fit

from trainer.parallel.device import Device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
IMAGES = [line for line in FEATURES["images as bytes, from workers"] if "workers" not in line]


def test_images_cross_as_bytes_and_give_the_cpus_run(monkeypatch):
    fit("cpu", *IMAGES)
    crossed, put = [], Device.put
    monkeypatch.setattr(Device, "put", lambda self, batch: crossed.append(batch) or put(self, batch))
    fit("gpu", *IMAGES, "hardware=gpu", "hardware.workers=0")
    assert [batch[0].dtype for batch in crossed if len(batch[0]) == 8].count(torch.uint8) == 12
    assert_close_runs("cpu", "gpu")


def test_image_files_get_the_spare_cores(capsys):
    fit("run", *IMAGES, "hardware=gpu")
    assert "loader worker" in capsys.readouterr().out
    fit("own", "hardware=gpu")
    assert "loader worker" not in capsys.readouterr().out
