"""Each use of torch's insides in trainer/optim/_torch.py still has the effect that it is there for."""

import sys

import pytest
import torch
from torch import nn

from trainer.optim import AdamW, _torch


@pytest.mark.parametrize("name", ["add_param_group", "load_state_dict", "state_dict", "zero_grad"])
def test_the_unwrapped_methods_lose_only_the_guard_against_dynamo(name):
    guarded = getattr(torch.optim.Optimizer, name)
    assert guarded.__wrapped__ is getattr(_torch, name)
    assert guarded.__code__.co_filename.endswith("_compile.py")


@pytest.mark.parametrize("fused", [True, False])
def test_grad_scaler_leaves_unscaling_to_fused_kernels_only(fused):
    p, seen = nn.Parameter(torch.ones(())), []
    optimizer, scaler = AdamW([p], fused=fused), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer.register_step_pre_hook(lambda *_: seen.append(p.grad.item()))
    scaler.scale(p).backward()
    scaler.step(optimizer)
    assert seen == [8.0 if fused else 1.0]


def test_a_compiled_module_gives_its_original_back():
    model = nn.Linear(2, 2)
    assert _torch.uncompiled(torch.compile(model, backend="eager")) is model
    assert _torch.uncompiled(model) is model


def test_compiling_per_shape_raises_torchs_limit_only_while_it_runs(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    config = torch._dynamo.config
    assert _torch.compile_per_shape(lambda: config.recompile_limit, 123)() == 123 != config.recompile_limit


def test_torch_can_be_asked_for_bf16_in_one_of_the_two_ways():
    assert isinstance(_torch.cpu_has_bf16(), bool)


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.mkl.is_available(), reason="needs MKL on Linux")
def test_torchs_library_exports_mkls_batched_product():
    assert _torch.mkl_sgemm_batch() is not None


@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_adamw_kernel_called_directly_gives_torchs_steps(amsgrad, monkeypatch):
    monkeypatch.delattr(_torch, "adamw")
    weights = [nn.Parameter(torch.linspace(-1, 1, 7)) for _ in range(2)]
    settings = {"lr": 0.1, "amsgrad": amsgrad, "fused": True}
    for p, kind in zip(weights, (AdamW, torch.optim.AdamW), strict=True):
        optimizer = kind([p], **settings)
        for step in range(3):
            p.grad = (p.detach() + step).sin()
            optimizer.step()
    assert torch.equal(*weights)
