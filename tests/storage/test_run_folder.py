import shutil
from pathlib import Path

import pytest
import torch
from helpers import POINTS, assert_same_run, checkpoint, command, fit

import trainer
from trainer import UsageError
from trainer.cli.export import main as export


def names(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
def test_a_best_by_another_measure_and_the_end_of_an_extended_run_are_kept(hardware):
    fit("run", "checkpoint.keep=1", f"hardware={hardware}")
    best, suffix = checkpoint("run", "best*"), ".pt" if hardware == "cpu" else ""
    trainer.fit(["resume=run", "eval.max_samples=5", "train.max_steps=24"])
    assert names() == [name + suffix for name in ("best", "best_of_step_00000012", "step_00000012", "step_00000024")]
    torch.testing.assert_close(trainer.load(f"run/checkpoints/{names()[1]}").state_dict(), best["model"])


def test_a_url_is_no_folder_to_write_to(capsys):
    assert command("hydra.run.dir=s3://bucket/run") == command("-m", "hydra.sweep.dir=gs://bucket/a", "seed=0,1") == 2
    assert export(["run", "s3://bucket/a.safetensors"]) == 2
    assert capsys.readouterr().err.count("must be a local path") == 3 and not list(Path().iterdir())


def test_a_shard_from_another_step_is_damage():
    fit("run", "hardware=fsdp_cpu", "train.max_steps=8")
    shutil.copy("run/checkpoints/step_00000004/__1_0.distcp", "run/checkpoints/step_00000008")
    with pytest.raises(UsageError, match=r"damaged: __1_0\.distcp is not the file"):
        trainer.load("run/checkpoints/step_00000008")


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9, 0.99])
def test_a_config_that_is_cut_short_gives_way_to_the_checkpoints(kept):
    own = ["hooks.a={_target_:research.Sampler}", *POINTS, "task=denoising"]
    fit("unbroken", *own)
    fit("run", *own, "train.time_limit=1e-6")
    text = Path("run/config.yaml").read_text()
    Path("run/config.yaml").write_text(text[: int(len(text) * kept)])
    trainer.fit(["resume=run"])
    assert_same_run("unbroken", "run")


def test_the_advice_for_a_folder_that_cannot_be_written_works():
    fit("run", "train.time_limit=1e-6")
    Path("run/.lock").unlink()
    Path("run/.lock").symlink_to("absent/lock")  # no mode keeps root out
    with pytest.raises(UsageError, match="Cannot write to the run folder") as caught:
        trainer.fit(["resume=run"])
    assert trainer.fit([str(caught.value).split()[-1].rstrip(".")])["status"] == "finished"
