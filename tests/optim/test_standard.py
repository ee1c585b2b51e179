import copy

import pytest
import torch
from torch import nn

from trainer.optim import SGD, AdamW

CASES = [
    (AdamW, torch.optim.AdamW, {}),
    (AdamW, torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3, "amsgrad": True}),
    (AdamW, torch.optim.AdamW, {"maximize": True, "fused": False}),
    (SGD, torch.optim.SGD, {}),
    (SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.3}),
    (SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (SGD, torch.optim.SGD, {"momentum": 0.9, "maximize": True, "fused": False}),
]


def parameters():
    torch.manual_seed(0)
    tensors = [
        torch.randn(7, 33),
        torch.randn(()),
        torch.randn(5, dtype=torch.float64),
        torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        torch.randn(6, 8)[:, ::2],
        torch.randn(3, dtype=torch.complex64),
    ]
    return [nn.Parameter(tensor) for tensor in tensors]


def step_together(optimizers, steps):
    for step in steps:
        for optimizer in optimizers:
            torch.manual_seed(step)
            for index, p in enumerate(optimizer.param_groups[0]["params"]):
                p.grad = None if index == step else torch.randn(p.shape, dtype=p.dtype)
            optimizer.step()


@pytest.mark.parametrize(("ours", "torchs", "settings"), CASES)
def test_equals_torch_and_exchanges_state_with_it(ours, torchs, settings):
    a, b = parameters(), parameters()
    pair = ours(a, lr=0.1, **settings), torchs(b, lr=0.1, **settings)
    assert isinstance(pair[0], torchs)
    step_together(pair, range(4))
    torch.testing.assert_close(a, b)

    resumed = ours(a)
    resumed.load_state_dict(copy.deepcopy(pair[1].state_dict()))
    step_together((resumed, pair[1]), range(4, 7))
    torch.testing.assert_close(a, b)


@pytest.mark.parametrize(("target", "kernel"), [(AdamW, "_fused_adamw_"), (SGD, "_fused_sgd_")])
def test_the_fused_kernel_is_used_on_a_cpu(monkeypatch, target, kernel):
    calls, real = [], getattr(torch, kernel)
    monkeypatch.setattr(torch, kernel, lambda *args, **kwargs: calls.append(real(*args, **kwargs)))
    step_together([target(nn.Linear(3, 3).parameters())], [5])
    assert len(calls) == 1


@pytest.mark.parametrize(("ours", "torchs"), [(AdamW, torch.optim.AdamW), (SGD, torch.optim.SGD)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_torch(ours, torchs, dtype):
    a, b = nn.Parameter(torch.ones(100, dtype=dtype)), nn.Parameter(torch.ones(100))  # torch's can overflow in fp16
    pair = ours([a], lr=0.1), torchs([b], lr=0.1)
    for gradient in torch.randn(2, 100, generator=torch.Generator().manual_seed(5)).to(dtype):
        a.grad, b.grad = gradient, gradient.float()
        for optimizer in pair:
            optimizer.step()
    torch.testing.assert_close(a.float(), b, atol=0.02, rtol=0)


def test_hooks_see_what_is_loaded():
    p = nn.Parameter(torch.ones(3))
    optimizer = SGD([p], momentum=0.9, momentum_dtype="bf16")
    edited = {0: {"momentum_buffer": torch.full((3,), 2.0).bfloat16()}}
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: {**saved, "state": edited})
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(dict(o.state[p])))
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(seen, [edited[0]])
