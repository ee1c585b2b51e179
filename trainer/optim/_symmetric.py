"""Products of stacks whose result is known to be symmetric, at little more than half the work.

torch has no such product, and one made of slices loses most of the saving to a call and two copies for each strip.
MKL's documented `cblas_sgemm_batch`, which `torch.bmm` itself calls on x86, takes blocks of any sizes and writes them
in place. So one call computes the upper triangle in strips, and a second mirrors it by multiplying with an identity.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.optim._torch import mkl_sgemm_batch

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112  # from cblas.h
_FLOAT_BYTES = 4
_PIECE = 16  # the floats in a vector register. A strip's height is a multiple of it
_STRIPS = 12
_LEAST_HEIGHT = 32  # lower strips make a step a tenth slower with AVX2
_SMALLEST_SIDE = 192  # below it, mirroring costs more than the strips save
# MKL copies a transposed right factor anew for each strip, so such a product needs fewer and higher ones.
_TRANSPOSED_HEIGHT = 96
_IDENTITY = torch.eye(_PIECE, dtype=torch.float32, device="cpu")

Strides = tuple[int, ...]  # of a stack
Call = Callable[[Tensor, Tensor, Tensor], None]  # left, right, out


def product(left: Tensor, right: Tensor, onto: Tensor | None = None, beta: float = 0.0, alpha: float = 1.0) -> Tensor:
    """Returns left right, or overwrites `onto` with beta onto + alpha left right.

    The factors are stacks (B, n, k) and (B, k, n) of one dtype and device.
    """
    if not (in_strips(left) and (calls := _calls(left.shape, left.stride(), right.stride(), alpha, beta))):
        return torch.bmm(left, right) if onto is None else onto.baddbmm_(left, right, beta=beta, alpha=alpha)
    count, side, _ = left.shape
    out = left.new_empty(count, side, side) if onto is None else onto.contiguous()
    triangle, mirror = calls
    triangle(left, right, out)
    mirror(out, _IDENTITY, out)
    return out


def in_strips(stack: Tensor) -> bool:
    """Returns whether MKL can be given this stack's memory, and would gain by it."""
    return (
        not torch.compiler.is_compiling()
        and min(stack.shape[1:]) >= _SMALLEST_SIDE
        and stack.is_cpu
        and stack.dtype == torch.float32
        and type(stack) is Tensor
        and mkl_sgemm_batch() is not None
    )


class _Block(NamedTuple):
    """A product of rectangles within the matrices, each given by the (row, column) of its first element."""

    corners: tuple[tuple[int, int], ...]  # of left, right and out
    rows: int
    columns: int
    inner: int


@functools.lru_cache(maxsize=1024)
def _calls(shape: torch.Size, left: Strides, right: Strides, alpha: float, beta: float) -> tuple[Call, Call] | None:
    """Returns the calls that compute and mirror the triangle, or None if the ordinary product is the better one."""
    count, side, inner = shape
    is_dense = left[1:] in ((inner, 1), (1, side)) and right[1:] in ((side, 1), (1, inner))
    height = max(_PIECE * round(side / _STRIPS / _PIECE), _LEAST_HEIGHT if right[2] == 1 else _TRANSPOSED_HEIGHT)
    if not (is_dense and count and side >= 4 * height):
        return None
    strips, mirrors = [], []
    for top in range(0, side, height):
        bottom = min(top + height, side)
        strips.append(_Block(((top, 0), (0, top), (top, top)), bottom - top, side - top, inner))
        for column in range(top, bottom, _PIECE) if bottom < side else ():
            mirrors.append(_Block(((bottom, column), (0, 0), (bottom, column)), side - bottom, _PIECE, _PIECE))
    out, transposed = (side * side, side, 1), (side * side, 1, side)
    return (
        _call(count, strips, (left, right, out), alpha, beta),
        _call(count, mirrors, (transposed, (0, _PIECE, 1), out), alpha=1.0, beta=0.0),
    )


def _call(count: int, blocks: Sequence[_Block], strides: Sequence[Strides], alpha: float, beta: float) -> Call:
    """Packs MKL's arguments for these blocks of `count` matrices. Only the addresses differ from call to call."""
    sgemm_batch, total = mkl_sgemm_batch(), count * len(blocks)
    assert sgemm_batch is not None

    def for_all(value: float, code: str = "i") -> bytes:
        return struct.pack(code, value) * total

    # A matrix's blocks stand together, each as a group of one, so that a thread keeps to what is in its cache.
    _, *sizes = zip(*blocks, strict=True)
    rows, columns, inner = (struct.pack(f"{len(blocks)}i", *size) * count for size in sizes)
    form_a, form_b = (for_all(_AS_IS if steps[2] == 1 else _TRANSPOSED) for steps in strides[:2])
    lead_a, lead_b, lead_c = (for_all(max(steps[1:])) for steps in strides)
    head = _ROW_MAJOR, form_a, form_b, rows, columns, inner, for_all(alpha, "f")
    betas, ones, pack = for_all(beta, "f"), for_all(1), struct.Struct(f"{total}P").pack
    offsets = [
        [_FLOAT_BYTES * (index * matrix + i * row + j * column) for index in range(count) for i, j in corners]
        for (matrix, row, column), *corners in zip(strides, *(block.corners for block in blocks), strict=True)
    ]

    @functools.lru_cache(maxsize=32)  # the allocator hands out the same few addresses again
    def pointers(operand: int, start: int) -> bytes:
        return pack(*[start + offset for offset in offsets[operand]])

    def call(left: Tensor, right: Tensor, out: Tensor) -> None:
        a, b, c = pointers(0, left.data_ptr()), pointers(1, right.data_ptr()), pointers(2, out.data_ptr())
        sgemm_batch(*head, a, lead_a, b, lead_b, betas, c, lead_c, total, ones)

    return call
