"""`data.mix_images`: mixup and cutmix that do not depend on how the effective batch is split."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from trainer.errors import UsageError, suggest
from trainer.loading.seeding import derive
from trainer.optim.checks import Checks

_KINDS = {"mixup_alpha": v2.MixUp, "cutmix_alpha": v2.CutMix}


class ImageMixer:
    """Gives each micro-batch its rows of what torchvision's MixUp or CutMix makes of the whole effective batch.

    Those mix each image with the one before it, so a micro-batch reads one image more than it holds. The kind, the
    weight and the box are drawn once for an update, from the seed and its position.
    """

    def __init__(self, transforms: list[Any], seed: int) -> None:
        self._transform, self._seed = v2.RandomChoice(transforms), seed

    def __call__(self, read: Callable[[np.ndarray], Any], rows: range, size: int, position: int) -> list[Tensor]:
        """Returns the mixed `rows` of a batch of `size`. `read` gives the images and labels of any of its rows."""
        images, labels = read(np.arange(rows.start - 1, rows.stop) % size)  # (B + 1, C, H, W), (B + 1,)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive("mix images", self._seed, position))
            mixed, shares = self._transform(images, labels.long())
        # The copy keeps the images' memory format.
        return [torch.empty_like(images[1:]).copy_(mixed[1:]), shares[1:]]  # (B, C, H, W), (B, classes)


def image_mixer(node: Any, example: Any, classes: Callable[[], int | None], seed: int) -> ImageMixer | None:
    """Builds what `data.mix_images` asks for, if anything. `example` is a batch of the training data."""
    if not isinstance(node, Mapping):
        raise UsageError(f"data.mix_images={node!r} must have the keys mixup_alpha, cutmix_alpha or both.")
    for key, alpha in node.items():
        if key not in _KINDS:
            raise UsageError(f"Unknown key data.mix_images.{key}.{suggest(key, _KINDS)} It has {', '.join(_KINDS)}.")
        is_valid = alpha is None or (type(alpha) in (int, float) and 0 <= alpha < np.inf)
        Checks("data.mix_images.{key}={value!r}", UsageError).require(key, alpha, is_valid, "a number of at least 0")
    if not any(node.values()):
        return None
    parts = example if isinstance(example, list | tuple) else []
    if [(part.ndim, part.is_floating_point()) for part in parts if isinstance(part, Tensor)] != [(4, True), (1, False)]:
        raise UsageError("data.mix_images needs samples of (an image of floats, a class number). Leave it out.")
    if (count := classes()) is None:
        raise UsageError("data.mix_images needs the number of classes. Give the stream an attribute num_classes.")
    return ImageMixer(
        [kind(alpha=float(node[k]), num_classes=count) for k, kind in _KINDS.items() if node.get(k)], seed
    )
