"""`model=resnet18`, `resnet50`, `vit` and `swin`: torchvision's, fitted to the data's images."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from trainer.errors import UsageError
from trainer.models._checks import MAX_DEPTH, check, check_image_model
from trainer.models._pretrained import may_be_pretrained
from trainer.models.vision.weights import imagenet_weights, load_fitted
from trainer.parallel.workarounds import image_memory_format

# Up to this side, a stem made for ImageNet leaves too few positions for the layers after it.
_SMALL_IMAGE = 64
_RESNET_DEPTHS = ("18", "34", "50", "101", "152")
# Variant: (patch size, shape). All but mini are torchvision's, and have weights.
_VITS = {
    "mini": (16, {"width": 192, "depth": 6, "heads": 3}),
    "b_16": (16, {"width": 768, "depth": 12, "heads": 12}),
    "b_32": (32, {"width": 768, "depth": 12, "heads": 12}),
    "l_16": (16, {"width": 1024, "depth": 24, "heads": 16}),
    "l_32": (32, {"width": 1024, "depth": 24, "heads": 16}),
}
# Variant: (stochastic depth, shape).
_SWINS: dict[str, tuple[float, dict[str, Any]]] = {
    "mini": (0.1, {"width": 48, "depths": [2, 2, 4], "heads": [2, 4, 8], "window_size": 4}),
    "t": (0.2, {"width": 96, "depths": [2, 2, 6, 2], "heads": [3, 6, 12, 24], "window_size": 7}),
    "s": (0.3, {"width": 96, "depths": [2, 2, 18, 2], "heads": [3, 6, 12, 24], "window_size": 7}),
    "b": (0.5, {"width": 128, "depths": [2, 2, 18, 2], "heads": [4, 8, 16, 32], "window_size": 7}),
}


class VisionTransformer(models.VisionTransformer):
    capturable = True

    def no_weight_decay(self) -> set[str]:
        return {"class_token", "encoder.pos_embedding"}


class SwinTransformer(models.SwinTransformer):
    capturable = True

    def no_weight_decay_keywords(self) -> set[str]:
        return {"relative_position_bias_table"}


@may_be_pretrained()
def resnet(
    depth: int,
    num_classes: int,
    in_channels: int,
    image_size: int,
    stem: str = "auto",
    pretrained: bool = False,
) -> nn.Module:
    check_image_model(num_classes, in_channels, image_size, pretrained)
    architecture = "resnet" + check.choice("depth", str(depth), _RESNET_DEPTHS)
    check.choice("stem", stem, ["auto", "small", "imagenet"])
    small = image_size <= _SMALL_IMAGE if stem == "auto" else stem == "small"
    model = models.get_model(architecture, num_classes=num_classes)
    vars(model)["capturable"] = True
    kernel, stride = (3, 1) if small else (7, 2)
    model.conv1 = nn.Conv2d(in_channels, 64, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    if small:
        model.maxpool = nn.Identity()
    if pretrained:
        load_fitted(model, imagenet_weights(architecture), stem="conv1", head="fc")
    return model.to(memory_format=image_memory_format())


@may_be_pretrained(auto_variant="b_16")
def vit(
    num_classes: int,
    in_channels: int,
    image_size: int,
    variant: str = "auto",
    pretrained: bool = False,
    patch_size: int | None = None,
    width: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    dropout: float = 0.0,
) -> nn.Module:
    check_image_model(num_classes, in_channels, image_size, pretrained)
    variant = _variant(variant, "b_16", image_size, pretrained)
    usual_patch, shape = _VITS[check.choice("variant", variant, _VITS)]
    shape = _reshaped(shape, pretrained, width=width, depth=depth, heads=heads)
    check.whole("depth", shape["depth"], high=MAX_DEPTH)
    if patch_size is None:
        patch_size = usual_patch if image_size > _SMALL_IMAGE else _small_patch(image_size)
    check.counts(patch_size=patch_size, **shape)
    check.fraction("dropout", dropout)
    _check_patches(image_size, patch_size)
    width, heads = shape["width"], shape["heads"]
    if width % heads:
        raise UsageError(f"model.width={width} must be a multiple of model.heads={heads}.")

    model = VisionTransformer(
        image_size, patch_size, shape["depth"], heads, width, 4 * width, dropout, num_classes=num_classes
    )
    model.conv_proj = nn.Conv2d(in_channels, width, patch_size, patch_size)
    nn.init.trunc_normal_(model.conv_proj.weight, std=1 / math.sqrt(in_channels * patch_size**2))
    nn.init.zeros_(model.conv_proj.bias)
    if pretrained:
        weights = interpolate_embeddings(image_size, patch_size, imagenet_weights(f"vit_{variant}"))
        load_fitted(model, weights, stem="conv_proj", head="heads.head")
    return model


@may_be_pretrained(auto_variant="t")
def swin(
    num_classes: int,
    in_channels: int,
    image_size: int,
    variant: str = "auto",
    pretrained: bool = False,
    patch_size: int | None = None,
    width: int | None = None,
    depths: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    window_size: int | None = None,
    stochastic_depth: float | None = None,
    dropout: float = 0.0,
) -> nn.Module:
    check_image_model(num_classes, in_channels, image_size, pretrained)
    variant = _variant(variant, "t", image_size, pretrained)
    usual_stochastic_depth, shape = _SWINS[check.choice("variant", variant, _SWINS)]
    if variant == "mini" and image_size % 7 == 0:  # windows then tile the image without padding
        shape = shape | {"window_size": 7}
    shape = _reshaped(shape, pretrained, width=width, depths=depths, heads=heads, window_size=window_size)
    if patch_size is None:
        patch_size = 4 if image_size > _SMALL_IMAGE else 2
    if stochastic_depth is None:
        stochastic_depth = usual_stochastic_depth
    check.counts(patch_size=patch_size, width=shape["width"], window_size=shape["window_size"])
    check.fraction("stochastic_depth", stochastic_depth)
    check.fraction("dropout", dropout)
    _check_patches(image_size, patch_size)
    _check_stages(shape["width"], shape["depths"], shape["heads"])

    model = SwinTransformer(
        patch_size=[patch_size] * 2,
        embed_dim=shape["width"],
        depths=list(shape["depths"]),
        num_heads=list(shape["heads"]),
        window_size=[shape["window_size"]] * 2,
        dropout=dropout,
        stochastic_depth_prob=stochastic_depth,
        num_classes=num_classes,
    )
    model.features[0][0] = nn.Conv2d(in_channels, shape["width"], patch_size, patch_size)
    if pretrained:
        load_fitted(model, imagenet_weights(f"swin_{variant}"), stem="features.0.0", head="head")
    return model


def _variant(variant: str, standard: str, image_size: int, pretrained: bool) -> str:
    if variant == "auto":
        return standard if pretrained or image_size > _SMALL_IMAGE else "mini"
    if variant == "mini" and pretrained:
        raise UsageError(f"model.variant=mini has no pretrained weights. Use model.variant={standard}.")
    return variant


def _reshaped(shape: dict[str, Any], pretrained: bool, **given: Any) -> dict[str, Any]:
    changes = {key: value for key, value in given.items() if value is not None and value != shape[key]}
    if pretrained and changes:
        key = next(iter(changes))
        raise UsageError(
            f"model.{key}={changes[key]} does not fit the pretrained weights, which have {shape[key]}. "
            "Leave it out, or set model.pretrained=false."
        )
    return shape | changes


def _small_patch(image_size: int) -> int:
    """The largest patch that tiles the image at least seven times a side."""
    return max(size for size in range(1, max(image_size // 7, 1) + 1) if image_size % size == 0)


def _check_patches(image_size: int, patch_size: int) -> None:
    if image_size % patch_size:
        raise UsageError(
            f"Patches of model.patch_size={patch_size} do not tile images of {image_size} pixels. "
            "Choose a patch size that divides the image size."
        )


def _check_stages(width: int, depths: Sequence[int], heads: Sequence[int]) -> None:
    check.count_list("depths", depths)
    check.count_list("heads", heads)
    if len(depths) != len(heads):
        raise UsageError(f"model.depths={depths} and model.heads={heads} must each have one entry a stage.")
    if not 2 <= sum(depths) <= MAX_DEPTH:
        raise UsageError(f"model.depths={depths} must add up to two blocks or more, and {MAX_DEPTH} at most.")
    if any(width * 2**stage % count for stage, count in enumerate(heads)):
        raise UsageError(
            f"model.heads={heads} must divide each stage's width, which starts at model.width={width} and doubles."
        )
