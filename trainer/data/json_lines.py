"""Reads one text field from JSON Lines, without ever holding a very long line in memory."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.errors import UsageError

_LONG_LINE = _LONGEST_OUTLINE = 4 << 20  # characters
_ONE_PER_LINE = 'JSON Lines has one object on each line, such as {"text": "..."}.'
# The inside of a string, up to an escape or a surrogate pair that has not arrived whole.
_STRING_RUN = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def json_documents(pieces: Iterator[str], file: Path, field: str) -> Iterator[Iterable[str]]:
    """The text of each record, in pieces, which must be used up before the next record."""
    pending, number = "", 0

    def rest_of_line() -> Iterator[str]:
        nonlocal pending
        for piece in itertools.chain([pending], pieces):
            head, newline, pending = piece.partition("\n")
            yield head
            if newline:
                return

    for piece in itertools.chain(pieces, ["\n"]):
        *lines, pending = (pending + piece).split("\n")
        for line in lines:
            number += 1
            line = line.lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
            if line.strip():
                place = f"{file}, line {number}"
                yield _clean([_field(line, field, place)], place)
        if len(pending) > _LONG_LINE:
            number += 1
            place = f"{file}, line {number}"
            yield _clean(_stream_field(rest_of_line(), field, place), place)


def _field(line: str, field: str, place: str) -> str:
    if line.lstrip().startswith("["):
        raise UsageError(f"{place}: an array is not a JSON object. {_ONE_PER_LINE} `jq -c '.[]'` converts it.")
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"{place}: not valid JSON ({detail}). {_ONE_PER_LINE}") from None
    if not isinstance(record, dict):
        raise UsageError(f"{place}: {line[:40]!r} is not a JSON object. {_ONE_PER_LINE}")
    if field not in record:
        raise UsageError(
            f"{place}: no field {field!r} among {list(record)[:12]}. "
            "Set data.text_field to the one that holds the text, or correct the line."
        )
    if not isinstance(record[field], str):
        raise UsageError(
            f"{place}: the field {field!r} is {json.dumps(record[field])[:40]}, not a string. "
            "Correct the line, or set data.text_field to another field."
        )
    return record[field]


def _clean(pieces: Iterable[str], place: str) -> Iterator[str]:
    """Gives escaped line endings the same treatment as those of a plain file."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for piece in pieces:
        try:
            piece.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"{place}: {piece[error.start]!a} is half of a surrogate pair, not a character. Remove it."
            ) from None
        yield newlines.decode(piece)
    yield newlines.decode("", final=True)


def _stream_field(pieces: Iterator[str], field: str, place: str) -> Iterator[str]:
    """`_field` for a line in pieces. The line is checked at the end, with its strings cut short."""
    outline = io.StringIO()
    buffer = between = string = previous = ""
    depth, found, in_string, wanted = 0, 0, False, False
    for piece in pieces:
        buffer, at = buffer + piece, 0
        while at < len(buffer):
            if in_string:
                run = _STRING_RUN.match(buffer, at)
                assert run
                try:
                    text = json.loads(f'"{run[0]}"', strict=False)
                except json.JSONDecodeError as error:
                    raise UsageError(f"{place}: not valid JSON ({error.msg}). {_ONE_PER_LINE}") from None
                if wanted:
                    yield text
                string, at = (string + text)[: len(field) + 40], run.end()
                if not buffer.startswith('"', at):
                    break
                outline.write(json.dumps(string))
                in_string, previous, between, at = False, string, "", at + 1
            else:
                quote = buffer.find('"', at)
                text = buffer[at:] if quote < 0 else buffer[at:quote]
                depth += sum(map(text.count, "{[")) - sum(map(text.count, "}]"))
                outline.write(text)
                between, at = between + text.strip(), at + len(text)
                if quote >= 0:
                    wanted = depth == 1 and previous == field and between == ":"
                    found += wanted
                    in_string, string, at = True, "", at + 1
        buffer = buffer[at:]
        if len(buffer) >= _LONGEST_ESCAPE:
            raise UsageError(f"{place}: {buffer[:6]} is half of a surrogate pair, not a character. Remove it.")
        if outline.tell() > _LONGEST_OUTLINE:
            raise UsageError(f"{place}: megabytes of JSON besides the field {field!r}. {_ONE_PER_LINE}")
    if found > 1:
        raise UsageError(f"{place}: the field {field!r} occurs {found} times. {_ONE_PER_LINE}")
    _field(outline.getvalue().lstrip("\ufeff") + '"' * in_string, field, place)
