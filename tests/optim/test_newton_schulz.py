import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from newton_schulz_reference import PRESETS, plain
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from trainer.optim import Muon, orthogonalize
from trainer.optim.dtypes import fastest_dtype, native_bf16

CPU = torch.device("cpu")


def error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()


def gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (32, 32), (40, 48), (32, 128), (128, 32), (700, 20)])
@pytest.mark.parametrize(("ns_dtype", "bound"), [("fp32", 1e-4), ("bf16", 0.03), ("fp16", 0.01)])
def test_agrees_with_float64(preset, shape, ns_dtype, bound):
    x = gaussian(*shape)
    assert error(orthogonalize(x, preset, ns_dtype), plain(x, PRESETS[preset])) < bound


@pytest.mark.parametrize("shape", [(257, 257), (200, 250), (260, 700), (900, 389), (520, 800)])
@pytest.mark.parametrize("rank", [3, 1000])
def test_large_sides_computed_in_strips_agree_with_float64(shape, rank):
    x = gaussian(shape[0], rank) @ gaussian(rank, shape[1], seed=1)
    assert error(orthogonalize(torch.stack([x, -x]))[1], plain(-x)) < 1e-3


@pytest.mark.parametrize("iterations", [1, 2, 3, 9])
def test_a_list_of_coefficients_of_any_length(iterations):
    coefficients = [[1.875, -1.25, 0.375]] * iterations
    x = gaussian(24, 96)
    assert error(orthogonalize(x, coefficients), plain(x, coefficients)) < 1e-4


def test_a_wide_matrix_takes_the_gram_form():
    in_place = {torch.ops.aten.baddbmm_: lambda _, left, right, **__: 2 * left.numel() * right[-1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        orthogonalize(gaussian(32, 128))
    assert counter.get_total_flops() == 30 * 2 * 32**3  # the plain form takes 45


def test_on_real_momentum_16_bits_err_little_more_than_the_plain_form():
    torch.manual_seed(0)
    text = torch.tensor(list(inspect.getsource(nn.Linear).encode())).unfold(0, 17, 1)
    block = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Embedding(256, 64), block, nn.Linear(64, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.95)
    for batch in text[torch.randint(len(text), (10, 8))]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
    for weight in (block.self_attn.in_proj_weight, block.linear1.weight, block.linear2.weight):
        momentum = optimizer.state[weight]["momentum_buffer"]
        exact = plain(momentum)
        allowed = 1.25 * error(plain(momentum, dtype=torch.bfloat16), exact)
        for ns_dtype in ("bf16", "fp16"):
            assert error(orthogonalize(momentum, ns_dtype=ns_dtype), exact) < allowed


@st.composite
def gradients(draw):
    side = st.sampled_from([1, 2, 3, 17, 24, 40])
    shape = draw(st.tuples(side, side | st.just(400)).flatmap(st.permutations))
    rank, seed = draw(st.sampled_from([1, 2, 5, 64])), draw(st.integers(0, 1000))
    x = gaussian(shape[0], rank, seed=seed) @ gaussian(rank, shape[1], seed=seed + 1)
    return x * 10.0 ** draw(st.integers(-6, 6))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(gradients(), st.sampled_from(list(PRESETS)), st.sampled_from(["fp32", "bf16", "fp16"]))
def test_singular_values_are_bounded(x, preset, ns_dtype):
    result = orthogonalize(x, preset, ns_dtype)
    assert result.isfinite().all()
    assert 0.6 < torch.linalg.matrix_norm(result, 2) <= 1.2
    if ns_dtype == "fp32":
        assert error(result, plain(x, PRESETS[preset])) < 1e-3


@settings(derandomize=True, deadline=None, max_examples=60)
@given(gradients())
def test_singular_values_of_muons_step_are_bounded(gradient):
    p = nn.Parameter(torch.zeros_like(gradient))
    p.grad = gradient
    Muon([p], lr=1 / max(1, p.shape[0] / p.shape[1]) ** 0.5, matrices="all_2d").step()
    assert 0.6 < torch.linalg.matrix_norm(p, 2) <= 1.21


@pytest.mark.parametrize("preset", PRESETS)
def test_bf16_survives_a_few_nearly_parallel_rows(preset):
    x = torch.zeros(1500, 17, 26)
    x[:, :2] = gaussian(1500, 1, 26) + 0.2 * gaussian(1500, 2, 26, seed=1)
    assert torch.linalg.matrix_norm(orthogonalize(x, preset, "bf16"), 2).max() <= 1.2


def test_a_stack_equals_its_matrices_alone_and_is_left_as_it_is():
    x = gaussian(2, 3, 64, 20) * torch.logspace(-2, 3, 6).view(2, 3, 1, 1)
    x[1, 1] = 0
    before = x.clone()
    alone = torch.stack([orthogonalize(matrix) for matrix in x.flatten(0, 1)]).view_as(x)
    torch.testing.assert_close(orthogonalize(x), alone, atol=1e-4, rtol=0)
    assert torch.equal(x, before)
    assert not alone[1, 1].any()


def test_the_norm_is_taken_before_any_cast():
    x = (gaussian(20, 64) * 1e4).half()  # its norm overflows fp16
    result = orthogonalize(x, ns_dtype="fp16")
    assert result.dtype == torch.float16
    assert error(result, plain(x)) < 0.01


def test_autocast_does_not_change_the_dtype():
    x = gaussian(20, 64)
    with torch.autocast("cpu", torch.bfloat16):
        inside = orthogonalize(x)
    assert torch.equal(inside, orthogonalize(x))


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match=r"matrices, not torch.float32 \(3,\)"):
        orthogonalize(torch.ones(3))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="bf16 is only fast through oneDNN")
@pytest.mark.parametrize(("stated", "expected"), [("avx512_f", "fp32"), ("avx512_bf16", "bf16")])
def test_a_cpus_dtype_follows_what_it_states(monkeypatch, stated, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {stated: True}, raising=False)
    assert fastest_dtype(CPU) == expected
    assert native_bf16(CPU) == (expected == "bf16")


@pytest.mark.parametrize(("major", "dtype", "bf16"), [(6, "fp32", False), (7, "fp16", False), (9, "fp16", True)])
def test_a_gpus_dtype_follows_its_generation(monkeypatch, major, dtype, bf16):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert (fastest_dtype(torch.device("cuda")), native_bf16(torch.device("cuda"))) == (dtype, bf16)
