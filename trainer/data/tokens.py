"""`data=tokens`: token ids that are already on disk, from nanoGPT, llm.c, Megatron or datatrove."""

import contextlib
import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data._checks import check
from trainer.data.decoding import Advance
from trainer.data.held_out import is_exact, mentioned_split
from trainer.data.pickles import load_inert
from trainer.data.text.files import find_files
from trainer.data.text.token_cache import prepared
from trainer.data.text.token_files import TokenFiles
from trainer.data.text.token_formats import SIDECAR_SUFFIXES, locate_ids, sidecars
from trainer.data.text.tokenizers import Characters, Tokenizer, named_tokenizer, tokenizer_name
from trainer.data.text.tokenizers import end_token as end_token_of
from trainer.data.text.windows import TokenSpan, check_window_keys, hold_out, whole_windows, window_splits
from trainer.errors import UsageError
from trainer.loading.datasets import Splits
from trainer.loading.further_sets import agreeing

_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
_LARGEST_ID = 1 << 21  # beyond any real vocabulary


class _Scanned(NamedTuple):
    files: TokenFiles
    largest: int
    digest: str  # the same however the ids are cut into files


def tokens(
    path: str | Path | None = None,
    dtype: str = "uint16",
    vocab_size: int | None = None,
    tokenizer: str | None = None,
    block_size: int | None = None,
    val_fraction: float | None = None,
    test_path: str | Path | None = None,
    val_path: str | Path | None = None,
    mask_documents: bool = False,
    end_token: int | None = None,
    all_files: bool = False,
    held_out: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
    _old_split: bool = False,
) -> Splits:
    """A folder with train.bin and perhaps val.bin, one file of ids, or a folder or glob of shards."""
    block_size = (like or {}).get("block_size", 64) if block_size is None else block_size
    check_window_keys(block_size, 0 if val_fraction is None else val_fraction)
    check.choice("dtype", dtype, _DTYPES)
    if vocab_size is not None:
        check.whole("vocab_size", vocab_size)
    if like is not None:
        return _whole(path, dtype, tokenizer, block_size, like)
    doubtful = "held out" if _old_split else None if check.flag("all_files", all_files) else "ask"
    train_files, val_files = _training_files(path, val_path, val_fraction, [test_path, *held_out], doubtful)
    parts = [_scanned(files, dtype) for files in (train_files, val_files) if files]
    if (dtype := parts[0].files.dtype) != parts[-1].files.dtype:
        raise UsageError(
            f"{train_files[0]} holds {dtype} ids and {val_files[0]} holds {parts[1].files.dtype}. Prepare them alike."
        )
    decoder, needed = _decoder(tokenizer, train_files[0].with_name("meta.pkl")), max(part.largest for part in parts) + 1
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
    ends = None
    if check.flag("mask_documents", mask_documents):
        ends = end_token_of(decoder) if end_token is None else check.whole("end_token", end_token, 0, needed - 1)
    elif end_token is not None:
        raise UsageError("data.end_token has no effect without data.mask_documents=true. Add that, or leave it out.")

    train, *others = (TokenSpan(part.files, range(len(part.files)), ends) for part in parts)
    val = others[0] if others else None
    if val is None:
        kept, held = hold_out(train.span, 0.1 if val_fraction is None else val_fraction)
        train, val = train._replace(span=kept), None if held is None else train._replace(span=held)
    elif len(val.span) < 2:
        raise UsageError(f"{val_files[0]} has only one token. Set data.val_fraction=0 to train without it.")
    first = train_files[0]
    splits = window_splits(
        train,
        val,
        source=f"{first.parent.name}/{first.name}" + (f" and {len(train_files) - 1:,} more" if train_files[1:] else ""),
        block_size=block_size,
        vocab_size=vocab_size or (decoder.vocab_size if decoder else needed),
        digest=" ".join(part.digest for part in parts),
        tokenizer=decoder,
    )
    splits.least_sizes = () if vocab_size or decoder else ("vocab_size",)
    if test_path:
        splits.test = agreeing(_whole(test_path, dtype, None, block_size, splits.inference), "data.test_path", splits)
    return splits


def _whole(path: Any, dtype: str, tokenizer: str | None, block_size: int, like: Mapping[str, Any]) -> Splits:
    """The held-out ids at `path` as a test set for the run that `like` describes."""
    found = _scanned(files := _held_out_files(path), dtype)
    if found.largest >= like.get("vocab_size", math.inf):
        raise UsageError(
            f"{files[0]} has the token id {found.largest}, beyond the run's vocabulary. Write it with the same "
            "tokenizer."
        )
    tokenizer_name(tokenizer, like)
    decoder = _decoder(None, files[0].with_name("meta.pkl"))
    test = whole_windows(
        str(files[0]), TokenSpan(found.files, range(len(found.files)), like.get("document_end")), block_size
    )
    return Splits(None, test=test, inference=decoder.stored if decoder else {})


def _by_split(path: Any, with_sibling: bool = True, doubtful: str | None = "held out") -> dict[str | None, list[Path]]:
    """The files at `path`, under None, `val` or `test` as their names say. Numbers in a name count as numbers.

    `with_sibling` says that a train.bin which is named by itself brings the val.bin and test.bin beside it.
    A file that only mentions a split goes under `doubtful`, or with "held out" under that split.
    """
    if path is None or path == "":
        raise UsageError(
            "data=tokens needs data.path: a folder with train.bin and val.bin, or a folder or glob of shards."
        )
    source = Path(str(path)).expanduser().absolute()
    if (source / "train.bin").is_file():
        source, with_sibling = source / "train.bin", True
    if source.is_file():
        siblings = ("val", "test") if with_sibling and source.name == "train.bin" else ()
        return {None: [source]} | {n: [file] for n in siblings if (file := source.with_name(f"{n}.bin")).exists()}
    files = [file for file in find_files(source) if not source.is_dir() or file.suffix in (".bin", ".ds", ".npy")]
    files = [file for file in files if file.suffix not in SIDECAR_SUFFIXES]
    if not files:
        raise UsageError(
            f"{source} has no train.bin, and no shards named *.bin or *.ds. Set data.path to files of token ids."
        )
    files.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))
    root, splits = Path(os.path.commonpath([file.parent for file in files])), dict[str | None, list[Path]]()
    names = [file.relative_to(root) for file in files]
    kinds = set({re.sub(r"\d", "", str(name)): name for name in names}.values())
    for file, name in zip(files, names, strict=True):
        split = mentioned_split(name)
        is_in_doubt = split and doubtful != "held out" and not is_exact(name, kinds)
        splits.setdefault(doubtful if is_in_doubt else split, []).append(file)
    return splits if len(splits) > 1 else {None: files}


def _held_out_files(path: Any) -> list[Path]:
    splits = _by_split(path, with_sibling=False)
    return splits.get("test") or splits.get("val") or splits[None]


def _training_files(
    path: Any, val_path: Any, val_fraction: float | None, others: Sequence[Any], doubtful: str | None
) -> tuple[list[Path], list[Path]]:
    """The training files, and the validation files if any are used."""
    splits = _by_split(path, doubtful=doubtful)
    of_val = _by_split(val_path, with_sibling=False) if val_path else {}
    val = of_val.get("val") or of_val.get(None) or splits.get("val", [])
    taken = {file.resolve() for file in val}
    for other in filter(None, others):
        with contextlib.suppress(UsageError):  # it may be of another kind, and is its own set's to report
            taken |= {file.resolve() for file in _held_out_files(other)}
    if asked := [file.name for file in splits.get("ask", []) if file.resolve() not in taken]:
        raise UsageError(
            f"data.path={path} has files that may be named as held out: {', '.join(asked[:4])}. Give them as "
            "data.val_path or data.test_path. If they are for training, set data.all_files=true."
        )
    if not (train := [file for file in splits.get(None, []) if file.resolve() not in taken]):
        raise UsageError(f"{path} is the training data, and also a validation or test set. Give two files.")
    if val and val_fraction:
        raise UsageError(
            f"data.val_fraction={val_fraction} has no effect, because {val[0]} is the validation data. "
            "Drop the key, or set it to 0 to train without validation."
        )
    return train, [] if val_fraction == 0 else val


def _scanned(files: list[Path], dtype: str) -> _Scanned:
    """Reads the files once. Later starts only look at their sizes and times."""

    def scan(folder: Path, advance: Advance) -> dict[str, Any]:
        dtypes, spans = zip(*(locate_ids(file, dtype, len(files) > 1) for file in files), strict=True)
        for file, other in zip(files, dtypes, strict=True):
            if other != dtypes[0]:
                raise UsageError(f"{files[0]} holds {dtypes[0]} ids and {file} holds {other}. Prepare them alike.")
        digest = hashlib.sha256(dtypes[0].encode())
        largest = max(
            _scan(file, span, dtypes[0], digest.update, advance) for file, span in zip(files, spans, strict=True)
        )
        return {
            "dtype": dtypes[0],
            "spans": [(s.start, s.stop) for s in spans],
            "largest": largest,
            "digest": digest.hexdigest(),
        }

    read = [*files, *(sidecar for file in files for sidecar in sidecars(file))]
    facts = prepared(["shards", dtype, *map(str, files)], read, scan).facts
    return _Scanned(
        TokenFiles(files, [range(*span) for span in facts["spans"]], facts["dtype"]), facts["largest"], facts["digest"]
    )


def _scan(file: Path, span: range, dtype: str, digest: Callable[[bytes], object], advance: Advance) -> int:
    """Returns the largest id."""
    largest, largest_odd = 0, 0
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
            digest(data)
            advance(len(data))
    # Wide ids read as narrow ones leave their high halves, all zero or nearly, at every second position.
    if len(span) >= 256 and (largest_odd == 0 < largest or (largest_odd < 4 and largest > 4096)):
        raise UsageError(
            f"{file}, read as data.dtype={dtype}, has an id of at most {largest_odd} at every second position. "
            "Set data.dtype to the wider type that it was written in."
        )
    return largest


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
