"""torchvision's ImageNet weights, fitted to another stem, image size and head."""

import pickle
from http.client import HTTPException
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import get_model_weights

from trainer.errors import UsageError


def imagenet_weights(architecture: str) -> dict[str, Tensor]:
    weights = get_model_weights(architecture)["DEFAULT"]
    file = Path(torch.hub.get_dir()) / "checkpoints" / weights.url.rpartition("/")[2]
    try:
        return weights.get_state_dict(check_hash=True, weights_only=True, map_location="cpu")
    except (OSError, HTTPException, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        if file.exists():
            raise UsageError(f"Cannot read the weights in {file}. Delete it to download it again.") from None
        raise UsageError(
            f"model.pretrained=true, but the weights cannot be downloaded ({error}). If this machine is "
            f"offline, fetch {weights.url} on another and save it here as {file}."
        ) from None


def load_fitted(model: nn.Module, weights: dict[str, Tensor], stem: str, head: str) -> None:
    """Load every weight. The module `head` keeps its fresh ones if it has another number of classes."""
    fresh = model.state_dict()
    weights[f"{stem}.weight"] = _fit_filters(weights[f"{stem}.weight"], fresh[f"{stem}.weight"].shape)
    for name in (f"{head}.weight", f"{head}.bias"):
        if weights[name].shape != fresh[name].shape:
            weights[name] = fresh[name]
    model.load_state_dict(weights)


def _fit_filters(filters: Tensor, shape: torch.Size) -> Tensor:
    """Filters that answer a small or grey image as the originals answer an enlarged RGB copy of it."""
    _, channels, side, _ = shape
    if channels != filters.shape[1]:
        filters = filters.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    if side != filters.shape[2]:
        filters = F.adaptive_avg_pool2d(filters, side) * (filters.shape[2] / side) ** 2
    return filters  # (out, C, side, side)
