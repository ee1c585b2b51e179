"""Loads from Hugging Face by name, with one clear message when that fails."""

from pathlib import Path
from typing import Any

from trainer.errors import UsageError


def from_pretrained(auto_class: str, key: str, name: str, hint: str = "", **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name)`, where `name` is the value of the config's `key`."""
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f"{key}={name} needs the transformers package: run `pip install transformers`, "
            f'or `pip install ".[hf]"` in the checkout.{hint}'
        ) from None
    try:
        # Unless it is told, transformers stops to ask whether it may run a repository's own code.
        return getattr(transformers, auto_class).from_pretrained(
            str(Path(name).expanduser()), trust_remote_code=False, **options
        )
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(". ")
        raise UsageError(
            f"Cannot load {key}={name} ({reason}). Give a name on huggingface.co, such as "
            f"distilbert/distilgpt2, or without a network a folder made by save_pretrained.{hint}"
        ) from None
