"""Finds and loads what a Hugging Face name or folder holds, with one clear message when that fails."""

import sys
from pathlib import Path
from typing import Any

from trainer.errors import UsageError

DEFAULT_MODEL = "distilbert/distilgpt2"


def from_pretrained(auto_class: str, key: str, name: str, hint: str = "", **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name)`, where `name` is the value of the config's `key`."""
    location, revision = _parts(name)
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f"{key}={name} needs the transformers package: run `pip install transformers`, "
            f'or `pip install ".[hf]"` in the checkout.{hint}'
        ) from None
    if not sys.stderr.isatty():  # each rank would write its bars into the log
        transformers.logging.disable_progress_bar()
    try:
        # Unless it is told, transformers stops to ask whether it may run a repository's own code.
        return getattr(transformers, auto_class).from_pretrained(
            location, revision=revision, trust_remote_code=False, **options
        )
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(". ")
        raise UsageError(
            f"Cannot load {key}={name} ({reason}). Give a name on huggingface.co, such as "
            f"distilbert/distilgpt2, or without a network a folder made by save_pretrained.{hint}"
        ) from None


def lacks_tokenizer(name: str) -> bool:
    """Whether `name` is a folder into which a model was saved alone."""
    folder = Path(name).expanduser()
    return folder.is_dir() and not any(file for start in ("tokenizer", "vocab") for file in folder.glob(f"{start}*"))


def at_revision(name: str, revision: str | None) -> str:
    """NAME@REVISION, which the functions here take. A folder has no revisions."""
    return name if revision is None or Path(name).expanduser().is_dir() else f"{name}@{revision}"


def _parts(name: str) -> tuple[str, str | None]:
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder), None
    location, _, revision = name.partition("@")
    return location, revision or None


def local_folder(name: str) -> Path:
    """Where the files of a model lie that transformers has loaded. In the Hub's cache, it is named after the commit."""
    from transformers.utils import cached_file

    location, revision = _parts(name)
    return Path(str(cached_file(location, "config.json", revision=revision, local_files_only=True))).parent


def weight_files(name: str) -> list[Path]:
    """The files from which transformers has loaded the model `name`."""
    folder = local_folder(name)
    for pattern in ("model.safetensors", "model*.safetensors", "pytorch_model*.bin", "*.safetensors"):
        if files := sorted(folder.absolute().glob(pattern)):
            return files
    raise UsageError(f"model.name={name} has no files of weights in {folder}. Give a folder made by save_pretrained.")
