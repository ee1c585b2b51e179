"""Each use of torch's insides still has the effect that it is there for. Loaders and shards have tests of their own."""

import platform
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from trainer import torch_internals
from trainer.optim import AdamW
from trainer.parallel.fsdp.guard import NoNumbersFromShards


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
    assert torch_internals.uncompiled(torch.compile(model, backend="eager")) is model
    assert torch_internals.uncompiled(model) is model


def test_compiling_per_shape_raises_torchs_limit_only_while_it_runs(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    config = torch._dynamo.config
    assert torch_internals.compile_per_shape(lambda: config.recompile_limit, 123)() == 123 != config.recompile_limit


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists() or platform.machine() != "x86_64", reason="Linux on x86")
def test_bf16_is_native_where_the_kernel_says_so():
    has_flag = re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()) is not None
    assert torch_internals.cpu_has_bf16() == has_flag


def test_persistent_buffers_include_one_that_is_none():
    module = nn.Module()
    for name, value, persistent in (
        ("saved", torch.ones(1), True),
        ("later", None, True),
        ("cache", torch.ones(1), False),
    ):
        module.register_buffer(name, value, persistent)
    assert torch_internals.persistent_buffer_names(module) == ["saved", "later"]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_forward_hooks_are_seen_for_as_long_as_they_are_there(register):
    layer = nn.Linear(1, 1)
    with getattr(layer, register)(print):
        assert torch_internals.has_forward_hooks(layer)
    assert not torch_internals.has_forward_hooks(layer)


def test_a_view_is_told_from_a_copy():
    assert torch_internals.is_view(torch.ones(2)[:1]) and not torch_internals.is_view(torch.ones(2)[:1].clone())


def test_a_copy_of_a_state_dict_gets_the_layers_versions():
    versions, layer = [], nn.BatchNorm1d(2)
    layer.register_load_state_dict_pre_hook(
        lambda _, __, ___, metadata, *rest: versions.append(metadata.get("version"))
    )
    copy = type(state := layer.state_dict())(state.items())
    layer.load_state_dict(copy)
    torch_internals.copy_layer_versions(state, copy)
    layer.load_state_dict(copy)
    assert versions == [None, 2]


def test_aborting_ends_the_process_groups():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch_internals.abort_process_groups()
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_compiled_code_that_falls_back_to_eager_is_right_inside_the_guard_on_shards():
    def function(x):
        for _ in range(1):
            torch._dynamo.graph_break()
            results = x.tanh(), x.exp(), x.neg(), x * 3, x + 3
        return results

    with NoNumbersFromShards():
        results = torch.compile(function, backend="eager")(torch.arange(2.0))
    torch.testing.assert_close(results, function(torch.arange(2.0)))


def test_fake_tensors_follow_autocast_and_leave_real_ones_alone():
    layer = nn.BatchNorm1d(2)
    with torch_internals.fake_tensors(), torch.autocast("cpu", torch.bfloat16):
        result = layer(torch.ones(10**10, 2)) @ torch.ones(2, 3)
    assert result.shape == (10**10, 3) and result.dtype == torch.bfloat16 and not layer.running_mean.any()
