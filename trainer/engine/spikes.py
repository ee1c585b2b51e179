"""`train.skip_spikes`, by the rule of OLMo-core."""

from collections import deque

import numpy as np

_WINDOW, _FIRST = 128, 64


class Spikes:
    """Knows the losses and gradient norms of the last updates that were made. They are alike on all ranks."""

    def __init__(self, deviations: float) -> None:
        self._deviations = deviations
        self.window: deque[tuple[float, float]] = deque(maxlen=_WINDOW)

    def judge(self, loss: float, norm: float) -> str | None:
        """Returns why this update is to be skipped, or else takes it into the window."""
        if len(self.window) >= _FIRST - 1:
            recent = np.array(self.window)  # (N, 2)
            limits = recent.mean(0) + self._deviations * recent.std(0, ddof=1)
            for name, value, limit in zip(("loss", "gradient norm"), (loss, norm), limits, strict=True):
                if not value <= limit:
                    return f"its {name}, {value:.4g}, was a spike above {limit:.4g}"
        self.window.append((loss, norm))
        return None
