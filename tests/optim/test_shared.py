"""What must hold for every file in conf/optimizer that names a class of ours."""

import copy
import inspect
import io
import re
import subprocess
import sys

import pytest
import torch
import yaml
from helpers import ROOT
from hydra.utils import get_class
from omegaconf import OmegaConf
from torch import nn
from torch.overrides import TorchFunctionMode

import trainer.optim
from trainer.optim.groups import param_groups

FILES = [path for path in sorted(ROOT.glob("conf/optimizer/*.yaml")) if "_target_: trainer." in path.read_text()]


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def config(request):
    return yaml.safe_load(request.param.read_text())


def target(config):
    return getattr(trainer.optim, config["_target_"].removeprefix("trainer.optim."))


def build(config, model, **overrides):
    keys = {**config, "lr": 0.02, **overrides}
    del keys["_target_"], keys["blr"], keys["default_lr"]
    given = {key: keys.get(key) for key in ("lr", "weight_decay", "matrices", "adamw_lr")}
    return target(config)(param_groups(model, **given), **keys)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(2, 20, 3), nn.Flatten(), nn.LayerNorm(20), nn.Linear(20, 48), nn.Tanh()),
        *(nn.Linear(48, 20), nn.Tanh(), nn.Linear(20, 1)),
    )


def loss_of(model):
    x = torch.randn(32, 2, 3, 3, generator=torch.Generator().manual_seed(1)).to(model[0].weight.dtype)
    return (model(x)[:, 0] - x[:, 0, 0, 0] * x[:, 1, 1, 1]).square().mean()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def assert_same(a, b, atol=0.0):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=atol, rtol=0, check_stride=False)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_the_file_lists_arguments_of_its_target(config):
    assert list(config)[:5] == ["_target_", "lr", "blr", "default_lr", "weight_decay"]
    takes = {name for kind in target(config).__mro__[:2] for name in inspect.signature(kind).parameters}
    assert config.keys() - {"_target_", "blr", "default_lr"} <= takes


@pytest.mark.parametrize("momentum_dtype", [None, "bf16"])
def test_converges(config, momentum_dtype):
    model = network()
    start = loss_of(model)
    optimizer = build(config, model, momentum_dtype=momentum_dtype)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        train(model, optimizer, 1)
        schedule.step()
    assert loss_of(model) < start / 50


@pytest.mark.parametrize(
    ("weights", "name", "momentum"),
    [
        (torch.float32, None, torch.float32),
        (torch.float32, "bf16", torch.bfloat16),
        (torch.float32, "fp16", torch.float16),
        (torch.bfloat16, "fp32", torch.float32),
    ],
)
def test_save_and_restore_continues_bit_for_bit(config, weights, name, momentum):
    model = network().to(weights)
    optimizer = build(config, model, momentum_dtype=name, weight_decay=0.1)
    train(model, optimizer, 3)
    restored = copy.deepcopy(model)
    resumed = build(config, restored, momentum_dtype=name, weight_decay=0.1)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert len(resumed.state) == len(list(model.parameters()))
    for state in resumed.state.values():
        assert state.get("momentum_buffer", state.get("exp_avg")).dtype == momentum
        assert "exp_avg_sq" not in state or state["exp_avg_sq"].dtype == torch.float32
    train(model, optimizer, 3)
    train(restored, resumed, 3)
    assert_same(model, restored)


def test_16_bit_momentum_stays_close_to_full_precision(config, monkeypatch):
    monkeypatch.setattr("trainer.optim._base._COPY_ELEMENTS", 100)
    full, narrow = network(), network()
    train(full, build(config, full, lr=1e-3), 4)
    train(narrow, build(config, narrow, lr=1e-3, momentum_dtype="bf16"), 4)
    start, a, b = (nn.utils.parameters_to_vector(m.parameters()) for m in (network(), full, narrow))
    assert 0 < (a - b).norm() < 0.1 * (a - start).norm()


def test_state_moves_to_a_channels_last_model_and_is_not_shared(config):
    model = network()
    optimizer = build(config, model, lr=1e-3, **({"ns_dtype": "fp32"} if "ns_dtype" in config else {}))
    train(model, optimizer, 2)
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    resumed = build(config, other)
    resumed.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        train(model, optimizer, 1)
        for p, source in zip(other.parameters(), model.parameters(), strict=True):
            p.grad = source.grad  # in the other layout
        resumed.step()
    assert_same(model, other, atol=1e-7)


def test_another_models_state_is_refused(config):
    model, other = network(), network()
    other[7] = nn.Linear(20, 2)
    optimizer = build(config, model)
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match=r"shape \(1, 20\), but its parameter has \(2, 20\)"):
        build(config, other).load_state_dict(optimizer.state_dict())


def test_a_deep_copy_continues_alike(config):
    model = network()
    optimizer = build(config, model, momentum_dtype="bf16")
    train(model, optimizer, 2)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, 2)
    train(twin, twin_optimizer, 2)
    assert_same(model, twin)
    twin_optimizer.add_param_group({"params": [("extra", nn.Parameter(torch.ones(2)))], "algorithm": "adam"})


def test_a_parameter_without_a_gradient_is_left_alone_until_it_has_one(config):
    model = network()
    optimizer = build(config, model, weight_decay=0.5)
    for idle in (True, False, True):
        before = copy.deepcopy(model)
        loss_of(model).backward()
        if idle:
            model[3].zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(model[3].weight, before[3].weight) == idle
        assert torch.equal(model[3].bias, before[3].bias) == idle
        assert not torch.equal(model[5].weight, before[5].weight)


def test_zero_gradients_change_nothing(config):
    model = network()
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    build(config, model, weight_decay=0.0).step()
    assert_same(model, network())


@pytest.mark.parametrize("momentum_dtype", [None, "bf16"])
def test_closure_and_hooks_run_once_and_gradients_are_kept(config, momentum_dtype):
    model, calls, gradients = network(), [], []
    torch.optim.AdamW(model.parameters()), torch.optim.SGD(model.parameters())  # these hook their classes
    optimizer = build(config, model, momentum_dtype=momentum_dtype, weight_decay=0.1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        loss_of(model).backward()
        gradients.extend(p.grad.clone() for p in model.parameters())
        return 7.0

    assert optimizer.step(closure) == 7.0
    assert calls == ["pre", "closure", "post"]
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, atol=0, rtol=0)


def test_a_schedule_reaches_every_group_after_loading(config):
    model = network()
    optimizer = build(config, model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.0)
    train(model, optimizer, 1)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    schedule.step()
    before = copy.deepcopy(model)
    train(model, optimizer, 1)
    assert_same(model, before)


@pytest.mark.parametrize("momentum_dtype", [None, "bf16"])
def test_grad_scaler_unscales_and_skips(config, momentum_dtype):
    model, unscaled = network(), network()
    optimizer = build(config, model, momentum_dtype=momentum_dtype, weight_decay=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for overflow in (True, False, True, False):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if overflow:
            model[3].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    train(unscaled, build(config, unscaled, momentum_dtype=momentum_dtype, weight_decay=0.1), 2)
    assert_same(model, unscaled, atol=1e-7)


def test_sparse_gradients_count_as_dense_ones(config):
    models = []
    for sparse in (True, False):
        torch.manual_seed(0)
        models.append(model := nn.Sequential(nn.Embedding(6, 4, sparse=sparse), nn.Linear(4, 1)))
        model(torch.tensor([1, 4])).sum().backward()
        build(config, model).step()
    assert_same(*models)


@pytest.mark.parametrize(
    ("key", "value"),
    [("lr", -1.0), ("lr", float("nan")), ("weight_decay", "a lot"), ("momentum_dtype", "half")],
)
def test_a_bad_setting_is_named(config, key, value):
    with pytest.raises(ValueError, match=f"{key} is {value!r}, but must be"):
        build(config, network(), **{key: value})


def test_a_plain_loop_imports_neither_hydra_nor_the_engine():
    script = """
import io, sys, torch, trainer
before = set(sys.modules)
from trainer.optim import SGD, AdamW, GMuon, Muon
model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.Linear(64, 2))
for optimizer in (GMuon(model), Muon(model), AdamW(model.parameters()), SGD(model.parameters())):
    model(torch.ones(20)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(optimizer.state_dict(), io.BytesIO())
    optimizer.load_state_dict(optimizer.state_dict())
new = [m for m in sys.modules.keys() - before if m.startswith("trainer.")]
ours = [m for m in new if not m.startswith(("trainer.optim", "trainer.torch_internals"))]
heavy = ("hydra", "omegaconf")
print(ours + [name for name in heavy if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


class Calls(TorchFunctionMode):
    """The names of the torch functions that are called."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def calls_of_a_step(config, layers, lr, momentum_dtype):
    """The weights after two steps, and what the second one calls."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(layers)))
    exact = {"ns_dtype": "fp32"} if "ns_dtype" in config else {}
    exact |= {"cautious_decay": True} if "normuon_beta" in config else {}
    optimizer = build(config, model, lr=lr, weight_decay=0.1, momentum_dtype=momentum_dtype, **exact)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    optimizer.step()
    with Calls() as calls:
        optimizer.step()
    return model, calls.names


@pytest.mark.parametrize("momentum_dtype", [None, "bf16"])
def test_a_step_reads_no_value_and_has_as_many_operations_for_any_depth(config, momentum_dtype, monkeypatch):
    def operations(names):
        return [name for name in names if name in ("add", "to") or (name.endswith("_") and name[-2] != "_")]

    plain = calls_of_a_step(config, 3, 0.01, momentum_dtype)[0]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # a GPU's way, on which each call is a launch
    shallow = calls_of_a_step(config, 3, 0.01, momentum_dtype)[1]
    assert operations(shallow) == operations(calls_of_a_step(config, 6, 0.01, momentum_dtype)[1]) != []
    by_tensor, names = calls_of_a_step(config, 3, torch.tensor(0.01), momentum_dtype)
    assert not {"item", "tolist", "numpy", "__float__", "__int__", "__bool__"} & {*shallow, *names}
    assert_same(plain, by_tensor, atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_on_a_gpu_does_not_synchronise(config):
    model = network().cuda()
    optimizer = build(config, model)
    optimizer.measure_orthogonality = True
    model(torch.randn(4, 2, 3, 3, device="cuda")).sum().backward()
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_manuals_examples_run():
    page = (ROOT / "docs" / "optimizers.md").read_text()
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(script, {})
    for text in re.findall(r"```yaml\n(# DIR/optimizer.*?)```", page, re.DOTALL):
        keys = OmegaConf.to_container(OmegaConf.create(text))
        pytest.importorskip(keys["_target_"].partition(".")[0])
        model = network()
        start = loss_of(model)
        groups = param_groups(model, lr=keys["lr"], weight_decay=keys.get("weight_decay"))
        train(model, get_class(keys.pop("_target_"))(groups, **keys), 5)
        assert loss_of(model) < start
