"""Reads JSON Lines, CSV, TSV and Parquet as one thing: rows that know where they stand."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainer.data.decoding import Advance, content_suffix, read_lines
from trainer.errors import UsageError, import_extra, suggest

_ONE_PER_LINE = 'JSON Lines has one object on each line, such as {"text": "..."}.'
_QUOTING = 'A cell with a separator or a line break in it, or a leading quote, is written "like ""this""".'
_LONGEST_CELL = 1 << 26  # characters; it stops a quote that is never closed from swallowing a huge file
_PARQUET_ROWS = 256
_PARQUET_BUFFER = 1 << 20


class Row(NamedTuple):
    """One record of a data set. `location` starts a message about it: "a.csv, line 7" or "a.parquet, row 7"."""

    fields: dict[str, Any]
    location: str
    pads_with_nulls: bool = False  # as Arrow does, where each object has the keys of all the others

    def value(self, field: str, key: str | None = None) -> Any:
        """Returns a field that must be there. `key` is the config key that chose it, if any."""
        if field not in self.fields:
            names = list(self.fields)
            choose = f"Set {key} to the one that holds it" if key else "Rename it"
            raise UsageError(
                f"{self.location}: no field {field!r} among {shown_names(names)}.{suggest(field, names)} "
                f"{choose}, or correct the file. In a table, the first line must name the columns."
            )
        return self.fields[field]

    def text(self, field: str, key: str | None = None) -> str:
        """Returns a field that must be a string, with every line ending as \\n, as in a plain file."""
        if not isinstance(text := self.value(field, key), str):
            choose = f", or set {key} to another field" if key else ""
            raise UsageError(
                f"{self.location}: the field {field!r} is {json.dumps(text, default=repr)[:40]}, not a string. "
                f"Correct it{choose}."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"{self.location}: {text[error.start]!a} is half of a surrogate pair. Remove it."
            ) from None
        return text.replace("\r\n", "\n").replace("\r", "\n")


def shown_names(names: Iterable[str]) -> list[str]:
    """For a message. A file that is no table may have megabytes in its first line."""
    return [name if len(name) <= 60 else f"{name[:60]}…" for name in itertools.islice(names, 12)]


def as_wanted(names: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """The names that are a wanted one but for their case, such as TEXT, each with that one."""
    missing = {name.casefold(): name for name in wanted if name not in names}
    alike = [name for name in names if name.casefold() in missing]
    counts = Counter(name.casefold() for name in alike)
    return {name: missing[name.casefold()] for name in alike if counts[name.casefold()] == 1}


def renamed(row: Row, wanted: Collection[str]) -> Row:
    if not (new := as_wanted(row.fields, wanted)):
        return row
    return row._replace(fields={new.get(name, name): value for name, value in row.fields.items()})


def has_rows(file: Path) -> bool:
    return content_suffix(file) in _READERS


def read_rows(file: Path, advance: Advance = lambda count: None, wanted: Collection[str] = ()) -> Iterator[Row]:
    """Yields the rows of `file`, less the blank ones, without holding the file in memory.

    The cells of CSV and TSV are strings. `wanted` names the fields that will be used, so that others may be left out.
    """
    if not has_rows(file):
        raise UsageError(f"{file} is not named as a file of rows. Its suffix must be one of {', '.join(_READERS)}.")
    return (renamed(row, wanted) for row in _READERS[content_suffix(file)](file, advance, wanted))


def _json_rows(file: Path, advance: Advance, wanted: Collection[str]) -> Iterator[Row]:
    name, decode = str(file), json.JSONDecoder(strict=False).decode
    for number, line in enumerate(read_lines(file, advance), 1):
        line = line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not line.strip():
            continue
        location = f"{name}, line {number}"
        if line.lstrip().startswith("["):
            raise UsageError(f"{location}: an array is not a JSON object. {_ONE_PER_LINE} `jq -c '.[]'` converts it.")
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UsageError(f"{location}: not valid JSON ({detail}). {_ONE_PER_LINE}") from None
        if not isinstance(record, dict):
            raise UsageError(f"{location}: {line[:40]!r} is not a JSON object. {_ONE_PER_LINE}")
        yield Row(record, location)


def _table_rows(file: Path, advance: Advance, wanted: Collection[str]) -> Iterator[Row]:
    records = _table_records(file, advance)
    header, location = next(records, ([], ""))
    names = [name.strip() for name in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1 and (name in wanted or not wanted):
            raise UsageError(f"{location}: {count} columns are named {name!r:.60}. Rename all but one.")
    for cells, location in records:
        if cells == header and header[1:]:  # files joined with `cat`; a lone cell may be a document
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise UsageError(
                f"{location}: {len(cells)} cells, but the first line names {len(names)} columns, {shown_names(names)}. "
                f"Nothing may stand above that line. {_QUOTING}"
            )
        yield Row(dict(zip(names, cells, strict=False)), location)


def _table_records(file: Path, advance: Advance) -> Iterator[tuple[list[str], str]]:
    """Yields the cells and the location of each record that is not blank."""
    lines: Iterator[str] = (f"{line}\n" for line in read_lines(file, advance))
    head = list(itertools.islice(lines, 100))
    header = next((line for line in head if line.strip()), "")
    if stated := re.fullmatch(r'"?sep=([,;|\t])"?[,;\t]*\n', header):  # Excel's
        head[head.index(header)], separator = "\n", stated[1]
    else:  # where decimals have a comma, spreadsheets save CSV with semicolons
        separator = "\t" if content_suffix(file) == ".tsv" else max(",;\t", key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    record: list[str] = []  # its lines
    is_spaced = header.count(f"{separator} ") == header.count(separator) > 0  # else a cell's first space is text
    lines = _noted(itertools.chain(head, lines), record)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    name, number, columns = str(file), 1, 0
    try:
        for cells in reader:
            columns = columns or len(cells)
            # Many a TSV is written with no quoting at all.
            if content_suffix(file) == ".tsv" and _could_be_rows(record, columns):
                raise UsageError(
                    f"{name}, line {number}: a cell starts with a quote that ends in line {reader.line_num}, but each "
                    "of these lines is also a whole row. If they are one cell, name the file *.csv. If the quotes are "
                    f"text, quote those cells. {_QUOTING}"
                )
            if any(cell.strip() for cell in cells):
                yield cells, f"{name}, line {number}"
            number = reader.line_num + 1
            record.clear()
    except csv.Error as error:
        raise UsageError(f"{name}, line {number}: a quoted cell does not end properly ({error}). {_QUOTING}") from None


def _noted(lines: Iterable[str], notes: list[str]) -> Iterator[str]:
    for line in lines:
        notes.append(line)
        yield line


def _could_be_rows(lines: list[str], columns: int) -> bool:
    filled = [line for line in lines if line.strip()]
    return len(filled) > 1 and all(line.count("\t") == columns - 1 for line in filled)


def _parquet_rows(file: Path, advance: Advance, wanted: Collection[str]) -> Iterator[Row]:
    arrow, parquet = (import_extra(module, "formats", str(file)) for module in ("pyarrow", "pyarrow.parquet"))
    name, done = str(file), 0
    try:
        # Buffered, so that a page at a time is in memory and not a row group, which may be the whole file.
        with parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as table:
            size, total = file.stat().st_size, table.metadata.num_rows
            # If none of the wanted ones is there, all are read, for the message that lists them.
            names = table.schema_arrow.names
            columns = [column for column in names if column in {*wanted, *as_wanted(names, wanted)}] or None
            for batch in table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                for number, fields in enumerate(batch.to_pylist(), done + 1):
                    yield Row(fields, f"{name}, row {number}", pads_with_nulls=True)
                advance(size * (done + len(batch)) // total - size * done // total)
                done += len(batch)
    except (OSError, UnicodeDecodeError, arrow.ArrowException) as error:
        raise UsageError(
            f"Cannot read {file} as Parquet after row {done} ({str(error).strip()}). "
            "Download or write it again, or give it the suffix of what it holds."
        ) from None


_READERS: dict[str, Callable[[Path, Advance, Collection[str]], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _table_rows),
    ".parquet": _parquet_rows,
}
