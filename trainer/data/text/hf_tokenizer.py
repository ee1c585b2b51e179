"""A Hugging Face tokenizer that gives a long document's tokens without holding the document.

Tokens near the edge of a part can differ from those of the whole text. So each part starts with the end of
the one before, and the two are joined in the middle of that overlap, after a check that they agree there.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.data.hub import from_pretrained
from trainer.data.text.files import SEPARATOR, Documents
from trainer.errors import UsageError

# In characters. The tokenizer takes hundreds of bytes for each, and spreads a batch's parts over the cores.
_PART = 1 << 13
_OVERLAP = 1 << 9
_BATCH = 1 << 17
_LONGEST_UNBROKEN = 1 << 18
_LONGEST_TOKEN = 256


class _Part(NamedTuple):
    overlap: str  # empty at the start of a document
    fresh: str


class HuggingFaceTokenizer:
    libraries: tuple[str, ...] = ("transformers", "tokenizers")

    def __init__(self, name: str) -> None:
        hint = " The built-in tokenizers are bytes and chars."
        self._name, folder = name, Path(name).expanduser()
        self.stored = {"tokenizer": str(folder.absolute()) if folder.is_dir() else name}
        self.wrapped = tokenizer = from_pretrained("AutoTokenizer", "data.tokenizer", name, hint)
        vocabulary = tokenizer.get_vocab()
        if vocabulary.keys() <= set(tokenizer.all_special_tokens):  # what a model saved alone loads as
            raise UsageError(f"data.tokenizer={name} has no tokenizer files. Name the model that it came from.")
        self.vocab_size = max(vocabulary.values()) + 1
        self.identity = hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else name
        added = tokenizer("")["input_ids"]
        self.start = [tokenizer.bos_token_id] if added[:1] == [tokenizer.bos_token_id] else []
        self.end = self._ids(SEPARATOR) if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.cache_key = hashlib.sha256(f"{self.identity}{rules}{self.start}{self.end}".encode()).hexdigest()

    def encode_prompt(self, text: str) -> list[int]:
        ids = self._ids(text)
        return self._missing_start(ids) + ids

    def pair_ids(self, prompts: list[str], answers: list[str]) -> Iterator[tuple[list[int], list[int]]]:
        """Each prompt's tokens as they are in use, and tokens of its answer that go on to spell the joined text."""
        joined = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        for prompt, alone, both, text in zip(*map(self.batch_ids, (prompts, answers, joined)), answers, strict=True):
            spelled = self._spelled(both)
            fitting = (ids for ids in self._continuations(text, alone) if self._spelled(prompt + ids) == spelled)
            if (answer := next(fitting, None)) is None:  # a token spans the two, as in WordPiece
                shared = len(os.path.commonprefix([prompt, both]))  # noqa: RUF071
                prompt, answer = both[:shared], both[shared:]
            yield prompt, answer

    def _continuations(self, text: str, alone: list[int]) -> Iterator[list[int]]:
        """SentencePiece puts a space before a text, which it does not do after a line break."""
        yield alone
        yield self._ids(f"\n{text}")[len(self._ids("\n")) :]

    def _spelled(self, ids: list[int]) -> str:
        return self.wrapped.decode(ids, clean_up_tokenization_spaces=False)

    def _missing_start(self, ids: list[int]) -> list[int]:
        """A text that has been through a chat template has its start token already."""
        return [] if ids[: len(self.start)] == self.start else self.start

    def decode(self, ids: Sequence[int]) -> str:
        return self.wrapped.decode([int(token) for token in ids if token < self.vocab_size])

    def encode(self, documents: Documents) -> Iterator[np.ndarray]:
        ids: list[int] = []  # the tokens of `text`, the open part, of which the first `done` are out
        text, done = "", 0
        for batch in _batches(_parts(documents)):
            texts = [string for part in batch for string in (part.overlap, part.overlap + part.fresh) if string]
            encoded = iter(self.batch_ids(texts))
            ready: list[int] = []
            for part in batch:
                if not part.overlap:
                    if text:
                        ready += ids[done:] + ([] if ids[-1:] == [self.wrapped.eos_token_id] else self.end)
                    text, ids, done = part.fresh, next(encoded), 0
                    ready += self._missing_start(ids)
                    continue
                for overlap, shared, after in self._seams(text, ids, part, next(encoded), next(encoded)):
                    edge = len(shared) // 3  # so many tokens at either end of the overlap are not trusted
                    if _ends_alike(ids[done:], shared) and after[: len(shared) - edge] == shared[:-edge]:
                        ready += ids[done:-edge]
                        text, ids, done = overlap + part.fresh, after, len(shared) - edge
                        break
                else:
                    text += part.fresh
                    if len(text) > _LONGEST_UNBROKEN:
                        raise UsageError(
                            f"data.tokenizer={self._name} cannot split the {len(text):,} characters "
                            f"that end in {text[-40:]!r}. Remove that stretch, or use data.tokenizer=bytes."
                        )
                    ids = self._ids(text)
            yield np.array(ready, np.int64)
        yield np.array(ids[done:], np.int64)

    def _seams(
        self, text: str, ids: list[int], part: _Part, shared: list[int], after: list[int]
    ) -> Iterator[tuple[str, list[int], list[int]]]:
        """Ways to join `part` to `text`: an overlap, its tokens, and the tokens of overlap and part."""
        yield part.overlap, shared, after
        # In a long run of one character, the tokens agree only if the overlap starts in step with them.
        for length in range(4 * _OVERLAP, 4 * _OVERLAP + _LONGEST_TOKEN):
            overlap = text[-length:]
            if _ends_alike(ids, shared := self._ids(overlap)):
                yield overlap, shared, self._ids(overlap + part.fresh)
                return

    def _ids(self, text: str) -> list[int]:
        return self.batch_ids([text])[0]

    def batch_ids(self, texts: list[str]) -> list[list[int]]:
        encoded = self.wrapped(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]


def _ends_alike(ids: list[int], shared: list[int]) -> bool:
    count = len(shared) // 3 * 2
    return count > 0 and ids[-count:] == shared[-count:]


def _parts(documents: Documents) -> Iterator[_Part]:
    for document in documents:
        overlap = rest = ""
        for piece in document:
            rest += piece
            whole = len(rest) - len(rest) % _PART
            for start in range(0, whole, _PART):
                fresh = rest[start : start + _PART]
                yield _Part(overlap, fresh)
                overlap = fresh[-_OVERLAP:]
            rest = rest[whole:]
        if rest:
            yield _Part(overlap, rest)


def _batches(parts: Iterator[_Part]) -> Iterator[list[_Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.fresh) + 32  # a tiny document still costs a whole encoding
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
