"""torch gives `shard.norm().item()` for one rank's rows alone, in silence. Here it is an error."""

from typing import Any

from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from trainer.errors import UsageError
from trainer.torch_internals import never_compile_alone

_READS = ("item", "tolist", "__float__", "__int__", "__index__", "__bool__")


class NoNumbersFromShards(TorchFunctionMode):
    """A context in which a Python number cannot be read from a tensor that differs between the ranks."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], DTensor) and _reads_a_number(function, args[0]):
            if not all(placement.is_replicate() for placement in args[0].placements):
                raise UsageError(
                    "A number is read from a sharded weight, and would be that of one rank's rows alone. "
                    "Take the weight's full_tensor() first, on every rank."
                )
            args = args[0].to_local(), *args[1:]
        return function(*args, **kwargs or {})


def _reads_a_number(function: Any, tensor: DTensor) -> bool:
    name = getattr(function, "__name__", "")
    return name in _READS or (name == "__format__" and tensor.ndim == 0)


never_compile_alone(NoNumbersFromShards.__torch_function__)
never_compile_alone(_reads_a_number)
