"""`data=tokens`: token ids that are already on disk, as nanoGPT's train.bin and val.bin."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data._checks import check
from trainer.data.decoding import Advance
from trainer.data.pickles import load_inert
from trainer.data.text.token_cache import prepared
from trainer.data.text.token_formats import locate_ids
from trainer.data.text.tokenizers import Characters, Tokenizer, named_tokenizer, tokenizer_name
from trainer.data.text.windows import check_window_keys, hold_out, whole_windows, window_splits
from trainer.errors import UsageError
from trainer.loading.datasets import Splits
from trainer.loading.further_sets import agreeing

_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
_LARGEST_ID = 1 << 21  # beyond any real vocabulary


def tokens(
    path: str | Path | None = None,
    dtype: str = "uint16",
    vocab_size: int | None = None,
    tokenizer: str | None = None,
    block_size: int | None = None,
    val_fraction: float | None = None,
    test_path: str | Path | None = None,
    held_out: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
) -> Splits:
    """A folder with train.bin and perhaps val.bin, or one file of ids."""
    block_size = (like or {}).get("block_size", 64) if block_size is None else block_size
    check_window_keys(block_size, 0 if val_fraction is None else val_fraction)
    check.choice("dtype", dtype, _DTYPES)
    if vocab_size is not None:
        check.whole("vocab_size", vocab_size)
    files = _find_files(path, val_fraction)
    if like is not None:
        return _whole(files[-1], dtype, tokenizer, block_size, like)
    for other in filter(None, [test_path, *held_out]):
        if Path(other).exists() and _held_out_file(other).samefile(files[0]):
            raise UsageError(f"{files[0]} is the training data, and also a validation or test set. Give two files.")
    dtypes, spans = zip(*(locate_ids(file, dtype) for file in files), strict=True)
    if (dtype := dtypes[0]) != dtypes[-1]:
        raise UsageError(f"{files[0]} holds {dtype} ids and {files[1]} holds {dtypes[1]}. Prepare them alike.")
    decoder = _decoder(tokenizer, files[0].with_name("meta.pkl"))

    def scan(folder: Path, advance: Advance) -> dict[str, Any]:
        return {"files": [_scan(file, span, dtype, advance) for file, span in zip(files, spans, strict=True)]}

    scans = prepared(["tokens", dtype, *map(str, files)], files, scan)[1]["files"]
    needed = max(found["largest"] for found in scans) + 1
    if decoder and needed > decoder.vocab_size:
        origin = f"data.tokenizer={tokenizer}" if tokenizer not in (None, "chars") else "meta.pkl"
        raise UsageError(
            f"{path} has the token id {needed - 1}, but {origin} has only {decoder.vocab_size} tokens. "
            "Set data.tokenizer and data.dtype to those that wrote the files."
        )
    if vocab_size is not None and needed > vocab_size:
        raise UsageError(
            f"data.vocab_size={vocab_size} is too small: {path} has the token id {needed - 1}. "
            f"Set it to {needed} or more, or to null."
        )

    train, val = (files[0], spans[0]), (files[1], spans[1]) if files[1:] else None
    if val is None:
        kept, held = hold_out(spans[0], 0.1 if val_fraction is None else val_fraction)
        train, val = (files[0], kept), None if held is None else (files[0], held)
    elif len(val[1]) < 2:
        raise UsageError(f"{files[1]} has only one token. Set data.val_fraction=0 to train without it.")
    splits = window_splits(
        train,
        val,
        source=f"{files[0].parent.name}/{files[0].name}",
        dtype=dtype,
        block_size=block_size,
        vocab_size=vocab_size or (decoder.vocab_size if decoder else needed),
        digest=" ".join(found["digest"] for found in scans),
        tokenizer=decoder,
    )
    if test_path:
        test = _whole(_held_out_file(test_path), dtype, None, block_size, splits.inference)
        splits.test = agreeing(test, "data.test_path", splits)
    return splits


def _whole(file: Path, dtype: str, tokenizer: str | None, block_size: int, like: Mapping[str, Any]) -> Splits:
    """All ids of a file as a test set for the run that `like` describes."""
    dtype, span = locate_ids(file, dtype)
    scan = prepared(["tokens", dtype, str(file)], [file], lambda _, on: {"files": [_scan(file, span, dtype, on)]})
    if (largest := scan.facts["files"][0]["largest"]) >= like.get("vocab_size", math.inf):
        raise UsageError(
            f"{file} has the token id {largest}, beyond the run's vocabulary. Write it with the same tokenizer."
        )
    tokenizer_name(tokenizer, like)
    decoder = _decoder(None, file.with_name("meta.pkl"))
    test = whole_windows(str(file), file, dtype, span, block_size)
    return Splits(None, test=test, inference=decoder.stored if decoder else {})


def _held_out_file(path: str | Path) -> Path:
    return _find_files(path, None)[-1]


def _find_files(path: str | Path | None, val_fraction: float | None) -> list[Path]:
    """The training file, and the validation file if one is used."""
    if path is None or path == "":
        raise UsageError("data=tokens needs data.path=FOLDER, a folder with train.bin and val.bin.")
    source = Path(str(path)).expanduser().absolute()
    train = source / "train.bin" if source.is_dir() else source
    if not train.is_file():
        raise UsageError(f"{train} does not exist. Set data.path to a folder with train.bin and val.bin.")
    val = train.with_name("val.bin")
    if train.name != "train.bin" or not val.exists() or val_fraction == 0:
        return [train]
    if val_fraction is not None:
        raise UsageError(
            f"data.val_fraction={val_fraction} has no effect, because {val} is the validation data. "
            "Drop the key, or set it to 0 to train without validation."
        )
    return [train, val]


def _scan(file: Path, span: range, dtype: str, advance: Advance) -> dict[str, Any]:
    digest, largest, largest_odd = hashlib.sha256(dtype.encode()), 0, 0
    with file.open("rb") as stream:
        stream.seek(span.start * np.dtype(dtype).itemsize)
        while data := stream.read(4 << 20):
            ids = np.frombuffer(data, dtype)
            low, high = int(ids.min()), int(ids.max())
            if low < 0 or high > _LARGEST_ID:
                raise UsageError(
                    f"{file}, read as data.dtype={dtype}, has the token id {low if low < 0 else high}. "
                    "Set data.dtype to the type that it was written in."
                )
            largest, largest_odd = max(largest, high), max(largest_odd, int(ids[1::2].max(initial=0)))
            digest.update(data)
            advance(len(data))
    # Wide ids read as narrow ones leave their high halves, all zero or nearly, at every second position.
    if len(span) >= 256 and (largest_odd == 0 < largest or (largest_odd < 4 and largest > 4096)):
        raise UsageError(
            f"{file}, read as data.dtype={dtype}, has an id of at most {largest_odd} at every second position. "
            "Set data.dtype to the wider type that it was written in."
        )
    return {"largest": largest, "digest": digest.hexdigest()}


def _decoder(tokenizer: str | None, meta: Path) -> Tokenizer | None:
    if tokenizer not in (None, "chars"):
        return named_tokenizer(str(tokenizer))
    try:
        characters = load_inert(meta.read_bytes())["itos"]
        alphabet = "".join(characters[index] for index in range(len(characters)))
        if len(alphabet) != len(characters):
            raise ValueError("its tokens are not single characters")
    except Exception as error:  # a damaged pickle raises nearly anything
        if tokenizer is None:
            return None
        raise UsageError(f"data.tokenizer=chars needs nanoGPT's table `itos` in {meta} ({error}).") from None
    return Characters(alphabet)
