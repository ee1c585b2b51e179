"""The name that stored configs have as a `_target_`."""

from trainer.data.images.folder import image_folder

__all__ = ["image_folder"]
