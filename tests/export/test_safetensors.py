import os
import stat
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import POINTS, fit
from language_parts import CHAT, save_model
from safetensors.torch import load_file

import trainer
from trainer import UsageError
from trainer.cli.export import main as export

CLASSES = [*POINTS, "task=classification"]


def loss_on(data, model):
    return pytest.approx(F.cross_entropy(model(data.x), data.y).item())


def test_a_run_folder_gives_the_weights_that_its_test_score_describes(capsys, caplog):
    result = fit("run", *CLASSES, "data.test={_target_:toys.Points,seed:6}", "optimizer.lr=0.01", "eval.mode=max")
    assert result["best"]["step"] == 4 and "those of step 4. Loading or exporting" in capsys.readouterr().out
    model = trainer.load("run")
    assert result["test/loss"] == loss_on(toys.Points(seed=6), model) and "best.pt (step 4)" in caplog.text
    assert export(["run", "a.safetensors"]) == 0 and "best.pt" in capsys.readouterr().out
    torch.testing.assert_close(load_file("a.safetensors"), model.state_dict())
    Path("run/checkpoints/best.pt").unlink(), Path("run/checkpoints/step_00000004.pt").unlink()
    with pytest.raises(UsageError, match="that of step 4, whose checkpoint is damaged or missing"):
        trainer.load("run")


def test_exported_files_follow_the_umask():
    hf = ["model=hf_causal_lm", f"model.name={save_model('base')}", "data=chat", f"data.path={CHAT}"]
    fit("run", *hf, "model.lora_rank=2", "optimizer.lr=1e-3", "train.max_steps=1", "log.sample_tokens=0")
    before = os.umask(0o027)
    try:
        assert export(["run", "out/a", "--hf"]) == export(["run", "out/b", "--adapter"]) == 0
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").glob("*/*")} == {0o640}
