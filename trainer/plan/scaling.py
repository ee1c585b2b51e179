"""How settings follow from the batch, the length and the width. The sources are in docs/scaling.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# How an optimizer's step grows with a matrix. The three of Muon go by the factor on its orthogonal update.
Family = Literal["adam", "muon_rms", "muon_spectral", "muon_plain", "sgd", "soap"]
_FAMILIES: dict[str, Family] = {
    "trainer.optim.AdamW": "adam",
    "torch.optim.AdamW": "adam",
    "schedulefree.AdamWScheduleFree": "adam",
    "trainer.optim.Muon": "muon_plain",
    "trainer.optim.SGD": "sgd",
    "torch.optim.SGD": "sgd",
    "pytorch_optimizer.SOAP": "soap",
}
_BY_ADJUST_LR: dict[Any, Family] = {"rms_norm": "muon_rms", "spectral_norm": "muon_spectral", None: "muon_plain"}
# The power of m by which the learning rate falls, for a hidden matrix and for a head.
_POWERS: dict[Family, tuple[float, float]] = {
    "adam": (1, 1),
    "muon_rms": (0.5, 1),
    "muon_spectral": (0, 0),
    "muon_plain": (0, 0.5),
}


def scale_lr(lr: float, rule: str, batch_size: int, reference: int) -> tuple[float, str]:
    """Returns the learning rate at `batch_size`, given `lr` at the `reference` batch, and the factor as text."""
    factor, formula = {
        "linear": (batch_size / reference, f" × {batch_size}/{reference}"),
        "sqrt": (math.sqrt(batch_size / reference), f" × √({batch_size}/{reference})"),
        "none": (1.0, ""),
    }[rule]
    return lr * factor, formula


def family_of(optimizer: Mapping[str, Any]) -> Family | None:
    """Of an optimizer's node. None if no rule is known for it."""
    if optimizer.get("_target_") in ("trainer.optim.GMuon", "trainer.optim.NorMuon"):
        return _BY_ADJUST_LR.get(optimizer.get("adjust_lr", "rms_norm"))
    return _FAMILIES.get(str(optimizer.get("_target_")))


def has_width_rule(family: Family | None) -> bool:
    return family in _POWERS


@dataclass(frozen=True)
class Growth:
    """How a parameter has grown from its partner in the base."""

    role: Literal["input", "hidden", "head"]  # embeddings, gains and biases count as inputs
    m: float  # its fan-in over the partner's; for an input, the model's

    @property
    def std(self) -> float:
        """The factor on the spread of the partner's first weights."""
        return {"input": 1.0, "hidden": self.m**-0.5, "head": 1 / self.m}[self.role]


class Factors(NamedTuple):
    """On the base's values."""

    lr: float = 1.0
    eps: float = 1.0


def width_factors(growth: Growth, family: Family) -> Factors:
    hidden, head = _POWERS[family]
    lr = growth.m ** -{"input": 0, "hidden": hidden, "head": head}[growth.role]
    return Factors(lr, 1 / growth.m if family == "adam" and growth.role != "head" else 1.0)
