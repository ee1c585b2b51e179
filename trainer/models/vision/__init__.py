"""Image classifiers from torchvision and timm."""

from trainer.models.vision.architectures import SwinTransformer, VisionTransformer, resnet, swin, vit

__all__ = ["SwinTransformer", "VisionTransformer", "resnet", "swin", "vit"]
