"""One candidate of a comparison, and the overrides and the folder of each of its runs."""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.compare.tuning import Point
from trainer.config.layers import LENGTHS
from trainer.config.schema import Config
from trainer.report.trials import short_name

# For these, what matters is the distance from 1.
_NEAR_ONE = re.compile(r"(momentum|ema_decay|betas\.\d|optimizer\.\w*beta\d?)$")


@dataclass(frozen=True)
class Trial:
    """One run of a comparison."""

    folder: str  # in the sweep's folder. It names the run, so that a repeated command finds it again
    lines: tuple[str, ...]


@dataclass(eq=False)
class Candidate:
    """One combination of the swept overrides."""

    name: str  # those overrides, as one string
    lines: list[str]  # with the overrides that all candidates share
    config: Config
    written: dict[str, Any]  # the config by dotted key, with its interpolations left in
    starts: dict[str, float]  # the keys to tune, with the config's own values
    rungs: list[list[str]] = field(default_factory=list)  # the overrides of each further rung, with its base

    @property
    def branches_from(self) -> str | None:
        return None if self.config.resume == "auto" else self.config.resume

    def values(self, point: Point) -> dict[str, float]:
        """Returns the tuned keys' values at a point of the grid."""
        return {key: _moved(key, start, steps) for (key, start), steps in zip(self.starts.items(), point, strict=True)}

    def trial(self, point: Point, seed: int, length: float = 1, rung: int = 0, repeat: str = "") -> Trial:
        """`repeat` is the override of the key in `hydra.sweeper.over`."""
        tuned = self.values(point)
        more = [*(self.rungs[rung - 1] if rung else ()), *filter(None, [repeat])]
        lines = self.lines_with(tuned | self._length(length) | {"seed": seed}, more)
        words = [short_name(self.name), *(f"{key.removeprefix('optimizer.')} {value}" for key, value in tuned.items())]
        words += [f"length {length}"] * (length != 1) + [repeat] * bool(repeat)
        if rung:  # named by its overrides, so that a later command may have other rungs
            words.append(f"rung {zlib.crc32(' '.join(self.rungs[rung - 1]).encode()):08x}")
        return Trial(_folder_name(" ".join([*words, f"seed {seed}"]).strip()), tuple(lines))

    def lines_with(self, values: Mapping[str, float], more: Sequence[str] = ()) -> list[str]:
        """Its overrides, with `values` and the overrides in `more` in place of those that they make idle."""
        adds = {key_of(line) for line in self.lines if line.startswith("+")}
        more = [f"++{line}" if key_of(line) in adds and line[0] not in "+~" else line for line in more]
        idle = _made_idle([*values, *map(key_of, more)])
        lines = [line for line in self.lines if key_of(line) not in idle]
        return [*lines, *more, *(f"{'++' if key in adds else ''}{key}={value}" for key, value in values.items())]

    def _length(self, multiple: float) -> dict[str, float]:
        key, own = next((key, value) for key in LENGTHS if (value := getattr(self.config.train, key)))
        value = multiple * own if key == "max_epochs" else max(1, round(multiple * own))
        return {} if multiple == 1 else {f"train.{key}": value}


def _moved(key: str, start: float, steps: int) -> float:
    """By factors of 2. Whole numbers stay whole."""
    if _NEAR_ONE.search(key) and start < 1:
        return round(1 - math.ldexp(1 - start, -steps), 12) if steps else start
    return type(start)(math.ldexp(start, steps))


def key_of(line: str) -> str:
    return line.lstrip("+~").partition("=")[0]


def _made_idle(keys: Sequence[str]) -> set[str]:
    """These keys, their alternatives, and those that only served to derive a rate and would be refused beside one."""
    lengths = {f"train.{key}" for key in LENGTHS}
    idle = {*keys, *(f"{key.removesuffix('lr')}blr" for key in keys if key.endswith("optimizer.lr"))}
    idle |= {"lr_scaling.rule", "lr_scaling.reference_batch_size"} if "optimizer.lr" in keys else set()
    return idle | lengths if idle & lengths else idle


def _folder_name(text: str) -> str:
    """Where the name cannot hold all of `text`, a checksum keeps it apart from others."""
    plain = re.sub("[ =]", "_", text)
    name = re.sub(r"[^\w.+-]|^\.", "_", plain, flags=re.ASCII)[:120]
    return name if name == plain else f"{name}_{zlib.crc32(ascii(text).encode()):08x}"
