"""What the shipped image models share where they can start from pretrained weights."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FILTERS: dict[Any, int] = {"nearest": 0, "bilinear": 2, "bicubic": 3}  # Pillow's numbers
_Target = TypeVar("_Target", bound=Callable[..., Any])


def may_be_pretrained(
    auto_variant: str | None = None,
    inputs: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda node: {},
) -> Callable[[_Target], _Target]:
    """Gives a target its `without_pretrained` and `data_defaults`.

    With pretrained weights, `auto_variant` is what `variant: auto` means, and `inputs` describes them as timm does.
    """

    def data_defaults(node: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
        if node.get("pretrained") is not True or "mean" not in data:
            return {}
        known = IMAGENET | {key: value for key, value in inputs(node).items() if value}
        # Grey images get the average, as the first filters are summed for them.
        own: dict[str, Any] = {
            key: [round(float(np.mean(known[key])), 4)] if np.size(data[key]) == 1 else list(known[key])
            for key in IMAGENET
        }
        if "input_size" in known and "image_size" in data:
            larger, v2 = int(data["image_size"] / known.get("crop_pct", 1)), "torchvision.transforms.v2"
            resize = {
                "_target_": f"{v2}.Resize",
                "size": larger,
                "interpolation": _FILTERS.get(known.get("interpolation"), 2),
            }
            own["val_transform"] = [resize, {"_target_": f"{v2}.CenterCrop", "size": data["image_size"]}]
            own["image_size"] = known["input_size"][-1]
        return own

    def without_pretrained(node: Mapping[str, Any], for_checkpoint: bool) -> dict[str, Any]:
        if node.get("pretrained") is not True:
            return {}
        is_auto = auto_variant is not None and node.get("variant", "auto") == "auto"
        return {"pretrained": False, "variant": auto_variant} if is_auto else {"pretrained": False}

    def mark(target: _Target) -> _Target:
        vars(target).update(without_pretrained=without_pretrained, data_defaults=data_defaults)
        return target

    return mark
