"""Text and token ids, served as windows for a language model."""

from trainer.data.text.corpus import python_source, text

__all__ = ["python_source", "text"]
