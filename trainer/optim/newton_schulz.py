"""Newton-Schulz orthogonalisation, in the plain and in the Gram form."""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trainer.optim._settings import check, checked
from trainer.optim.checks import is_list, is_number
from trainer.optim.dtypes import DTYPES, fastest_dtype

Coefficients = tuple[tuple[float, ...], ...]  # (a, b, c) per iteration

# arXiv 2505.16932
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)
_SAFETY = 1.05  # leaves room for singular values that rounding has pushed too high
_PRESETS: dict[str, Coefficients] = {
    "POLAR_EXPRESS_COEFFICIENTS": tuple((a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS),
    "YOU_COEFFICIENTS": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
GRAM_EPS = 1e-7

# At this ratio of the sides both forms take the same number of operations.
_GRAM_ASPECT = 1.5
# Up to this shorter side rounding errors do not average out, and the plain form in fp32 costs little.
_SMALL_SIDE = 16


def resolve_coefficients(preset: str | Sequence[Sequence[float]]) -> Coefficients:
    if isinstance(preset, str) and preset in _PRESETS:
        return _PRESETS[preset]
    rows: list[Any] = list(preset) if is_list(preset) else []
    is_good = bool(rows) and all(is_list(row) and len(row) == 3 and all(map(is_number, row)) for row in rows)
    wanted = f"{' or '.join(_PRESETS)}, or a list with one [a, b, c] per iteration"
    check.require("ns_coefficients_preset", preset, is_good, wanted)
    return tuple(tuple(map(float, row)) for row in rows)


def orthogonalize(
    x: Tensor,
    ns_coefficients_preset: str | Sequence[Sequence[float]] = "POLAR_EXPRESS_COEFFICIENTS",
    ns_dtype: str = "fp32",
) -> Tensor:
    """Move the singular values of a matrix, or of each in a stack (..., rows, columns), close to 1.

    The result has the shape and dtype of `x`, which is left as it is. No gradient flows through it.
    """
    if x.ndim < 2 or not x.is_floating_point():
        raise ValueError(f"orthogonalize takes real floating-point matrices, not {x.dtype} {tuple(x.shape)}.")
    coefficients = resolve_coefficients(ns_coefficients_preset)
    checked(ns_dtype=ns_dtype)
    dtype = DTYPES[fastest_dtype(x.device) if ns_dtype == "auto" else ns_dtype]
    stack = x.detach().to(torch.float32, copy=True).reshape(x.shape[:-2].numel(), *x.shape[-2:])
    with without_autocast(x.device):
        return newton_schulz(stack, coefficients, dtype, GRAM_EPS, gram=True).to(x.dtype).reshape(x.shape)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def newton_schulz(stack: Tensor, coefficients: Coefficients, dtype: torch.dtype, eps: float, gram: bool) -> Tensor:
    """Orthogonalise an fp32 stack (B, rows, columns), which is overwritten. The result is in `dtype`."""
    # In two stages, since one long fp32 sum loses digits on a CPU.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(stack, dim=2), dim=1)  # (B,)
    short, long = sorted(stack.shape[1:])
    x = stack.div_(norms.add_(eps)[:, None, None]).to(dtype if short > _SMALL_SIDE else torch.float32)
    gram = gram and long > _GRAM_ASPECT * short and short > _SMALL_SIDE
    starts = [0, *restarts(len(coefficients), dtype)] if gram else list(range(len(coefficients)))
    identity = torch.eye(short, dtype=x.dtype, device=x.device) if x.dtype == torch.float32 else None
    for start, stop in pairwise([*starts, len(coefficients)]):
        damp = start == 0 and x.dtype == torch.bfloat16
        x = _iterate(x, coefficients[start:stop], identity, damp)
    return x.to(dtype)


def restarts(iterations: int, dtype: torch.dtype) -> list[int]:
    """After how many iterations the Gram form must start afresh from X, before rounding makes it drift."""
    return list(range(2, iterations, 2 if dtype == torch.bfloat16 else 3))


def operations(rows: int, columns: int, gram: bool) -> int:
    """Multiplications in five iterations, as a measure of a matrix's cost."""
    short, long = sorted((rows, columns))
    plain = 10 * long + 5 * short
    return short**2 * (min(plain, 4 * long + 14 * short) if gram else plain)


def _iterate(x: Tensor, coefficients: Coefficients, identity: Tensor | None, damp: bool) -> Tensor:
    """Several iterations on the small Gram matrix, applied to X once. One iteration is the plain form."""
    tall = x.shape[1] >= x.shape[2]  # multiplied from the right, which saves transposing it
    r = gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)  # (B, short, short), as are z and q
    (a, b, c), *rest = coefficients
    if identity is None and not rest:  # in 16 bits, adding aX is more exact than adding a to the diagonal
        z = torch.baddbmm(r, r, r, beta=b, alpha=c)
        return torch.baddbmm(x, x, z, beta=a) if tall else torch.baddbmm(x, z, x, beta=a)

    q = z = _polynomial(r, a, b, c, identity)
    for a, b, c in rest:
        r = torch.bmm(torch.bmm(z, r), z)
        z = _polynomial(r, a, b, c, identity)
        q = torch.bmm(q, z) if tall else torch.bmm(z, q)
    if damp:
        q.div_(_damping(gram))
    return torch.bmm(x, q) if tall else torch.bmm(q, x)


def _polynomial(r: Tensor, a: float, b: float, c: float, identity: Tensor | None) -> Tensor:
    """Returns aI + bR + cR²."""
    if identity is not None and a:  # one pass, where writing to the diagonal would move it between a CPU's cores
        return torch.add(identity, r, alpha=b / a).baddbmm_(r, r, beta=a, alpha=c)
    z = torch.baddbmm(r, r, r, beta=b, alpha=c)
    diagonal = z.diagonal(dim1=1, dim2=2)
    diagonal.copy_(diagonal.float() + a)  # add_ would round a to 16 bits first: twice the error
    return z


def _damping(gram: Tensor) -> Tensor:
    """A divisor (B, 1, 1) that is 1 unless one row of X holds over a tenth of its squared norm.

    When a few nearly parallel rows hold it all, bf16 rounds their Gram matrix so coarsely that a singular
    value can overshoot the range in which the later iterations converge, and grow a millionfold.
    """
    share = gram.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    return 1 + 0.3 * (share - 0.1).clamp_(min=0)
