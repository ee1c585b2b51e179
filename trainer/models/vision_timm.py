"""The name that stored configs have as a `_target_`."""

from trainer.models.vision.timm_models import timm_model

__all__ = ["timm_model"]
