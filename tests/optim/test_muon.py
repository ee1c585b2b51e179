import copy
import math
import sys
import types
import warnings

import pytest
import torch
from newton_schulz_reference import POLAR_EXPRESS, YOU, plain
from torch import nn

from trainer.optim import GMuon, Muon, NorMuon, _composite, _kernels, _stacks

both = pytest.mark.parametrize("target", [GMuon, Muon])


class Conv1D(nn.Module):
    """Stores its weight as (in, out), like Hugging Face's."""

    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(fan_in, fan_out))


def network():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            "table": nn.Embedding(40, 20),
            "conv": nn.Conv2d(3, 36, 2).to(memory_format=torch.channels_last),
            "conv_too": nn.Conv2d(3, 36, 2),
            "up": nn.Linear(20, 80),
            "up_too": Conv1D(20, 80),
            "down": nn.Linear(80, 20),
            "square": nn.Linear(20, 20),
            "norm": nn.LayerNorm(20),
            "head": nn.Linear(20, 40),
        }
    )


# (out, in) of what Muon takes
HIDDEN = {"conv": (36, 12), "conv_too": (36, 12), "up": (80, 20), "up_too": (80, 20), "down": (20, 80)}
HIDDEN["square"] = (20, 20)
ALL_2D = {"table": (40, 20), "up": (80, 20), "up_too": (80, 20), "down": (20, 80), "head": (40, 20), "square": (20, 20)}


def fill_gradients(params, seed):
    torch.manual_seed(seed)
    for p in params:
        p.grad = torch.empty_like(p).copy_(torch.randn(p.shape))


def gmuon_formulas(p, g, state, t, fans, lr, adamw_lr, weight_decay, **keys):
    lr = lr if fans else adamw_lr
    if fans:
        mu = keys.get("momentum", 0.95)
        state["m"] = mu * state["m"] + g
        u = mu * state["m"] + g if keys.get("nesterov", True) else state["m"]
        scales = {"rms_norm": 0.2 * max(fans) ** 0.5, "spectral_norm": (fans[0] / fans[1]) ** 0.5, None: 1}
        o = plain(u.flatten(1), YOU if "ns_coefficients_preset" in keys else POLAR_EXPRESS)
        if beta := keys.get("normuon_beta"):
            mean_square = o.square().mean(1 if len(o) >= o.shape[1] else 0, keepdim=True)
            state["v"] = beta * state["v"] + (1 - beta) * mean_square
            even = o / state["v"].clamp(min=1e-10).sqrt()
            o = even * o.norm() / even.norm()
        u = scales[keys.get("adjust_lr", "rms_norm")] * o.view(p.shape)
    else:
        b1, b2 = keys.get("betas", (0.9, 0.95))
        state["m"], state["v"] = b1 * state["m"] + (1 - b1) * g, b2 * state["v"] + (1 - b2) * g**2
        u = state["m"] / (1 - b1**t) / ((state["v"] / (1 - b2**t)).sqrt() + keys.get("eps", 1e-8))
    p -= lr * (u + weight_decay * (u * p >= 0 if keys.get("cautious_decay") else 1) * p)


def muon_formulas(p, g, state, t, fans, lr, adamw_lr, weight_decay, **_):
    lr, beta = (lr, 0.95) if fans else (adamw_lr, 0.9)
    p *= 1 - lr * weight_decay
    state["m"] = beta * state["m"] + (1 - beta) * g
    direction = beta * state["m"] / (1 - beta ** (t + 1)) + (1 - beta) * g / (1 - beta**t)
    if fans:
        update = plain(direction.flatten(1), [(3.4445, -4.7750, 2.0315)] * 5, eps=1e-8).view(p.shape)
        p -= lr * math.sqrt(max(1, fans[0] / fans[1])) * update
    else:
        state["v"] = 0.999 * state["v"] + 0.001 * g**2
        p -= lr * direction / ((state["v"] / (1 - 0.999**t)).sqrt() + 1e-8)


@pytest.mark.parametrize(
    ("target", "formulas", "matrices", "keys"),
    [
        (GMuon, gmuon_formulas, HIDDEN, {}),
        (GMuon, gmuon_formulas, HIDDEN, {"adjust_lr": "spectral_norm", "nesterov": False, "momentum": 0.8}),
        (GMuon, gmuon_formulas, HIDDEN, {"adjust_lr": None, "betas": [0.5, 0.7], "eps": 0.1}),
        (GMuon, gmuon_formulas, ALL_2D, {"matrices": "all_2d", "ns_coefficients_preset": "YOU_COEFFICIENTS"}),
        (GMuon, gmuon_formulas, ALL_2D, {"matrices": "all_2d", "cautious_decay": True}),
        (NorMuon, gmuon_formulas, HIDDEN, {"normuon_beta": 0.95}),
        (NorMuon, gmuon_formulas, HIDDEN, {"normuon_beta": 0.5, "cautious_decay": True}),
        (Muon, muon_formulas, HIDDEN, {}),
        (Muon, muon_formulas, {**ALL_2D, "table": (20, 40)}, {"matrices": "all_2d"}),
    ],
)
def test_follows_its_formulas_in_float64(target, formulas, matrices, keys):
    model = network()
    keys = {"lr": 0.1, "adamw_lr": 0.03, **keys}
    optimizer = target(model, weight_decay=0.2, ns_dtype="fp32", **keys)
    expected = {name: p.detach().double() for name, p in model.named_parameters()}
    states = {name: {"m": 0, "v": 0, "t": 0} for name in expected}
    for step in range(5):
        fill_gradients(model.parameters(), step)
        if step == 1:
            model["up"].zero_grad()
        optimizer.step()
        for name, p in model.named_parameters():
            if p.grad is not None:
                state, fans = states[name], matrices.get(name.removesuffix(".weight"))
                state["t"] += 1
                decay = 0.2 if p.ndim > 1 else 0
                formulas(expected[name], p.grad.double(), state, state["t"], fans, weight_decay=decay, **keys)
    for name, p in model.named_parameters():
        state = optimizer.state[p]
        torch.testing.assert_close(p.double(), expected[name], atol=1e-5, rtol=0)
        momentum = state.get("momentum_buffer", state.get("exp_avg"))
        torch.testing.assert_close(momentum.double(), states[name]["m"], atol=1e-5, rtol=0)


@both
@pytest.mark.parametrize("model", [nn.LayerNorm(4), nn.Linear(4, 4, bias=False)], ids=["none", "only"])
def test_a_model_with_no_matrices_or_only_matrices(target, model):
    before = model.weight.clone()
    fill_gradients(model.parameters(), 0)
    target(model, matrices="all_2d").step()
    assert (model.weight != before).all()


@both
def test_a_scheduler_keeps_the_ratio_to_adamw_lr(target):
    optimizer = target(network(), lr=0.1, adamw_lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    schedule.step()
    rates = {group["name"]: group["lr"] for group in optimizer.param_groups}
    assert rates == {"muon": 0.05, "adam": 0.005, "adam_no_decay": 0.005}


@both
@pytest.mark.parametrize("form", ["parameters", "named_parameters"])
def test_bare_parameters_get_all_2d_with_one_warning(target, form):
    model, twin = network(), network()
    del model["up_too"], twin["up_too"], model["table"], twin["table"]  # only a module tells their layout
    params = list(getattr(model, form)())
    with pytest.warns(UserWarning, match="bare parameters") as caught:
        optimizer = target([{"params": params[:5]}, {"params": params[5:]}], adamw_lr=0.1)
    assert len(caught) == 1
    assert len({group["name"] for group in optimizer.param_groups}) == 4
    for m, o in ((model, optimizer), (twin, target(twin, matrices="all_2d", adamw_lr=0.1))):
        fill_gradients(m.parameters(), 0)
        o.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())

    with warnings.catch_warnings(action="error"):
        target(params, matrices="all_2d")
    with pytest.raises(ValueError, match="Pass the module"):
        target(params, matrices="hidden")


@both
def test_a_group_added_later_is_split_and_trained(target):
    model, extra = network(), nn.Linear(20, 80)
    optimizer = target(model, matrices="all_2d", adamw_lr=0.5)
    fill_gradients([*model.parameters(), *extra.parameters()], 0)
    optimizer.step()
    before = copy.deepcopy(extra)
    optimizer.add_param_group({"params": extra.parameters(), "name": "extra", "lr": 0.1})
    optimizer.step()
    added = [(group["name"], group["lr"]) for group in optimizer.param_groups[-2:]]
    assert added == [("extra_muon", 0.1), ("extra_adam", 0.1)]
    assert torch.linalg.cond(extra.weight - before.weight) < 2
    assert (extra.bias != before.bias).all()


@both
@pytest.mark.parametrize(
    ("name", "layer", "dim"),
    [
        ("attention", lambda: nn.MultiheadAttention(8, 2), 0),
        ("qkv", lambda: nn.Linear(8, 24), 0),
        ("c_attn", lambda: nn.Linear(8, 24), 0),
        ("c_attn", lambda: Conv1D(8, 24), 1),
        ("c_attn", lambda: nn.utils.parametrizations.spectral_norm(Conv1D(8, 24)), 1),
        ("to_qkv", lambda: nn.Conv2d(8, 24, 1), 0),
    ],
)
def test_split_qkv_equals_three_separate_weights(target, name, layer, dim):
    model = nn.ModuleDict({name: layer(), "head": nn.Linear(8, 8)})
    fused = next(model.parameters())
    parts = [nn.Parameter(part.flatten(1).clone()) for part in fused.detach().chunk(3, dim)]
    keys = {"lr": 0.1, "weight_decay": 0.1, "ns_dtype": "fp32"}
    optimizers = target(model, split_qkv=True, **keys), target(parts, matrices="all_2d", **keys)
    for step in range(2):
        fill_gradients([fused], step)
        for part, grad in zip(parts, fused.grad.chunk(3, dim), strict=True):
            part.grad = grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(fused.flatten(1), torch.cat(parts, dim))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split_qkv": True}, "no fused QKV weight"),
        ({"ns_use_kernels": True}, "needs a Hopper or Blackwell GPU, but the parameters are on cpu"),
        ({"ns_dtype": "fp8"}, "ns_dtype is 'fp8', but must be one of: auto, fp32, bf16, fp16"),
        ({"matrices": "all"}, "matrices is 'all'"),
        ({"adjust_lr": "rms"}, "adjust_lr is 'rms'"),
        ({"momentum": 1}, "momentum is 1, .* below 1"),
        ({"betas": [0.9]}, "two numbers"),
        ({"nesterov": "no"}, "true or false"),
        ({"adamw_lr": -1}, "adamw_lr is -1"),
        ({"ns_coefficients_preset": "YOU"}, "YOU_COEFFICIENTS"),
        ({"ns_coefficients_preset": [3.4, -4.7, 2.0]}, r"one \[a, b, c\] per iteration"),
    ],
)
def test_bad_settings(keys, message):
    with pytest.raises(ValueError, match=message):
        GMuon(network(), **keys)


def test_a_vector_in_a_muon_group_is_refused():
    with pytest.raises(ValueError, match=r"bias is torch.float32 of shape \(3,\)"):
        GMuon([{"params": nn.Linear(3, 3).named_parameters(), "algorithm": "muon"}])


def test_the_chosen_dtype_is_shown_and_kept_on_other_hardware(monkeypatch):
    monkeypatch.setattr(_composite, "fastest_dtype", lambda device: "bf16")
    saved = GMuon(network()).state_dict()
    monkeypatch.setattr(_composite, "fastest_dtype", lambda device: "fp32")
    optimizer = GMuon(network())
    assert "in fp32" in optimizer.describe()
    optimizer.load_state_dict(saved)
    assert optimizer.describe() == ("Muon (5 Gram Newton-Schulz steps in bf16) for 6 matrices, AdamW for 10 others")


def test_stacks_are_bounded_and_equal_to_matrices_alone(monkeypatch):
    sizes, real, results = [], _composite.newton_schulz, []
    monkeypatch.setattr(_composite, "newton_schulz", lambda x, *rest: sizes.append(len(x)) or real(x, *rest))
    for limit, expected in ((10**6, [7]), (3 * 800, [3, 2, 2]), (1, [1] * 7)):
        monkeypatch.setattr(_stacks, "_CPU_STACK_ELEMENTS", limit)
        params = [nn.Parameter(torch.zeros(20, 40)) for _ in range(7)]
        fill_gradients(params, 0)
        GMuon([{"params": [p], "lr": i + 1} for i, p in enumerate(params)], matrices="all_2d", ns_dtype="fp32").step()
        assert sizes == expected
        sizes.clear()
        results.append(params)
    torch.testing.assert_close(results[:2], results[1:], atol=1e-4, rtol=0)


def test_orthogonality_is_measured_on_request_only():
    params = [nn.Parameter(torch.zeros(shape)) for shape in ((20, 60), (30, 30), (60, 20))]
    optimizer = GMuon(params, lr=1, adjust_lr=None, matrices="all_2d", ns_dtype="fp32")
    optimizer.measure_orthogonality = True
    fill_gradients(params, 0)
    optimizer.step()
    squares = [(torch.linalg.svdvals(p.detach()) ** 2 - 1).square().mean() for p in params]
    torch.testing.assert_close(optimizer.orthogonality, {"muon": torch.stack(squares).mean().sqrt()})
    optimizer.measure_orthogonality = False
    optimizer.step()
    assert optimizer.orthogonality == {}


@pytest.mark.slow
def test_compile_takes_one_graph_for_each_of_many_shapes():
    graphs, results = [], []
    for compiled in (True, False):
        params = [nn.Parameter(torch.zeros(17, columns)) for columns in range(21, 31)]
        optimizer = GMuon(params, lr=1, matrices="all_2d", ns_coefficients_preset=POLAR_EXPRESS[:2])
        if compiled:
            optimizer.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
        for step in range(2):
            fill_gradients(params, step)
            optimizer.step()
        results.append(params)
    assert len(graphs) == 10
    torch.testing.assert_close(*results)


def test_kernels_say_what_they_lack(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "gram_newton_schulz", types.ModuleType("empty"))
    with pytest.raises(ValueError, match="computes in fp16, but ns_dtype is fp32"):
        _kernels.check(torch.device("cuda"), "fp32", ((1.0, 0.0, 0.0),))
    with pytest.raises(ValueError, match=r"pip install '\.\[kernels\]'"):
        _kernels.check(torch.device("cuda"), "fp16", ((1.0, 0.0, 0.0),))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("path", ["eager", "compiled", "kernels"])
def test_on_a_gpu(path):
    if path == "kernels":
        pytest.importorskip("gram_newton_schulz")
    p = nn.Parameter(torch.zeros(512, 2048, device="cuda"))
    optimizer = GMuon([p], lr=1, adjust_lr=None, matrices="all_2d", ns_use_kernels=path == "kernels")
    if path == "compiled":
        optimizer.compile()
    fill_gradients([p], 0)
    optimizer.step()
    assert (p + plain(p.grad)).norm() < 0.03 * p.norm()
