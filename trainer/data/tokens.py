"""The name that stored configs have as a `_target_`."""

from trainer.data.text.token_files import tokens

__all__ = ["tokens"]
