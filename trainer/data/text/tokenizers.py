"""Tokenizers that turn a stream of documents into a stream of token ids."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trainer.data.text.files import SEPARATOR, Documents
from trainer.data.text.hf_tokenizer import HuggingFaceTokenizer
from trainer.errors import UsageError

_CHUNK_CHARACTERS = 1 << 18


class Tokenizer(Protocol):
    """Turns documents or a prompt into ids, and ids back into text."""

    vocab_size: int
    identity: str  # equal for two tokenizers whose ids mean the same
    cache_key: str  # equal for two that also split text in the same way
    stored: dict[str, str]  # what a checkpoint keeps, for `stored_tokenizer`
    libraries: tuple[str, ...]

    def encode(self, documents: Documents) -> Iterator[np.ndarray]: ...

    def encode_prompt(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Bytes:
    """The bytes of UTF-8."""

    vocab_size = 256
    identity = cache_key = "bytes"
    libraries: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.stored = {"tokenizer": "bytes"}
        self.start: list[int] = []
        self.end = list(SEPARATOR.encode())

    def pair_ids(self, prompts: list[str], answers: list[str]) -> Iterator[tuple[list[int], list[int]]]:
        return zip(map(self.encode_prompt, prompts), map(self.encode_prompt, answers), strict=True)

    def encode(self, documents: Documents) -> Iterator[np.ndarray]:
        return (np.frombuffer(text.encode(), np.uint8) for text in _joined(documents))

    def encode_prompt(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def decode(self, ids: Sequence[int]) -> str:
        # A model with a padded vocabulary can sample ids that stand for nothing; 0xff is never valid UTF-8.
        return bytes(min(int(token), 0xFF) for token in ids).decode(errors="replace")


class Characters:
    """One id for each character of an alphabet."""

    libraries: tuple[str, ...] = ()

    def __init__(self, alphabet: str) -> None:
        self.alphabet = alphabet
        self.vocab_size = len(alphabet)
        self.identity = self.cache_key = f"chars {alphabet}"
        self.stored = {"tokenizer": "chars", "alphabet": alphabet}

    @classmethod
    def of(cls, documents: Documents) -> "Characters":
        """The characters that occur, in the order of their code points."""
        seen = np.zeros(sys.maxunicode + 1, bool)
        for text in _joined(documents):
            seen[_code_points(text)] = True
        return cls("".join(map(chr, np.flatnonzero(seen))))

    def encode(self, documents: Documents) -> Iterator[np.ndarray]:
        ids = np.full(sys.maxunicode + 1, -1, np.int32)
        ids[_code_points(self.alphabet)] = np.arange(self.vocab_size)
        for text in _joined(documents):
            if (tokens := ids.take(_code_points(text))).min(initial=0) < 0:
                raise UsageError(
                    f"The held-out text has {text[tokens.argmin()]!r}, which the training text does not have. "
                    "Remove it, or train with data.tokenizer=bytes."
                )
            yield tokens

    def encode_prompt(self, text: str) -> list[int]:
        if unknown := [character for character in text if character not in self.alphabet]:
            raise UsageError(f"The prompt has {unknown[0]!r}, which the training text did not have. Leave it out.")
        return [self.alphabet.index(character) for character in text]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.alphabet[token] if token < self.vocab_size else "\ufffd" for token in ids)


def named_tokenizer(name: str) -> Tokenizer:
    """`bytes` or a Hugging Face tokenizer: those that do not depend on the text."""
    return Bytes() if name == "bytes" else HuggingFaceTokenizer(name)


def stored_tokenizer(inference: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that a checkpoint was trained with."""
    name = inference["tokenizer"]
    return Characters(inference["alphabet"]) if name == "chars" else named_tokenizer(name)


def tokenizer_name(stated: str | None, like: Mapping[str, Any] | None) -> str:
    """The tokenizer of a data option. As an extra set it takes the run's, which `like` names."""
    if not like or (name := like.get("tokenizer")) is None:
        return str(stated or "bytes")
    is_default = stated in (None, "bytes", name)  # the option's file says `bytes` where nobody has chosen
    if not is_default and (
        stated == "chars" or named_tokenizer(str(stated)).identity != stored_tokenizer(like).identity
    ):
        raise UsageError(f"An extra set has tokenizer={stated}, and the run has {name}. Leave it out.")
    return str(name)


def end_token(tokenizer: Tokenizer | None) -> int:
    """The id that lies between two documents."""
    if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.wrapped.eos_token_id is None:
        raise UsageError(
            "data.mask_documents needs the id that ends a document. Give a data.tokenizer that has an end token, "
            "or with data=tokens that id as data.end_token."
        )
    return int(tokenizer.wrapped.eos_token_id)


def separator_ends(documents: Documents, counts_bytes: bool) -> Iterator[int]:
    """Where the blank line after each document ends, in the ids of `Bytes` or `Characters`."""
    total = 0
    for document in documents:
        if size := sum(len(piece.encode() if counts_bytes else piece) for piece in document):
            total += size + len(SEPARATOR)
            yield total - 1


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _joined(documents: Documents) -> Iterator[str]:
    """All text with a blank line between documents, in chunks large enough to be worth a NumPy call."""
    chunk: list[str] = []
    size, separator = 0, ""
    for document in documents:
        for piece in filter(None, document):
            chunk += separator, piece
            size, separator = size + len(piece), ""
            if size >= _CHUNK_CHARACTERS:
                yield "".join(chunk)
                chunk = [""]
                size = 0
        separator = SEPARATOR if chunk else ""
    yield "".join(chunk)
