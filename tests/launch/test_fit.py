"""Tasks and test sets as objects, a task that is made from the model, and a LightningModule as the model."""

import copy

import pytest
import research
import torch
import torch.nn.functional as F
import toys
from helpers import POINTS, checkpoint, fit
from safetensors.torch import load_file
from torch import nn

import trainer
from trainer import UsageError
from trainer.cli.export import main as export
from trainer.loading.order import Order

TEST = toys.Points(13, seed=2)


@pytest.mark.parametrize("hardware", ["cpu", "ddp_cpu"])
@pytest.mark.slow
def test_a_given_task_is_trained_in_place_and_a_given_test_set_is_scored(hardware):
    model, task, data = toys.Net(), toys.Tempered(), toys.Tokens(13, seed=2)
    result = fit("run", f"hardware={hardware}", model=model, task=task, test_data=data)
    loss, count, _ = task(model, (data.inputs, data.targets))
    assert task.log_temperature != 0 and result["test/loss"] == pytest.approx(loss.item() / count)
    with pytest.raises(UsageError, match="this run's task was an object"):
        trainer.fit(["resume=run"], model=model)
    assert trainer.fit(["resume=run", "train.max_steps=13"], model=toys.Net(), task=toys.Tempered())["step"] == 13


@pytest.mark.parametrize(
    ("keys", "objects", "message"),
    [
        (["task=classification"], {"task": toys.plain_task}, "the task is given as an object"),
        ([], {"task": toys.Tempered}, "Give an object"),
        (["data.test={_target_:toys.Points}"], {"test_data": TEST}, "Drop one"),
    ],
)
def test_an_object_beside_its_config_is_refused(keys, objects, message):
    with pytest.raises(UsageError, match=message):
        fit("run", *POINTS, *keys, **objects)


def test_rows_of_any_number_a_sample_are_collected_in_order():
    fit("run", "task=nodes", "eval.predictions=true", "hardware=ddp_cpu")
    targets = toys.Tokens(21, seed=1).targets
    assert torch.equal(load_file("run/predictions/val.safetensors")["target"], targets[targets != -100])


class Taught(nn.Module):
    def __init__(self, model, out_features):
        super().__init__()
        self.teacher, self.head = copy.deepcopy(model), nn.Linear(5, out_features)

    def forward(self, model, batch):
        return toys.plain_task(lambda x: self.head(model(x) + self.teacher(x.flip(1))), batch)


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
def test_a_module_of_the_task_is_exported_and_loaded(hardware, capsys):
    task = [f"task._target_={__name__}.Taught", "~task.label_smoothing", "~task.shift_labels"]
    fit("run", *POINTS, *task, f"hardware={hardware}", "train.ema_decay=0.5")
    for ema, part in ((False, "task"), (True, "task_ema")):
        saved = {key[8:]: value for key, value in checkpoint("run")[part].items() if key.startswith("teacher.")}
        assert export(["run", "teacher.safetensors", "--module=task.teacher", *["--ema"] * ema]) == 0
        research.mlp().load_state_dict(exported := load_file("teacher.safetensors"))
        loaded = dict(trainer.load("run", ema, module="task.teacher").state_dict())
        torch.testing.assert_close((exported, loaded), (saved, saved), rtol=0, atol=0)
    assert torch.equal(trainer.load("run", module="2").weight, checkpoint("run")["model"]["2.weight"])
    assert export(["run", "a.safetensors", "--module=task.teecher"]) == 2
    assert "Did you mean task.teacher?" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"has no module teacher\..* It has 0, 2, task.teacher, task.head"):
        trainer.load("run", module="teacher")


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_is_trained_bit_for_bit_as_lightning_trains_it():
    """As docs/lightning.md says."""
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.cross_entropy(self.layers(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3, fused=True)

    def task(model, batch):
        return model.training_step(batch, 0) * len(batch[0]), len(batch[0]), {}

    data, ours, theirs = toys.Points(40), Module(), Module()
    keys = ["optimizer.lr=0.01", "scheduler=noop", "train.clip_grad_norm=null", "param_groups.no_decay=false"]
    fit("run", *keys, model=ours, task=task, train_data=data)
    order = [Order(40, 8, True, 0).batch(step)[0].tolist() for step in range(12)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(
        theirs, torch.utils.data.DataLoader(data, batch_sampler=order)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
