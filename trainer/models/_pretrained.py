"""What the shipped image models share where they can start from pretrained weights."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_Target = TypeVar("_Target", bound=Callable[..., Any])


def may_be_pretrained(
    auto_variant: str | None = None,
    normalisation: Callable[[Mapping[str, Any]], tuple[Any, Any]] = lambda node: IMAGENET,
) -> Callable[[_Target], _Target]:
    """Gives a target its `without_pretrained` and `data_defaults`.

    With pretrained weights, `auto_variant` is what `variant: auto` means, and `normalisation` gives their mean and std.
    """

    def data_defaults(node: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
        if node.get("pretrained") is not True or "mean" not in data:
            return {}
        own = dict(zip(("mean", "std"), normalisation(node), strict=True))
        # Grey images get the average, as the first filters are summed for them.
        return {key: [round(float(np.mean(x)), 4)] if np.size(data[key]) == 1 else list(x) for key, x in own.items()}

    def without_pretrained(node: Mapping[str, Any], for_checkpoint: bool) -> dict[str, Any]:
        if node.get("pretrained") is not True:
            return {}
        is_auto = auto_variant is not None and node.get("variant", "auto") == "auto"
        return {"pretrained": False, "variant": auto_variant} if is_auto else {"pretrained": False}

    def mark(target: _Target) -> _Target:
        vars(target).update(without_pretrained=without_pretrained, data_defaults=data_defaults)
        return target

    return mark
