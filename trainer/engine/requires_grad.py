"""Notices code that freezes or unfreezes a parameter in mid-run, which no optimizer or checkpoint would follow."""

from collections.abc import Collection, Mapping

from torch import Tensor

from trainer.errors import RunError


class RequiresGrad:
    """Which parameters must require gradients, and which must not."""

    def __init__(self, names: Mapping[Tensor, list[str]], on: Collection[Tensor], off: Collection[Tensor]) -> None:
        self._names, self._parameters = names, [*on, *off]
        self._expected = [True] * len(on) + [False] * len(off)

    def accept(self) -> None:
        """The flags are right as they are now: the engine has just set them."""
        self._expected = [p.requires_grad for p in self._parameters]

    def check(self) -> None:
        if [p.requires_grad for p in self._parameters] == self._expected:
            return
        p = next(p for p, flag in zip(self._parameters, self._expected, strict=True) if p.requires_grad != flag)
        effect = "but no optimizer has it" if p.requires_grad else "which a resumed run would not know"
        raise RunError(
            f"Your code has set requires_grad={p.requires_grad} on {self._names[p][0]} in mid-run, {effect}. "
            "Keep the flag as it was at the start. To train a part only from some update on, leave it trainable and "
            "give it a rule in param_groups.rules with a start_step."
        )
