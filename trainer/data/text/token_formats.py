"""Tells raw token ids from files that only contain them, and reads the headers of llm.c, Megatron and datatrove."""

import re
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from trainer.errors import UsageError

_HEAD_BYTES = 4096
_LLM_C_HEADER_BYTES = 1024  # int32: a date as the magic number, a version, the number of ids, then zeros
_LLM_C_WIDTHS = {20240520: 2, 20240801: 4}
_MEGATRON_MAGIC = b"MMIDIDX\0\0"  # then a version of 8 bytes, and the code of the dtype
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
SIDECAR_SUFFIXES = (".idx", ".index", ".metadata", ".loss")
# How each kind of file starts. The patterns are long, because any two bytes are also an id.
_SIGNATURES = {
    "a .npy file": rb"\x93NUMPY",
    "a zip archive, such as an .npz file or one from torch.save": rb"PK\x03\x04",
    "a pickle": rb"(?:\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](?:c\w{4,}[.\n]|[\]}]q\0|\x8a\n))",
    "a safetensors file": rb'.{4}\0{4}\{"',
    "an HDF5 file": rb"\x89HDF\r\n",
    "a Parquet file": rb"PAR1",
    "an Arrow file": rb"ARROW1|\xff{4}.{3}\0\x10\0\0\0",
    "an SQLite database": rb"SQLite format",
    "a Megatron index": rb"MMIDIDX",
    "a tar archive": rb".{257}ustar",
    "compressed": rb"\x1f\x8b\x08[\0-\x1f]|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a",
    "an image or a PDF": rb"\x89PNG|\xff\xd8\xff[\xdb\xe0\xe1]|%PDF-",
    "a Git LFS pointer": rb"version https://git-lfs",
}
_UTF16_TEXT = re.compile(rb"\xff\xfe(?:[^\0]\0){4}|\xfe\xff(?:\0[^\0]){4}")


def locate_ids(file: Path, dtype: str, is_one_of_many: bool = False) -> tuple[str, range]:
    """The type of the ids in `file`, which a header or a sidecar overrules, and their positions in it."""
    try:
        dtype = _stated_beside(file, dtype)
        with file.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or file} ({error.strerror}).") from None
    size, width = file.stat().st_size, np.dtype(dtype).itemsize
    start, magic = 0, int.from_bytes(head[:4], "little")
    if magic in _LLM_C_WIDTHS or (20240000 < magic < 21000000 and head[64:_LLM_C_HEADER_BYTES].count(0) == 960):
        start, count = _LLM_C_HEADER_BYTES, int.from_bytes(head[8:12], "little")
        stated = next((n for n in (2, 4) if start + n * count == size), _LLM_C_WIDTHS.get(magic))
        if stated is None:
            raise UsageError(f"{file} has a header like llm.c's ({magic}), but is no shard of {count} token ids.")
        if is_one_of_many and start + stated * count != size:  # one alone may have been shortened on purpose
            raise UsageError(f"{file} does not hold the {count:,} ids that its header states. Fetch it again.")
        dtype, width = dtype if stated == width else f"uint{8 * stated}", stated
    else:
        _refuse_other_formats(file, head, width)
    if size % width:
        raise UsageError(f"{file} has {size} bytes, so it is cut short or its ids are not data.dtype={dtype}.")
    if size <= start:
        raise UsageError(f"{file} is empty. Prepare it again.")
    return dtype, range(start // width, size // width)


def sidecars(file: Path) -> list[Path]:
    """The files that describe this one: Megatron's index, or datatrove's metadata and loss mask."""
    names = [f"{file}.metadata", f"{file}.loss"] if file.suffix == ".ds" else [file.with_suffix(".idx")]
    return [path for path in map(Path, names) if path.is_file() and path != file]


def _stated_beside(file: Path, dtype: str) -> str:
    stated: str | None = dtype
    for sidecar in sidecars(file):
        with sidecar.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
            if sidecar.suffix == ".metadata" and (size := re.match(rb".*\|([24])\s", head)):
                stated = f"uint{8 * int(size[1])}"
            elif sidecar.suffix == ".idx" and head.startswith(_MEGATRON_MAGIC):
                stated = _MEGATRON_DTYPES.get(int.from_bytes(head[17:18], "little"))
            elif sidecar.suffix == ".loss" and any(
                0 in part for part in chain([head], iter(partial(stream.read, 2**22), b""))
            ):
                raise UsageError(
                    f"{sidecar} masks tokens, and data=tokens would train on them. Move that file away to do so."
                )
        if stated is None:
            raise UsageError(f"{sidecar} names no type of whole numbers. It is damaged, or {file} holds no token ids.")
    return dtype if np.dtype(stated).itemsize == np.dtype(dtype).itemsize else str(stated)


def _refuse_other_formats(file: Path, head: bytes, width: int) -> None:
    kinds = [kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)]
    for dtype in map(np.dtype, ("float32", "float64")):
        values = np.frombuffer(head, dtype, len(head) // dtype.itemsize).tolist()
        if len(values) >= 16 and any(values) and all(0 <= v < 2**24 and v.is_integer() for v in values):
            kinds.append("made of floating-point numbers")
    if kinds:
        raise UsageError(
            f"{file} is {kinds[0]}, not raw token ids. "
            "Load or unpack it, and write the bare ids with NumPy: ids.astype('uint16').tofile('train.bin')."
        )
    # Ids of one byte may well read as text. Of wider ones, half the bytes are control codes or no UTF-8.
    unprintable = re.findall("[\0-\x08\x0e-\x1f\ufffd]", head.decode(errors="replace"))
    reads_as_text = width > 1 and len(head) >= 32 and len(unprintable) < len(head) / 10
    if reads_as_text or _UTF16_TEXT.match(head) or file.suffix.lower() in (".txt", ".md", ".json", ".jsonl", ".csv"):
        raise UsageError(f"data.path={file} is text, not token ids. Use data=text.")
