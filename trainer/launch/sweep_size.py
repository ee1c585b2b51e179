"""How many jobs a sweep has, and the limit."""

import math
from typing import Any

from hydra.core.override_parser.types import Override

from trainer.errors import UsageError

MAX_JOBS = 10_000


def count_grid(overrides: list[Override]) -> int:
    """Returns how many combinations the overrides make, without listing them. Too many are refused."""
    count = math.prod({override.get_key_element(): _count_values(override) for override in overrides}.values())
    refuse_too_many(count)
    return int(count)


def _count_values(override: Override) -> float:
    """How many values an override sweeps over, without listing a range."""
    if not override.is_sweep_override():
        return 1
    if override.is_interval_sweep():
        raise UsageError(f"{override.input_line} needs a search. Add hydra/sweeper=optuna, or list the values.")
    values: Any = override.value()
    if override.is_range_sweep():
        count = (values.stop - values.start) / values.step if values.step else math.inf
    else:
        count = len(list(override.sweep_string_iterator()))
    if not count > 0:
        raise UsageError(f"{override.input_line} gives no value, so the sweep would have no job.")
    return math.ceil(count) if math.isfinite(count) else count


def refuse_too_many(jobs: float) -> None:
    if jobs > MAX_JOBS:
        raise UsageError(f"The sweep has {jobs:,} jobs, and the limit is {MAX_JOBS:,}. Sweep over fewer values.")
