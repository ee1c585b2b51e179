from typing import Any

from trainer.errors import UsageError


def require_counts(minimum: int = 1, **sizes: Any) -> None:
    for key, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool) or size < minimum:
            raise UsageError(f"model.{key}={size} must be a whole number, {minimum} or more.")
