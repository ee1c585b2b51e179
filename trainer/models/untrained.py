"""Builds a pretrained model's architecture without its weights, for a checkpoint that brings its own."""

from collections.abc import Mapping
from typing import Any

from trainer.hugging_face import CAUSAL_LM

# What `variant: auto` stands for with pretrained weights.
_PRETRAINED_VARIANTS = {"vit": "b_16", "swin": "t"}


def outline_of(node: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a model of the same shape that reads no weights, for a dry run."""
    if node.get("_target_") == CAUSAL_LM and node.get("pretrained", True) is True:
        return {**node, "_reads_weights": False}
    return without_pretrained_weights(node)


def without_pretrained_weights(node: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the same model with random weights. A user's own is left as it is."""
    target = str(node.get("_target_"))
    if node.get("pretrained") is not True or not target.startswith(("trainer.", "timm.")):
        return dict(node)
    if node.get("lora_rank"):  # its checkpoints leave the pretrained weights out
        return dict(node)
    changes: dict[str, Any] = {"pretrained": False}
    name = target.rpartition(".")[2]
    if target == CAUSAL_LM:  # the model's own vocabulary, which may be larger than the data's
        changes["vocab_size"] = None
    if name in _PRETRAINED_VARIANTS and node.get("variant", "auto") == "auto":
        changes["variant"] = _PRETRAINED_VARIANTS[name]
    return {**node, **changes}
