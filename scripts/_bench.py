"""What the benchmarks share: taking turns, and printing the results."""

import os
import platform
import statistics
from collections.abc import Callable
from pathlib import Path


def processor() -> str:
    """The processor's name, the cores this process may use, and its widest matrix instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = facts.get("model name") or platform.processor() or platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    flags = facts.get("flags", "").split()
    widest = [flag for flag in ("amx_bf16", "avx512_bf16", "avx512f", "avx2") if flag in flags][:1]
    return ", ".join([name, f"{cores} cores", *widest])


def in_turn(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's measurements, one a round. The first place rotates, so that drift favours nobody."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for done in range(rounds):
        first = done % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def report(title: str, unit: str, results: dict[str, list[float]], baseline: str) -> None:
    """Print each contender's median, its range, and its median divided by the baseline's."""
    reference = statistics.median(results[baseline])
    rows = [["", f"median {unit}", "min", "max", f"ratio to {baseline}"]]
    for name, values in results.items():
        median = statistics.median(values)
        ratio = f"{median / reference:.2f}" if reference else "-"
        rows.append([name, *map(_figure, (median, min(values), max(values))), ratio])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title} ({len(results[baseline])} rounds; {processor()})")
    for name, *cells in rows:
        figures = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print(name.ljust(widths[0]), *figures, sep="  ", flush=True)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
