"""The learning rate that follows from the batch."""

import math


def scale_lr(blr: float, rule: str, batch_size: int, reference: int) -> tuple[float, str]:
    """Returns the learning rate at `batch_size`, given `blr` at the `reference` batch, and the formula."""
    factor, formula = {
        "linear": (batch_size / reference, f" × {batch_size}/{reference}"),
        "sqrt": (math.sqrt(batch_size / reference), f" × √({batch_size}/{reference})"),
        "none": (1.0, ""),
    }[rule]
    return blr * factor, f"blr {blr:g}{formula} (lr_scaling.rule={rule})"
