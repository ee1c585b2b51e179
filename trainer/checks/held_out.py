"""Held-out data is never trained on."""

from collections.abc import Mapping
from typing import Any

from trainer.errors import UsageError


def check_same_split(saved: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    """Refuses to validate on what the weights of `source` were trained on. Both are nodes of `data`."""
    is_same_source = "_target_" in now and all(saved.get(key) == now.get(key) for key in ("_target_", "path"))
    if not is_same_source or now.get("val_path") or not _share_held_out(now) or "val_fraction" not in saved:
        return
    keys = []
    if _share_held_out(now) > _share_held_out(saved):  # a smaller share of the same draw lies within the larger
        keys.append("val_path" if saved.get("val_path") else "val_fraction")
    if _share_held_out(saved) and saved.get("split_seed") != now.get("split_seed"):
        keys.append("split_seed")
    if keys:
        same = " ".join(f"data.{key}={'null' if saved.get(key) is None else saved[key]}" for key in keys)
        raise UsageError(
            f"The weights of {source} were trained on this data with another split, and so on samples "
            f"that are now held out. Set {same}."
        )


def _share_held_out(node: Mapping[str, Any]) -> float:
    """Of the data at `path`. Where `val_fraction` is null, it is a tenth."""
    fraction = node.get("val_fraction")
    return 0 if node.get("val_path") else 0.1 if fraction is None else fraction
