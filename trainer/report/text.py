"""Numbers and users' strings as the report writes them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainer.report import intervals


def printable(text: str) -> str:
    """Spell out what a terminal or browser would act on: escapes, line breaks, direction marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def config_value(value: Any, digits: int = 4) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.{digits}g}" if isinstance(value, float) else printable(str(value))


def assignments(values: Mapping[str, Any]) -> str:
    """Returns 'lr=0.01 model.dropout=0.1'."""
    return " ".join(
        f"{printable(key.removeprefix('optimizer.'))}={config_value(value)}" for key, value in values.items()
    )


def measured(value: float, beside: float | None = None) -> str:
    """Four decimals where losses and accuracies live. A gap gets the decimals of the mean it is `beside`."""
    if not math.isfinite(value):
        return "–"
    scale = abs(value if beside is None else beside)
    if value == 0 or (0.01 <= scale < 1000 and 5e-5 <= abs(value) < 1e4):
        return f"{value:.4f}"
    return f"{value:.{4 if beside is None else 2}g}"


def with_interval(seeds: Sequence[float]) -> str:
    mean = intervals.mean(seeds)
    return measured(mean) + (f" ± {measured(intervals.margin(seeds), mean)}" if len(seeds) > 1 else "")


def with_range(gap: intervals.Gap) -> str:
    """Returns '0.11 (0.09 to 0.13)', in as many digits as show the interval's width and on which side of 0 it lies."""
    if not math.isfinite(gap.margin):
        return f"{gap.mean:.2g}"
    low, high = gap.interval
    size = max(abs(low), abs(high))
    if not 1e-5 <= size < 1e6:
        return f"{gap.mean:.2g} ({low:.2g} to {high:.2g})"
    finest = max(min(abs(gap.mean) / 10, gap.margin, abs(low)), size / 500)
    digits = max(0, -math.floor(math.log10(finest) + 1e-9))
    return f"{gap.mean:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def whole(count: float) -> str:
    return "" if math.isnan(count) else f"{count:,.0f}"


def duration(seconds: float) -> str:
    decimals = 0 if seconds >= 100 else 1 if seconds >= 1 else 2
    return "" if math.isnan(seconds) else f"{seconds:,.{decimals}f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str], limit: int = 3) -> str:
    """Returns 'a, b and c', or 'a, b, c and 7 more'."""
    names = list(items)
    if len(names) > limit + 1:
        names = [*names[:limit], f"{len(names) - limit} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
