"""What the shipped image models share where they can start from pretrained weights."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Target = TypeVar("_Target", bound=Callable[..., Any])


def may_be_pretrained(auto_variant: str | None = None) -> Callable[[_Target], _Target]:
    """Gives a target its `without_pretrained`. `auto_variant` is what `variant: auto` means with pretrained weights."""

    def without_pretrained(node: Mapping[str, Any], for_checkpoint: bool) -> dict[str, Any]:
        if node.get("pretrained") is not True:
            return {}
        is_auto = auto_variant is not None and node.get("variant", "auto") == "auto"
        return {"pretrained": False, "variant": auto_variant} if is_auto else {"pretrained": False}

    def mark(target: _Target) -> _Target:
        vars(target)["without_pretrained"] = without_pretrained
        return target

    return mark
