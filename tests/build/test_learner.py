"""Users' own models, data, tasks and optimizers, and the shipped ones through the engine."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import ENV, ROOT, assert_close_runs, assert_same_run, checkpoint, column, fit, options
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import trainer
from trainer import UsageError
from trainer.loading.inspect import digest
from trainer.loading.order import Order
from trainer.models.gpt import GPT
from trainer.parallel.device import Device, move

POINTS = ["data=points", "model=mlp", "model.width=8"]
SMALL = ["data=points", "model=small"]


def in_example(name, monkeypatch):
    shutil.copytree(ROOT / "examples" / name, "example")
    monkeypatch.chdir("example")
    monkeypatch.setattr(sys, "path", [*sys.path])
    (source,) = Path().glob("*.py")
    words = next(line for line in source.read_text().splitlines() if line.startswith("trainer-train")).split()
    return trainer.fit([*words[1:], "wandb.mode=disabled", "hydra.run.dir=run"])


def test_the_example_of_a_model_and_data(monkeypatch):
    assert in_example("own_model_and_data", monkeypatch)["val/accuracy"] > 0.95


def test_the_example_of_a_task(monkeypatch):
    assert in_example("own_task", monkeypatch)["val/accuracy"] > 0.95
    assert checkpoint("run")["task"]["log_scale"] > 1 and max(column("run", "lr/temperature")) == pytest.approx(
        0.03, rel=0.01
    )


@pytest.mark.slow
def test_the_example_of_fit_even_on_two_ranks_with_no_main_guard():
    script = [
        sys.executable,
        ROOT / "examples/fit_from_python/fit_line.py",
        "hardware=ddp_cpu",
        "wandb.mode=disabled",
    ]
    result = subprocess.run(script, env=ENV, capture_output=True, text=True)
    assert result.stdout.endswith("RMSE 0.1, weights [2.0, -1.0, 0.5]\n"), result.stderr


def test_dict_batches_a_collate_function_and_a_plain_function_as_task_give_the_same_run():
    fit("pairs", *POINTS)
    variants = {
        "dicts": ["data.train.as_dict=true"],
        "collated": ["data.collate={_target_:toys.stack_pairs}"],
        "dotted": ["data.collate._target_=toys.stack_pairs"],
        "function": ["task._target_=toys.plain_task", "~task.label_smoothing", "~task.shift_labels"],
    }
    for name, overrides in variants.items():
        fit(name, *POINTS, *overrides)
        assert_close_runs("pairs", name)
    fit("scaled", *POINTS, "data.collate={_target_:toys.stack_pairs,scale:3}")
    assert column("scaled", "train/loss") != column("pairs", "train/loss")


def test_regression_does_not_broadcast_a_column_against_a_vector():
    model, val = torch.nn.Linear(5, 1), toys.Points(21, seed=1, regression=True)
    result = fit("run", "data=points", "data.train.regression=true", "task=regression", model=model)
    errors = model(val.x)[:, 0].detach() - val.y
    assert (result["val/loss"], result["val/mae"]) == pytest.approx(
        (errors.square().mean().item(), errors.abs().mean().item()), rel=1e-5
    )


def test_top_5_and_label_smoothing():
    torch.manual_seed(0)
    model, data = torch.nn.Linear(5, 10), toys.Points(8)
    smoothed = torch.nn.functional.cross_entropy(model(data.x), data.y, label_smoothing=0.2).item()
    result = fit("run", "task=classification", "task.label_smoothing=0.2", model=model, train_data=data, val_data=data)
    logits = model(data.x).detach()
    assert column("run", "train/loss")[0] == pytest.approx(smoothed, rel=1e-5)
    assert result["val/loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, data.y).item(), rel=1e-5)
    assert result["val/accuracy_top5"] == ((logits > logits.gather(1, data.y[:, None])).sum(1) < 5).float().mean()


def test_labels_in_hugging_faces_style_must_be_shifted():
    tokens = toys.Tokens().inputs
    shifted = [(row, torch.cat([row[1:], torch.tensor([-100])])) for row in tokens]
    unshifted = [{"input_ids": row, "labels": row} for row in tokens]
    small = ["model=gpt", "model.n_layer=1", "model.n_embd=16"]
    with pytest.raises(trainer.UsageError, match="shift_labels"):
        fit("copy", *small, train_data=unshifted)
    fit("ours", *small, train_data=shifted)
    fit("theirs", *small, "task.shift_labels=true", train_data=unshifted)
    assert column("ours", "train/loss") == column("theirs", "train/loss")


def test_without_validation_data_the_objective_is_the_training_loss():
    result = fit("run", "data.val=null")
    assert result["best"] is None and checkpoint("run")["config"]["eval"]["metric"] == "train/loss"


def test_a_task_may_differentiate_inside_its_loss():
    class Penalty:
        def __call__(self, model, batch):
            inputs = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return slope.square().sum(), len(inputs), {}

    toys.Penalty = Penalty
    fit("run", *POINTS, "data.val=null", "task=tempered", "task._target_=toys.Penalty")
    assert column("run", "train/loss")[-1] < column("run", "train/loss")[0]


def test_frozen_parts_stay_as_they_are():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.LazyLinear(4), torch.nn.Linear(4, 3))
    model[0].eval().requires_grad_(False)
    head = model[2].weight.clone()
    fit("run", "data=points", "param_groups.rules=[{match:2.weight,frozen:true}]", model=model)
    assert not model[0].running_mean.any() and torch.equal(model[2].weight, head)


def test_an_optimizer_from_timm_trains_and_resumes():
    pytest.importorskip("timm")
    lion = ["optimizer=rmsprop", "optimizer._target_=timm.optim.Lion", "optimizer.weight_decay=0.1"]
    assert fit("unbroken", *lion)["val/loss"] < column("unbroken", "val/loss")[0]
    fit("broken", *lion, "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")


@pytest.mark.parametrize("model", sorted(set(options("model")) - {"gpt", "hf_causal_lm"}))
@pytest.mark.slow
def test_every_image_model_trains_on_a_folder_and_resumes_exactly(model):
    if model == "timm":
        pytest.importorskip("timm")
    pixels = np.random.default_rng(0).integers(256, size=(12, 20, 24, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        (folder := Path("images", ("cat", "dög")[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    small = ["train.max_steps=2", "train.effective_batch_size=4", "checkpoint.keep=1"]
    optimizer = "sgd" if model.startswith(("resnet", "timm")) else "gmuon"
    common = [
        f"model={model}",
        "data=image_folder",
        "data.path=images",
        "data.image_size=16",
        f"optimizer={optimizer}",
    ]
    assert fit("unbroken", *common, *small)["class_names"] == ["cat", "dög"]
    fit("broken", *common, *small, "train.time_limit=1e-6")
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")
    for folder in ("unbroken", "broken"):
        shutil.rmtree(folder)


def test_gpt_is_causal_and_its_two_forms_of_rotation_agree(monkeypatch):
    model = GPT(11, n_layer=2, n_embd=16, lookback=2)
    assert not any("bias" in name for name, _ in model.named_parameters())
    assert not model.blocks[0].down.weight.any() and not model.blocks[0].attention.out.weight.any()
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.5)
    tokens = torch.randint(11, (2, 9))
    logits = model(tokens)
    for length in (1, 5):
        torch.testing.assert_close(model(tokens[:, :length]), logits[:, :length])
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(model(tokens), logits)


def test_mfu_counts_the_models_operations(monkeypatch):
    monkeypatch.setattr(Device, "peak_flops", lambda self: 1e9)
    fit("run", "data=points", model=torch.nn.Linear(5, 3))
    line = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert line["mfu"] == pytest.approx(line["samples_per_s"] * 6 * 5 * 3 / 1e9)


@dataclasses.dataclass
class Sample:
    values: torch.Tensor
    name: str = "x"


def test_batches_of_any_structure_are_moved_and_told_apart():
    moved = move({"a": [Sample(torch.ones(2))], "b": pack_sequence([torch.ones(2)])}, torch.device("meta"))
    assert moved["a"][0].values.is_meta and isinstance(moved["b"], PackedSequence) and moved["b"].data.is_meta
    assert digest(Sample(torch.ones(2))) == digest(Sample(torch.ones(2))) != digest(Sample(torch.zeros(2)))
    assert digest(Image.new("L", (2, 2), 1)) != digest(Image.new("L", (2, 2), 2))


@pytest.mark.parametrize("size", [1, 7, 65_536, 200_003])
def test_an_epoch_is_a_well_mixed_permutation(size):
    order, per_epoch = Order(size, 1000, False, seed=0), -(-size // 1000)
    first, second = (np.concatenate([order.batch(e * per_epoch + i)[0] for i in range(per_epoch)]) for e in (0, 1))
    assert np.array_equal(np.sort(first), np.arange(size)) and np.array_equal(np.sort(second), np.arange(size))
    if size > 1000:
        assert np.abs(np.corrcoef([np.arange(size), first, second, np.roll(first, 1)]) - np.eye(4)).max() < 0.02


def test_a_huge_data_set_is_shuffled_without_listing_it():
    indices, _ = Order(10**12, 32, True, seed=0).batch(10**10)
    assert len(set(indices)) == 32 and 10**11 < indices.max() < 10**12


def through_a_head(model, batch, head):
    return F.cross_entropy(head(model(batch[0])), batch[1], reduction="sum"), len(batch[1]), {}


def test_a_module_that_the_config_gives_a_function_is_trained_and_saved():
    head = "+task.head={_target_:torch.nn.Linear,in_features:5,out_features:3}"
    own = [*SMALL, "task=denoising", f"task._target_={__name__}.through_a_head", head]
    fit("short", *own, "train.max_steps=1")
    fit("long", *own)
    assert not torch.equal(*(checkpoint(name)["task"]["head.weight"] for name in ("short", "long")))


class Anchored(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.teacher.pretrained = True

    def forward(self, model, batch):
        gap = (model(batch[0]) - self.teacher(batch[0])).square().sum()
        return gap + model(batch[0]).square().sum(), len(batch[0]), {"gap": gap}


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
def test_a_teacher_is_copied_from_the_weights_of_init_from_and_outlives_them(hardware):
    fit("first", *SMALL, "task=classification")
    own = [*SMALL, "task=denoising", f"task._target_={__name__}.Anchored", "train.init_from=first"]
    fit("run", *own, "optimizer.lr=0.01", f"hardware={hardware}")
    first = checkpoint("first")["model"]
    shutil.rmtree("first")
    trainer.fit(["resume=run", "train.max_steps=14"])
    assert column("run", "val/gap")[0] == 0 < column("run", "val/gap")[-1]
    torch.testing.assert_close(checkpoint("run")["task"], {f"teacher.{name}": value for name, value in first.items()})


def test_a_teacher_in_eval_mode_that_runs_without_gradients_keeps_its_dropout_off():
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.5)).eval()

        def forward(self, model, batch):
            with torch.no_grad():
                target = self.teacher(batch[0])
                assert torch.equal(target, self.teacher[0](batch[0]))
            return (model(batch[0]) - target).square().sum(), len(target), {}

    assert fit("run", *SMALL, task=Distil())["status"] == "finished"


class Counting:
    def __call__(self, model, batch):
        return model(batch[0]).square().sum(), len(batch[0]), {"low": len(batch[0]), "high": 2 * len(batch[0])}

    def finalize(self, means):
        return {"ratio": 1 / (means["high"] - means["low"])}


class Stateful(Counting):
    def load_state_dict(self, state):
        pass

    def after_evaluation(self, run):
        return {"loss": 1.0}


def test_finalize_may_divide_by_a_difference():
    assert fit("run", *SMALL, task=Counting())["val/ratio"] == 1


def test_state_that_would_not_be_saved_is_refused():
    with pytest.raises(UsageError, match=r"is no torch.nn.Module"):
        fit("run", *SMALL, task=Stateful())
    with pytest.raises(UsageError, match="no state_dict"):
        fit("run", f"hooks.own._target_={__name__}.Stateful")


class Overwriting:
    after_evaluation = Stateful.after_evaluation


def test_a_hook_cannot_overwrite_a_score():
    with pytest.raises(Exception, match="A hook has returned val/loss"):
        fit("run", f"hooks.own._target_={__name__}.Overwriting")


def test_a_given_test_set_must_number_its_classes_as_the_training_set_does():
    train, test = toys.Points(40), toys.Points(9)
    train.classes, test.classes = ["ant", "bee", "cat"], ["bee", "cat"]
    with pytest.raises(UsageError, match=r"data\.test"):
        fit("run", "model=small", "task=classification", train_data=train, test_data=test)


def test_a_pair_of_equal_tokens_is_refused_even_with_short_answers():
    tokens = torch.arange(64).view(8, 8) % 11
    labels = tokens.masked_fill(torch.arange(8) < 6, -100)
    with pytest.raises(UsageError, match="shift_labels=true"):
        fit("run", train_data=torch.utils.data.TensorDataset(tokens, labels))


def test_the_public_subpackages_need_no_import_of_their_own(monkeypatch):
    monkeypatch.delattr(trainer, "tasks")
    assert trainer.tasks.WholeBatch.__name__ == "WholeBatch"
