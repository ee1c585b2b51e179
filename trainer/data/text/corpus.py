"""The data options that start from text: `text` and `python_source`."""

import hashlib
import logging
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data._checks import check
from trainer.data.decoding import Advance
from trainer.data.rows import has_rows
from trainer.data.text.files import find_files, read_documents, training_files
from trainer.data.text.hf_tokenizer import HuggingFaceTokenizer
from trainer.data.text.token_cache import TOKENS_FILE, Prepared, keep_for, prepared
from trainer.data.text.token_files import TokenFiles
from trainer.data.text.tokenizers import (
    Bytes,
    Characters,
    Tokenizer,
    end_token,
    named_tokenizer,
    separator_ends,
    stored_tokenizer,
    tokenizer_name,
)
from trainer.data.text.windows import TokenSpan, check_window_keys, hold_out, whole_windows, window_splits
from trainer.errors import UsageError
from trainer.loading.datasets import Splits

_log = logging.getLogger(__name__)
_BLOCK_SIZE = 64
_ENDS_FILE = "ends.bin"


def text(
    path: str | Path | None = None,
    tokenizer: str = "bytes",
    block_size: int | None = None,
    val_fraction: float = 0.1,
    text_field: str = "text",
    val_path: str | Path | None = None,
    test_path: str | Path | None = None,
    all_files: bool = False,
    mask_documents: bool = False,
    held_out: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
) -> Splits:
    """A file, folder or glob of plain text, JSON Lines, CSV, TSV or Parquet."""
    if path is None or path == "" or isinstance(path, list | dict):
        raise UsageError(f"data=text needs data.path=FILE, FOLDER or 'GLOB', but data.path is {path!r}.")
    block_size = (like or {}).get("block_size", _BLOCK_SIZE) if block_size is None else block_size
    check_window_keys(block_size, val_fraction)
    check.require("tokenizer", tokenizer, bool(tokenizer), "bytes, chars or a Hugging Face name")
    source, field, name = _absolute(path), str(text_field), tokenizer_name(tokenizer, like)
    files = training_files(source, val_path, [test_path, *held_out], all_files) if like is None else find_files(source)
    if field != "text" and not any(map(has_rows, files)):
        raise UsageError(
            f"data.text_field={field} has no effect: {path} has no file named *.jsonl, *.csv, *.tsv or *.parquet. "
            "Rename the files if they are such, or drop the key."
        )
    known = (
        stored_tokenizer(like) if like and "tokenizer" in like else None if name == "chars" else named_tokenizer(name)
    )
    masks = check.flag("mask_documents", mask_documents) or "document_end" in (like or {})
    tokens = _tokenised(source, files, field, known, "data.path", masks)
    encoder = known or Characters(tokens.facts["alphabet"])
    label = f"{source.name} ({len(files):,} files, {name})" if files[1:] else f"{files[0].name} ({name})"
    if like is not None:
        return whole_corpus(label, tokens, encoder, block_size)

    def other(path: str | Path, key: str) -> Prepared:
        return _tokenised(_absolute(path), find_files(_absolute(path), key), field, encoder, key, masks)

    val = other(val_path, "data.val_path") if val_path else None
    splits = corpus_splits(label, tokens, val, encoder, block_size, val_fraction)
    if test_path:
        splits.test = whole_corpus(str(test_path), other(test_path, "data.test_path"), encoder, block_size).test
    return splits


def _absolute(path: Any) -> Path:
    return Path(str(path)).expanduser().absolute()


def _tokenised(source: Path, files: list[Path], field: str, known: Tokenizer | None, key: str, masks: bool) -> Prepared:
    """Without a `known` tokenizer, the files' own characters are the alphabet."""

    def prepare(folder: Path, advance: Advance) -> dict[str, Any]:
        empty = dict.fromkeys(map(str, files))

        def watched(document: Iterable[str], file: str) -> Iterator[str]:
            for piece in document:
                if piece and not piece.isspace():
                    empty.pop(file, None)
                yield piece

        def documents() -> Iterator[Iterable[str]]:
            for file in files:
                for document in read_documents(file, field, advance):
                    yield watched(document, str(file))

        encoder = known or Characters.of(documents())
        facts = write_tokens(folder, encoder.encode(documents()), encoder)
        if masks and isinstance(encoder, HuggingFaceTokenizer):
            facts["ends"] = end_token(encoder)
        elif masks:  # a blank line may also lie within a document
            facts["ends"] = _ENDS_FILE
            with (folder / _ENDS_FILE).open("wb") as file:
                file.writelines(
                    np.int64(end).tobytes() for end in separator_ends(documents(), isinstance(encoder, Bytes))
                )
        if len(empty) == len(files):
            others = f", and so are the other {len(files) - 1} files" if files[1:] else ""
            raise UsageError(f"{files[0]} is empty{others}. Set {key} to a file with text in it.")
        alphabet = encoder.alphabet if isinstance(encoder, Characters) else None
        return facts | {"alphabet": alphabet, "empty": list(empty)}

    settings = ["text", str(source), known.cache_key if known else "chars", field, *["masked"] * masks]
    tokens = prepared(settings, files, prepare, passes=(1 if known else 2) + masks)
    if empty := tokens.facts["empty"]:
        _log.warning("Empty files in %s (%d): %s", key, len(empty), ", ".join(empty[:5]))
    return tokens


def python_source(block_size: int = _BLOCK_SIZE, val_fraction: float = 0.1, test_path: str | None = None) -> Splits:
    """The top-level modules of the running interpreter's standard library, as bytes."""
    check_window_keys(block_size, val_fraction)
    library = Path(sysconfig.get_path("stdlib"))
    local = ("_sysconfigdata", "sitecustomize")  # these describe the machine, not the language
    files = sorted(file for file in library.glob("*.py") if not file.name.startswith(local))
    if not files:
        raise UsageError(f"This Python has no source files in {library}. Use data=text data.path=FILE.")

    def prepare(folder: Path, advance: Advance) -> dict[str, Any]:
        # Whole definitions in a fixed shuffle, so that the held-out end draws on all modules.
        boundary = re.compile(rb"(?<=\n\n)(?=def |class |@)")
        parts = [part for file in files for part in boundary.split(file.read_bytes())]
        source = b"".join(sorted(parts, key=zlib.crc32))
        advance(len(source))
        return write_tokens(folder, [np.frombuffer(source, np.uint8)], Bytes())

    folder, facts = prepared(["python_source", str(library)], files, prepare)
    name = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    splits = corpus_splits(name, Prepared(folder, facts), None, Bytes(), block_size, val_fraction)
    splits.test = text(test_path, like=splits.inference).test if test_path else None
    return splits


def write_tokens(folder: Path, chunks: Iterable[np.ndarray], tokenizer: Tokenizer) -> dict[str, Any]:
    dtype = np.min_scalar_type(max(tokenizer.vocab_size - 1, 0))
    digest, count = hashlib.sha256(tokenizer.identity.encode()), 0
    with (folder / TOKENS_FILE).open("wb") as file:
        for chunk in chunks:
            data = chunk.astype(dtype, copy=False).data
            file.write(data)
            digest.update(data)
            count += len(chunk)
    return {"dtype": dtype.name, "count": count, "digest": digest.hexdigest()}


def corpus_splits(
    name: str, train: Prepared, val: Prepared | None, tokenizer: Tokenizer, block_size: int, val_fraction: float
) -> Splits:
    """Without `val`, the last `val_fraction` of the tokens are held out."""
    parts = [train, val] if val else [train]
    spans = list(map(_token_span, parts))
    kept, held = hold_out(range(train.facts["count"]), 0 if val else val_fraction)
    held = range(val.facts["count"]) if val else held
    splits = window_splits(
        spans[0]._replace(span=kept),
        None if held is None else spans[-1]._replace(span=held),
        source=name,
        block_size=block_size,
        vocab_size=tokenizer.vocab_size,
        digest=" ".join(part.facts["digest"] for part in parts),
        tokenizer=tokenizer,
    )
    for part in parts:
        keep_for(splits.train, part.folder)
    return splits


def whole_corpus(name: str, tokens: Prepared, tokenizer: Tokenizer, block_size: int) -> Splits:
    """All the tokens as a test set."""
    test = whole_windows(name, _token_span(tokens), block_size)
    keep_for(test, tokens.folder)
    return Splits(None, test=test, inference={"vocab_size": tokenizer.vocab_size, **tokenizer.stored})


def _token_span(tokens: Prepared) -> TokenSpan:
    count, dtype, ends = tokens.facts["count"], tokens.facts["dtype"], tokens.facts.get("ends")
    files = TokenFiles.whole(tokens.file(TOKENS_FILE, count * np.dtype(dtype).itemsize), dtype)
    return TokenSpan(files, range(count), tokens.folder.absolute() / ends if isinstance(ends, str) else ends)
