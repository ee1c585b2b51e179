"""`data=chat`: prompts with their answers, tokenised once and read row by row."""

import hashlib
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data._checks import check
from trainer.data.decoding import Advance
from trainer.data.rows import Row, read_rows
from trainer.data.text.chat_samples import FIELDS, NO_ANSWER, TOO_LONG, ChatEncoder, ChatSample
from trainer.data.text.files import find_files
from trainer.data.text.token_cache import TOKENS_FILE, Prepared, keep_for, prepared
from trainer.data.text.windows import hold_out
from trainer.errors import UsageError
from trainer.loading.datasets import RaggedDataset, Splits

_ENDS_FILE = "ends.bin"  # int64: 0, and where each row ends in the int32 tokens
_CHARACTERS_SHOWN = 160  # of each part of the plan's row


class ChatRows(RaggedDataset):
    """The rows `span` of a prepared folder. `block_size` is the most tokens that a model must have room for."""

    def __init__(self, folder: Path, span: range, block_size: int) -> None:
        self._folder, self._span, self.block_size = folder, span, block_size
        self._ends = np.memmap(folder / _ENDS_FILE, np.int64, mode="r")
        self._file = os.open(folder / TOKENS_FILE, os.O_RDONLY)  # not mapped, or all that was read would stay resident
        weakref.finalize(self, os.close, self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatRows, (self._folder, self._span, self.block_size)

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, index: int) -> ChatSample:
        return ChatSample.of(self.tokens(index))

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        rows = self._span.start + indices
        return np.asarray(self._ends[rows + 1] - self._ends[rows])

    def tokens(self, index: int) -> np.ndarray:
        start, end = self._ends[self._span[index] :][:2].tolist()
        return np.frombuffer(os.pread(self._file, 4 * (end - start), 4 * start), np.int32)


def chat(
    path: str | Path | None = None,
    val_path: str | Path | None = None,
    tokenizer: str | None = None,
    block_size: int = 1024,
    val_fraction: float = 0.1,
) -> Splits:
    """Files of rows with `prompt` and `completion`, or with `messages`."""
    if path is None:
        raise UsageError("data=chat needs data.path=FILE, FOLDER or 'GLOB'.")
    check.fraction("val_fraction", val_fraction)
    encoder = ChatEncoder(tokenizer, block_size)
    train = _from_files(path, "path", encoder)
    val = None if val_path is None else _from_files(val_path, "val_path", encoder)
    return chat_splits(Path(str(path)).name, train, val, encoder, val_fraction)


def _from_files(path: Any, key: str, encoder: ChatEncoder) -> Prepared:
    check.require(key, path, path != "" and not isinstance(path, list | dict), "a file, a folder or a glob")
    source = Path(str(path)).expanduser().absolute()
    files = find_files(source, f"data.{key}")

    def rows(advance: Advance) -> Iterable[Row]:
        return (row for file in files for row in read_rows(file, advance, FIELDS))

    return prepare_rows(f"data.{key}={source}", [str(source)], files, rows, encoder)


def prepare_rows(
    source: str,
    settings: Sequence[str],
    files: Sequence[Path],
    rows: Callable[[Advance], Iterable[Row]],
    encoder: ChatEncoder,
) -> Prepared:
    """Tokenises `rows` into the cache, unless that was done for these `settings` and `files`. `source` names them."""

    def prepare(folder: Path, advance: Advance) -> dict[str, Any]:
        digest, count, length, targets = hashlib.sha256(encoder.tokenizer.identity.encode()), 0, 0, 0
        left_out: dict[str, tuple[int, str]] = {}  # by reason: how many, and the location of the first
        with (folder / TOKENS_FILE).open("wb") as file, (folder / _ENDS_FILE).open("wb") as ends:
            ends.write(np.int64(0).tobytes())
            for row, tokens in encoder.encode(rows(advance)):
                if isinstance(tokens, str):
                    so_far, first = left_out.get(tokens, (0, row.location))
                    left_out[tokens] = so_far + 1, first
                    continue
                count, length, targets = count + 1, length + len(tokens), targets + int((tokens[1:] >= 0).sum())
                file.write(tokens.data)
                ends.write(np.int64(length).tobytes())
                digest.update(b"%d %b" % (len(tokens), tokens.tobytes()))
        counts = {"rows": count, "tokens": length, "targets": targets, "left_out": left_out}
        return counts | {"digest": digest.hexdigest(), "used_template": encoder.used_template}

    template = getattr(getattr(encoder.tokenizer, "wrapped", None), "chat_template", None)
    keys = [encoder.tokenizer.cache_key, json.dumps(template), str(encoder.block_size)]
    folder, facts = prepared(["chat", *settings, *keys], files, prepare)
    if not facts["rows"]:
        raise UsageError(
            f"{source} has no row to use: {'; '.join(left_out_lines(facts['left_out'], encoder)) or 'it is empty'}."
        )
    entry = Prepared(folder.absolute(), facts)
    entry.file(TOKENS_FILE, 4 * facts["tokens"])
    entry.file(_ENDS_FILE, 8 * (facts["rows"] + 1))
    return entry


def chat_splits(name: str, train: Prepared, val: Prepared | None, encoder: ChatEncoder, val_fraction: float) -> Splits:
    """Without `val`, the last `val_fraction` of the rows are held out."""
    kept, held = hold_out(range(train.facts["rows"]), 0 if val else val_fraction)
    if not kept:
        raise UsageError(f"{name} has too few rows to hold some out. Set data.val_fraction=0, or add rows.")
    parts, held = ([train, val], range(val.facts["rows"])) if val else ([train], held)
    rows = ChatRows(train.folder, kept, encoder.block_size)
    for part in parts:
        keep_for(rows, part.folder)
    identity = " ".join([str(len(kept)), *(part.facts["digest"] for part in parts)])
    targets, tokens = (sum(part.facts[key] for part in parts) for key in ("targets", "tokens"))
    return Splits(
        train=rows,
        val=ChatRows(parts[-1].folder, held, encoder.block_size) if held else None,
        sizes={"vocab_size": encoder.tokenizer.vocab_size},
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        description=f"{name} ({encoder.name}): {len(kept):,} + {len(held or ()):,} held-out rows, "
        f"{tokens:,} tokens, of which {targets:,} in answers",
        details=[
            ("first row", marked(rows.tokens(0), encoder)),
            *(("left out", line) for part in parts for line in left_out_lines(part.facts["left_out"], encoder)),
        ],
        decode=encoder.tokenizer.decode,
        inference=encoder.inference(any(part.facts["used_template"] for part in parts)),
    )


def left_out_lines(left_out: dict[str, tuple[int, str]], encoder: ChatEncoder) -> list[str]:
    """`left_out` has for each reason the number of rows, and the location of the first."""
    causes = {TOO_LONG: f"too long for data.block_size={encoder.block_size}", NO_ANSWER: "with no answer"}
    return [
        f"{count:,} {'row' if count == 1 else 'rows'} {causes[reason]} (first: {location})"
        for reason, (count, location) in left_out.items()
    ]


def marked(tokens: np.ndarray, encoder: ChatEncoder) -> str:
    """The row's text on one line, with its targets in brackets."""
    shown = ""
    for is_target, ids in itertools.groupby(tokens.tolist(), lambda token: token >= 0):
        text = encoder.tokenizer.decode([max(token, ~token) for token in ids])
        if len(text) > _CHARACTERS_SHOWN:
            text = f"{text[: _CHARACTERS_SHOWN // 2]} … {text[-_CHARACTERS_SHOWN // 2 :]}"
        shown += f"⟦{text}⟧" if is_target else text
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in shown)
    return f"{shown}  (the loss is on the part in ⟦ ⟧)"
