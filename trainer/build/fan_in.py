"""Finds the fan-in of a weight that belongs to no known layer, by watching what is computed with it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from trainer.torch_internals import DispatchMode

# The places of the two factors among the arguments.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "_grouped_mm"), (0, 1))
_PRODUCTS |= dict.fromkeys(("addmm", "baddbmm", "addmv"), (1, 2))
_KEEP_THE_LAYOUT = ("_to_copy", "clone", "mul", "div")


class SummedAxes(DispatchMode):
    """Meanwhile `axes` gets those axes of each of the `weights` that a product or a convolution sums over."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.axes: dict[Tensor, set[int]] = {}
        self._weights = {_storage(weight): (weight, weight) for weight in weights}  # the second keeps the address taken

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in _PRODUCTS:
            left, right = (args[place] for place in _PRODUCTS[name])
            self._note(left, [-1])
            self._note(right, [-min(2, right.ndim)])
        elif name == "convolution":
            weight, is_transposed = args[1], args[6]
            self._note(weight, [0 if is_transposed else 1, *range(2, weight.ndim)])
        elif name in _KEEP_THE_LAYOUT and _storage(args[0]) in self._weights and result.stride() == args[0].stride():
            self._weights[_storage(result)] = self._weights[_storage(args[0])][0], result
        return result

    def _note(self, view: Tensor, dims: list[int]) -> None:
        """A view's strides tell which of the weight's axes lie along `dims`."""
        if _storage(view) not in self._weights:
            return
        weight = self._weights[_storage(view)][0]
        for dim in dims:
            along = range(view.stride(dim), view.stride(dim) * view.size(dim))
            found = {axis for axis in range(weight.ndim) if weight.stride(axis) in along and weight.size(axis) > 1}
            self.axes.setdefault(weight, set()).update(found)


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr() if isinstance(tensor, Tensor) else -1
