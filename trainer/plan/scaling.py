"""How settings follow from the batch, the length and the width. The sources are in docs/scaling.md."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainer.config.schema import ScalingRule

ADAM = ScalingRule(hidden=1, head=1, eps=True)


def scale_lr(lr: float, rule: str, batch_size: int, reference: int) -> tuple[float, str]:
    """Returns the learning rate at `batch_size`, given `lr` at the `reference` batch, and the factor as text."""
    factor, formula = {
        "linear": (batch_size / reference, f" × {batch_size}/{reference}"),
        "sqrt": (math.sqrt(batch_size / reference), f" × √({batch_size}/{reference})"),
        "none": (1.0, ""),
    }[rule]
    return lr * factor, formula


@dataclass(frozen=True)
class Growth:
    """How a parameter has grown from its partner in the base."""

    role: Literal["input", "hidden", "head"]  # embeddings, gains and biases count as inputs
    m: float  # its fan-in over the partner's; for an input, the model's

    @property
    def std(self) -> float:
        """The factor on the spread of the partner's initial weights."""
        return {"input": 1.0, "hidden": self.m**-0.5, "head": 1 / self.m}[self.role]


class Factors(NamedTuple):
    """On the base's values."""

    lr: float = 1.0
    eps: float = 1.0


def width_factors(growth: Growth, rule: ScalingRule) -> Factors:
    assert rule.hidden is not None
    lr = growth.m ** -{"input": 0, "hidden": rule.hidden, "head": rule.head}[growth.role]
    return Factors(lr, 1 / growth.m if rule.eps and growth.role != "head" else 1.0)
