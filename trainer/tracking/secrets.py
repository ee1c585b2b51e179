"""The old place of trainer.secrets, until the W&B tracker has moved."""

from trainer.secrets import redact

__all__ = ["redact"]
