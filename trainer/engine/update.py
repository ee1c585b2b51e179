"""One update: accumulate, sum over the ranks, normalise, clip, step.

On a CPU the running sums are Python floats. On a GPU they stay tensors, so that the host never waits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from trainer.config.schema import Config
from trainer.engine.learner import Learner
from trainer.errors import RunError
from trainer.hardware.device import DTYPES
from trainer.hardware.gradients import GradientSum
from trainer.hardware.loss_scale import LossScale
from trainer.hardware.ranks import Ranks


@dataclass(slots=True)
class Result:
    stop: int  # the ranks' common answer to `stop_request`
    skipped: str | None = None  # why
    loss_sum: Any = 0.0
    count: Any = 0.0
    samples: Any = 0
    grad_norm: Any = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)  # this rank's sums


class Updater:
    def __init__(self, config: Config, learner: Learner, optimizer: Optimizer, ranks: Ranks, batch_size: int) -> None:
        self._learner, self._optimizer, self._ranks = learner, optimizer, ranks
        self._clip, hardware = config.train.clip_grad_norm, config.hardware
        self._allow_unused = hardware.find_unused_parameters
        self._names = {p: name.removeprefix("model.") for name, p in learner.modules.named_parameters()}
        self._parameters = [p for p in self._names if p.requires_grad]
        self._device, self._is_async = learner.device.torch, learner.device.is_async
        self._sum_dtype = torch.float32 if self._device.type == "mps" else torch.float64
        # The true count is known only after the last pass. Dividing by a guess keeps 16-bit gradients in range.
        self._expected_count = ranks.from_first(learner.count_per_sample) * batch_size
        self.loss_scale = LossScale.of(hardware.loss_scale) if learner.device.precision == "fp16" else None
        self._is_finite: Any = True
        self._sum = None
        if ranks.size > 1:
            dtype = DTYPES[hardware.grad_dtype] if hardware.grad_dtype else None
            self._sum = GradientSum(self._parameters, dtype, overlap=not hardware.sync_batchnorm)

    def __call__(self, passes: list[Any], samples: int, stop_request: Callable[[], int]) -> Result:
        for p in self._parameters:
            p.grad = None
        scale = (self.loss_scale.value if self.loss_scale else 1.0) / self._expected_count
        result = Result(0, samples=samples)
        has_targets = False
        for index, batch in enumerate(passes, 1):
            has_targets |= self._accumulate(batch, scale, index == len(passes), result)
        result.stop = stop_request()
        if self._sum is not None:
            has_targets = self._sum_over_ranks(self._sum, has_targets, result)
        if not has_targets:
            result.skipped = "the batch had no targets to count"
        elif not self._normalise_and_clip(scale, result):
            result.skipped = "the gradients overflowed in fp16"
        else:
            self._optimizer.step()
        return result

    def _accumulate(self, batch: Any, scale: float, is_last: bool, result: Result) -> bool:
        loss, count, metrics = self._learner(batch)
        ask_host = self._is_async and isinstance(count, Tensor) and hasattr(self._learner.task, "has_targets")
        has_targets = self._learner.task.has_targets(batch) if ask_host else bool(count > 0)
        if is_last and has_targets and self._sum is not None:
            self._sum.before_last_pass()
        if has_targets:
            loss = loss.float() if loss.itemsize < 4 else loss  # 16 bits would round the scale
            loss.backward(torch.full_like(loss, scale))
            result.loss_sum += self._scalar(loss)
            result.count += self._scalar(count)
            for name, value in metrics.items():
                result.metrics[name] = result.metrics.get(name, 0.0) + self._scalar(value)
        elif self._sum is not None and not self._sum.overlap and loss.requires_grad:
            loss.backward(torch.zeros_like(loss))  # synchronised BatchNorm needs every rank's backward pass
        return has_targets

    def _scalar(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return float(value)
        return value.detach().to(self._sum_dtype).reshape(()) if self._is_async else value.item()

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self._device)
        return torch.full((), value, dtype=self._sum_dtype, device=self._device)

    def _sum_over_ranks(self, gradients: GradientSum, has_targets: bool, result: Result) -> bool:
        used = gradients.send_rest()
        sums = torch.stack([self._tensor(value) for value in (result.loss_sum, result.count, result.samples)])
        summing = dist.all_reduce(sums, async_op=True)
        result.stop, any_targets, *used = self._ranks.maximum([result.stop, has_targets, *used])
        summing.wait()
        gradients.receive(used)
        result.loss_sum, result.count, result.samples = sums.unbind() if self._is_async else sums.tolist()
        return bool(any_targets)

    def _normalise_and_clip(self, scale: float, result: Result) -> bool:
        """Leaves the clipped gradient of the mean loss in place. False if fp16 overflowed."""
        grads = [p.grad for p in self._parameters if p.grad is not None]
        if not grads or (not self._allow_unused and len(grads) < len(self._parameters)):
            unused = next(self._names[p] for p in self._parameters if p.grad is None)
            raise RunError(
                f"{unused} got no gradient. Make the loss depend on it, freeze it, "
                "or set hardware.find_unused_parameters=true."
            )
        factor = 1 / (result.count * scale)
        norm = self._scalar(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))) * factor
        result.grad_norm = norm
        total = norm + result.loss_sum
        is_finite = total.isfinite() if self._is_async else math.isfinite(total)
        if self.loss_scale is not None:
            is_finite = bool(is_finite)  # fp16's one synchronisation
            self.loss_scale.adapt(overflowed=not is_finite)
            if not is_finite:
                return False
        self._is_finite = self._is_finite & is_finite
        if not self._is_async:
            self.check_finite()
        if self._clip is not None:
            shrink = self._clip / (norm + 1e-6)
            factor = factor * (shrink.clamp(max=1.0) if self._is_async else min(shrink, 1.0))
        if self._is_async:
            torch._foreach_mul_(grads, self._tensor(factor).float())
            if self.loss_scale is None:
                diverged = ~self._is_finite
                for grad in grads:
                    grad.masked_fill_(diverged, 0)
        elif factor != 1:
            torch._foreach_mul_(grads, factor)
        return True

    def check_finite(self) -> None:
        if not self._is_finite:
            raise RunError(
                "The run diverged: the loss or its gradient is not finite (NaN or infinity). "
                "Lower the learning rate, lengthen the warm-up, or check the data."
            )

    def close(self) -> None:
        if self._sum is not None:
            self._sum.close()
