"""Reads a text file, compressed or not, in pieces of bounded size, and names the line that is not text."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from trainer.errors import UsageError, import_extra

Advance = Callable[[int], None]  # reports how many more bytes of input have been read

_READ_CHARACTERS = 1 << 20
_SAVE_AS_UTF8 = "Save it as UTF-8: as 'CSV UTF-8' in Excel, or with `iconv -f ITS_ENCODING -t UTF-8`."


def _open_zstd(raw: IO[bytes]) -> Any:
    return import_extra("pyarrow", "formats", raw.name).CompressedInputStream(raw, "zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def content_suffix(file: Path) -> str:
    """The suffix that tells the format: `.jsonl` for both a.jsonl and a.JSONL.gz."""
    return (Path(file.stem) if file.suffix.lower() in _DECOMPRESSORS else file).suffix.lower()


def read_pieces(file: Path, advance: Advance, whole_lines: bool = False) -> Iterator[str]:
    """Yields the file's text without its byte-order mark, and with every line ending as \\n."""
    line, position = 1, 0
    decompress = _DECOMPRESSORS.get(file.suffix.lower())
    try:
        with file.open("rb") as raw:
            content = io.BufferedReader(decompress(raw)) if decompress else raw
            is_utf16 = content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            stream = io.TextIOWrapper(content, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
            while text := stream.read(_READ_CHARACTERS):
                if whole_lines and not text.endswith("\n"):
                    text += stream.readline()
                _check_text(text, file, line)
                advance(raw.tell() - position)
                line, position = line + text.count("\n"), raw.tell()
                yield text
    except UnicodeDecodeError:
        raise UsageError(f"{file} starts like UTF-16, but is not valid UTF-16. {_SAVE_AS_UTF8}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise UsageError(f"Cannot read {file} ({reason}).") from None
        raise UsageError(
            f"{file} is damaged, cut short or not a {file.suffix} file ({error}). "
            "Download or compress it again, or give it the suffix of what it holds."
        ) from None


def read_lines(file: Path, advance: Advance) -> Iterator[str]:
    """Yields each line without its end."""
    for piece in read_pieces(file, advance, whole_lines=True):
        yield from piece.removesuffix("\n").split("\n")


def _check_text(text: str, file: Path, first_line: int) -> None:
    def where(index: int) -> str:
        line = first_line + text.count("\n", 0, index)
        return f"{file}, line {line}"

    if (nul := text.find("\0")) >= 0:
        raise UsageError(
            f"{where(nul)}: NUL bytes, as in binary data, an archive, a workbook, UTF-32, or UTF-16 without a "
            "byte-order mark. Unpack the file or save it as UTF-8 text or CSV, leave it out with a glob such as "
            "FOLDER/*.txt, or use data=tokens for token ids."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:  # at a byte that the decoder escaped
        byte = ord(text[error.start]) & 0xFF
        raise UsageError(f"{where(error.start)}: byte 0x{byte:02x} is not valid UTF-8. {_SAVE_AS_UTF8}") from None
