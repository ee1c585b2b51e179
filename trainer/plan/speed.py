"""Whether a run is long enough to compile, and small enough to gain from a CUDA graph. Nothing here is timed."""

from dataclasses import dataclass

_SECONDS_WORTH_COMPILING = 180
_LAUNCH_SECONDS_PER_TENSOR = 1.5e-4  # the host's time in a pass, for each of the model's parameter tensors


@dataclass(frozen=True)
class UpdateTime:
    """An estimate of the seconds that one update takes on one rank."""

    computing: float
    launching: float

    @classmethod
    def of(cls, flops: float, flops_per_second: float, passes: int, tensors: int) -> "UpdateTime":
        return cls(flops / flops_per_second, passes * tensors * _LAUNCH_SECONDS_PER_TENSOR)

    def repays_compiling(self, updates: int) -> bool:
        return updates * max(self.computing, self.launching) >= _SECONDS_WORTH_COMPILING

    @property
    def is_bound_by_launches(self) -> bool:
        return self.launching > self.computing
