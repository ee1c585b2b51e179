"""The fp16 loss scale, by torch.amp.GradScaler's rule. The update removes it with its other factors."""

from dataclasses import dataclass

_FIRST = 2.0**16
_GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """A dynamic scale halves at an overflow, and doubles after a stretch without one."""

    value: float
    dynamic: bool
    good_updates: int = 0

    @classmethod
    def of(cls, setting: float | str) -> "LossScale":
        return cls(_FIRST, dynamic=True) if isinstance(setting, str) else cls(setting, dynamic=False)

    def adapt(self, overflowed: bool) -> None:
        if not self.dynamic:
            return
        self.good_updates += 1
        if overflowed or self.good_updates == _GROWTH_INTERVAL:
            self.value *= 0.5 if overflowed else 2.0
            self.good_updates = 0
