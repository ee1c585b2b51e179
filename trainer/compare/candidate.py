"""One candidate of a comparison, and the overrides and the folder of each of its runs."""

import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.compare.tuning import Point
from trainer.config.schema import Config
from trainer.report.trials import short_name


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

    @property
    def branches_from(self) -> str | None:
        return None if self.config.resume == "auto" else self.config.resume

    def values(self, point: Point) -> dict[str, float]:
        """Returns the tuned keys' values at a point of the grid. Whole numbers stay whole."""
        return {
            key: type(start)(math.ldexp(start, doublings))
            for (key, start), doublings in zip(self.starts.items(), point, strict=True)
        }

    def trial(self, point: Point, seed: int, length: float = 1) -> Trial:
        tuned = self.values(point)
        values = tuned | self._length(length) | {"seed": seed}
        replaced = (*(f"{key}=" for key in values), *_made_idle(tuned))
        lines = [line for line in self.lines if not line.lstrip("+").startswith(replaced)]
        adds = {key_of(line) for line in self.lines if line.startswith("+")}
        lines += [f"{'++' if key in adds else ''}{key}={value}" for key, value in values.items()]

        words = [short_name(self.name), *(f"{key.removeprefix('optimizer.')} {value}" for key, value in tuned.items())]
        words += [f"seed {seed}"] if length == 1 else [f"length {length}", f"seed {seed}"]
        return Trial(_folder_name(" ".join(words).strip()), tuple(lines))

    def _length(self, multiple: float) -> dict[str, float]:
        train = self.config.train
        if multiple == 1:
            return {}
        if train.max_steps is not None:
            return {"train.max_steps": max(1, round(multiple * train.max_steps))}
        assert train.max_epochs is not None
        return {"train.max_epochs": multiple * train.max_epochs}


def key_of(line: str) -> str:
    return line.lstrip("+~").partition("=")[0]


def _made_idle(tuned: Mapping[str, float]) -> list[str]:
    """The beginnings of the overrides that only served to derive a rate, and would be refused beside a given one."""
    idle = [f"{key.removesuffix('lr')}blr=" for key in tuned if key.endswith("optimizer.lr")]
    return [*idle, "lr_scaling."] if "optimizer.lr" in tuned else idle


def _folder_name(text: str) -> str:
    """Where the name cannot hold all of `text`, a checksum keeps it apart from others."""
    plain = re.sub("[ =]", "_", text)
    name = re.sub(r"[^\w.+-]|^\.", "_", plain, flags=re.ASCII)[:120]
    return name if name == plain else f"{name}_{zlib.crc32(ascii(text).encode()):08x}"
