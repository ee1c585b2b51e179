"""What gets a gradient is trained, and can move. What is scored is what is saved. Targets are in range."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import checkpoint, fit
from torch import nn
from torch.utils.data import TensorDataset
from toys import Points

from trainer import UsageError
from trainer.errors import RunError

DATA = {"train_data": Points(), "val_data": Points(21, seed=1)}
CLASSES = "task=classification"


class Heads(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.heads = container([nn.Linear(5, 3)])

    def forward(self, model, batch):
        return F.cross_entropy(self.heads[0](model(batch[0])), batch[1], reduction="sum"), len(batch[1]), {}


@pytest.mark.parametrize("container", [list, lambda layers: dict(enumerate(layers))])
def test_a_module_in_a_plain_container_is_refused_by_name(container):
    with pytest.raises(UsageError, match=r"task\.heads.*neither trained nor saved"):
        fit("run", model=nn.Linear(5, 5), task=Heads(container), **DATA)
    fit("run", model=nn.Linear(5, 5), task=Heads(nn.ModuleList), **DATA)
    assert "heads.0.weight" in checkpoint("run")["task"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_come_in_16_bits_are_trained_as_those_in_32(dtype):
    narrow = nn.Linear(5, 3).to(dtype)
    for folder, model in (("wide", copy.deepcopy(narrow).float()), ("narrow", narrow)):
        fit(folder, CLASSES, "optimizer.lr=2e-5", model=model, **DATA)
    torch.testing.assert_close(checkpoint("narrow")["model"], checkpoint("wide")["model"], rtol=0, atol=0)


def test_auxiliary_heads_are_trained():
    class WithAux(nn.ModuleList):
        def forward(self, x):
            return {"logits": self[0](x), "aux_logits": self[1](x)}

    model = WithAux([nn.Linear(5, 3), nn.Linear(5, 3)])
    plain, (x, y) = copy.deepcopy(model), (DATA["train_data"].x, DATA["train_data"].y)
    keys = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.weight_decay=0", "scheduler=noop", "train.max_steps=1"]
    fit("run", CLASSES, *keys, "train.effective_batch_size=40", "train.clip_grad_norm=null", model=model, **DATA)
    (F.cross_entropy(plain[0](x), y) + 0.3 * F.cross_entropy(plain[1](x), y)).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_model_from_a_zoo_needs_a_learning_rate():
    model = pytest.importorskip("timm").create_model("test_vit", img_size=16, num_classes=2)
    with pytest.raises(UsageError, match=r"model zoo.*Set optimizer\.lr"):
        fit("run", CLASSES, model=model, train_data=TensorDataset(torch.randn(8, 3, 16, 16), torch.arange(8) % 2))


def test_a_teacher_that_was_copied_before_init_from_gets_those_weights():
    class Distil(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.teacher = copy.deepcopy(model).requires_grad_(False)

        def forward(self, model, batch):
            return (model(batch[0]) - self.teacher(batch[0])).square().sum(), len(batch[0]), {}

    fit("parent", CLASSES, model=(parent := nn.Linear(5, 3)), **DATA)
    task = Distil(model := nn.Linear(5, 3))
    fit("run", "train.init_from=parent", "optimizer.lr=1e-3", model=model, task=task, **DATA)
    torch.testing.assert_close(task.teacher.state_dict(), parent.state_dict(), rtol=0, atol=0)


class Caching(nn.Linear):
    """Keeps what it derives from its weights until it is trained again, as LeViT does."""

    kept = None

    def train(self, mode=True):
        self.kept = None if mode else self.kept
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.kept is None:
            self.kept = self.weight.detach().clone()
        return F.linear(x, self.weight if self.training else self.kept, self.bias)


@pytest.mark.parametrize(
    "layer",
    [
        Caching,
        *(
            lambda *sizes, norm=norm: norm(nn.Linear(*sizes))
            for norm in (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm)
        ),
    ],
)
def test_the_ema_is_scored_as_the_model_that_loading_it_gives(layer):
    def build():
        return nn.Sequential(layer(5, 16), nn.ReLU(), nn.Linear(16, 3))

    keys = ["optimizer.lr=0.1", "train.max_steps=40", "train.ema_decay=0.95", "scheduler=noop", "eval.every=20"]
    torch.manual_seed(0)
    result, loaded = fit("run", CLASSES, *keys, model=build(), **DATA), build().eval()
    loaded.load_state_dict(checkpoint("run")["ema"])
    loss = F.cross_entropy(loaded(DATA["val_data"].x), DATA["val_data"].y)
    assert result["val_ema/loss"] == pytest.approx(loss.item(), rel=1e-5)
    if layer is not Caching:
        assert torch.linalg.matrix_norm(loaded[0].weight, 2).item() == pytest.approx(1, abs=0.05)


def test_a_part_that_the_user_has_compiled_is_decayed_and_saved_under_its_own_names():
    class Net(nn.Sequential):
        def no_weight_decay(self):
            return {"0.weight"}

    for folder in ("plain", "compiled"):
        torch.manual_seed(0)
        body = nn.Linear(5, 4)
        model = Net(torch.compile(body, backend="eager") if folder == "compiled" else body, nn.Linear(4, 3))
        fit(folder, CLASSES, "optimizer.weight_decay=0.5", model=model, **DATA)
    torch.testing.assert_close(checkpoint("compiled")["model"], checkpoint("plain")["model"], rtol=0, atol=0)


@pytest.mark.parametrize("task", ["segmentation", "multi_label"])
def test_targets_out_of_range_are_found_in_any_batch(task):
    masks = torch.zeros(64, 1, 4, 4, dtype=torch.long)
    masks[37, 0, 1] = 255
    with pytest.raises(UsageError, match="255"):
        fit("run", f"task={task}", model=nn.Conv2d(1, 1, 1), train_data=TensorDataset(torch.randn(64, 1, 4, 4), masks))


def adversarial(how):
    def task(model, batch):
        x = batch[0].clone().requires_grad_()
        loss = F.cross_entropy(model(x), batch[1], reduction="sum")
        slope = torch.autograd.grad(loss, x)[0] if how == "grad" else (loss.backward(), x.grad)[1]
        if how == "zero_grad":
            model.zero_grad()
        return F.cross_entropy(model(batch[0] + 0.1 * slope.sign()), batch[1], reduction="sum"), len(x), {}

    return task


def test_a_task_may_take_gradients_but_not_change_those_that_are_added_up():
    def run(folder, how, *overrides):
        torch.manual_seed(0)
        fit(folder, *overrides, model=nn.Linear(5, 3), task=adversarial(how), train_data=Points())
        return checkpoint(folder)["model"]

    torch.testing.assert_close(run("split", "grad", "train.batch_size=4"), run("whole", "zero_grad"))
    for how, overrides in (("zero_grad", ["train.batch_size=4"]), ("backward", [])):
        with pytest.raises(UsageError, match=r"torch\.autograd\.grad"):
            run(how, how, *overrides)


class Clamp:
    def __init__(self, everywhere):
        self.everywhere = everywhere

    def after_update(self, run):
        if self.everywhere or run.is_first_rank:
            run.model.weight.clamp_(-0.1, 0.1)


def test_weights_that_a_hook_changes_on_one_rank_stop_the_run():
    fit("all", CLASSES, "hardware=ddp_cpu", model=nn.Linear(5, 3), hooks={"clamp": Clamp(True)}, **DATA)
    with pytest.raises(RunError, match=r"weight differs between the ranks.*The run is saved"):
        fit("one", CLASSES, "hardware=ddp_cpu", model=nn.Linear(5, 3), hooks={"clamp": Clamp(False)}, **DATA)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_task_is_told_of_state_that_a_resume_would_lose(is_saved, capsys):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(())) if is_saved else setattr(self, "seen", 0)

        def forward(self, model, batch):
            self.seen += 1
            return model(batch[0]).square().sum(), len(batch[0]), {}

    fit("run", model=nn.Linear(5, 3), task=Counting(), **DATA)
    assert capsys.readouterr().out.count("task.seen changes during training, but is not saved") == (not is_saved)
