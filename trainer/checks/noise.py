"""Takes out of a pass what may honestly differ between batches: dropout, a norm's statistics, and a task's noise."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.build.trial import is_batchnorm_without_statistics
from trainer.engine.learner import Learner
from trainer.parallel.running_statistics import has_statistics

_DRAW = re.compile(r"(rand|randn|randint)(_like)?|(normal|uniform|bernoulli|exponential|random|multinomial|poisson)_?")


@contextlib.contextmanager
def steady_layers(learner: Learner, changing: Collection[str]) -> Iterator[None]:
    """Puts the layers that have statistics into eval mode. `changing` names the other state that a pass moves."""
    owners = {name.rpartition(".")[0] for name in changing} - {"", "task"}
    with contextlib.ExitStack() as hooks:
        for name, layer in learner.named_parts():
            if is_batchnorm_without_statistics(layer):  # it would use the batch's in eval mode too
                hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output: inputs[0].to(output.dtype)))
            if has_statistics(layer) or name in owners or isinstance(layer, nn.MultiheadAttention):
                layer.training = False
        yield


class SameNoise(TorchFunctionMode):
    """Each sample gets the noise that it got in the first pass, in whatever batch it is now. Dropout is off."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: dict[Any, Tensor] = {}

    def for_samples(self, samples: Sequence[int]) -> "SameNoise":
        self._samples, self._draws = samples, 0
        return self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if "dropout" in name and args:
            return args[0]
        if function is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = function(*args, **kwargs)
        if _DRAW.fullmatch(name):
            self._draws += 1
            is_for_batch = (self._draws, None, result.shape) in self._drawn or result.shape[:1] != (len(self._samples),)
            for sample, noise in (
                [(None, result.data)] if is_for_batch else zip(self._samples, result.data, strict=True)
            ):
                noise.copy_(self._drawn.setdefault((self._draws, sample, noise.shape), noise.clone()))
        return result
