"""`data=chat`: prompts with their answers, tokenised once and read row by row."""

import array
import dataclasses
import hashlib
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data._checks import check
from trainer.data.decoding import Advance
from trainer.data.held_out import draw_held_out
from trainer.data.rows import Row, read_rows
from trainer.data.text.chat_samples import FIELDS, ChatEncoder, ChatSample
from trainer.data.text.chat_template import named_template
from trainer.data.text.files import find_files, training_files
from trainer.data.text.left_out import MAX_LEFT_OUT, LeftOut
from trainer.data.text.token_cache import TOKENS_FILE, Prepared, keep_for, prepared
from trainer.data.text.tokenizers import tokenizer_name
from trainer.data.text.windows import hold_out
from trainer.errors import UsageError
from trainer.loading.content import key_of
from trainer.loading.datasets import RaggedDataset, Splits
from trainer.loading.further_sets import agreeing
from trainer.loading.order import permute
from trainer.loading.seeding import derive

_ENDS_FILE = "ends.bin"  # int64: 0, and where each row ends in the int32 tokens
_NUMBERS_FILE = "numbers.bin"  # int64: each row's number among all that were read
_KEYS_FILE = "keys.bin"  # uint64: of each row's text, so whatever the tokenizer
_CHARACTERS_SHOWN = 160  # of each part of the plan's row


class ChatRows(RaggedDataset):
    """Some `rows` of a prepared folder. `block_size` is the most tokens that a model must have room for."""

    def __init__(self, folder: Path, rows: np.ndarray, block_size: int) -> None:
        self._folder, self._rows, self.block_size = folder, rows, block_size
        self._ends = np.memmap(folder / _ENDS_FILE, np.int64, mode="r")
        self._file = os.open(folder / TOKENS_FILE, os.O_RDONLY)  # not mapped, or all that was read would stay resident
        weakref.finalize(self, os.close, self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatRows, (self._folder, self._rows, self.block_size)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> ChatSample:
        return ChatSample.of(self.tokens(index))

    def content_keys(self) -> np.ndarray:
        return np.fromfile(self._folder / _KEYS_FILE, np.uint64)[self._rows]

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows[indices]
        return np.asarray(self._ends[rows + 1] - self._ends[rows])

    def tokens(self, index: int) -> np.ndarray:
        start, end = self._ends[self._rows[index] :][:2].tolist()
        return np.frombuffer(os.pread(self._file, 4 * (end - start), 4 * start), np.int32)


def chat(
    path: str | Path | None = None,
    val_path: str | Path | None = None,
    tokenizer: str | None = None,
    block_size: int | None = None,
    val_fraction: float = 0.1,
    split_seed: int | None = 0,
    max_left_out: float = MAX_LEFT_OUT,
    test_path: str | Path | None = None,
    chat_template: str | None = None,
    all_files: bool = False,
    held_out: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
    _asks_trl: bool = True,
    _old_split: bool = False,
) -> Splits:
    """Files of rows with `prompt` and `completion`, or with `messages`."""
    if path is None:
        raise UsageError("data=chat needs data.path=FILE, FOLDER or 'GLOB'.")
    check.fraction("val_fraction", val_fraction)
    encoder = chat_encoder(tokenizer, block_size, max_left_out, chat_template, like, _asks_trl)

    def read(key: str, path: Any, is_trained_on: bool = False) -> Prepared:
        check.require(key, path, path != "" and not isinstance(path, list | dict), "a file, a folder or a glob")
        source, others = Path(str(path)).expanduser().absolute(), [test_path, *held_out]
        files = (
            training_files(source, val_path, others, all_files) if is_trained_on else find_files(source, f"data.{key}")
        )

        def rows(advance: Advance) -> Iterable[Row]:
            return (row for file in files for row in read_rows(file, advance, FIELDS))

        return prepare_rows(f"data.{key}={source}", [str(source)], files, rows, encoder)

    if like is not None:
        return whole_chat(read("path", path), encoder)
    train, val = read("path", path, is_trained_on=True), None if val_path is None else read("val_path", val_path)
    splits = chat_splits(Path(str(path)).name, train, val, encoder, val_fraction, split_seed, _old_split)
    if test_path:
        splits.test = agreeing(whole_chat(read("test_path", test_path), encoder), "data.test", splits)
    return splits


def chat_encoder(
    tokenizer: str | None,
    block_size: int | None,
    max_left_out: float,
    chat_template: str | None,
    like: Mapping[str, Any] | None,
    asks_trl: bool,
) -> ChatEncoder:
    length = (like or {}).get("block_size", 1024) if block_size is None else block_size
    of_run = (like or {}).get("chat_template")  # True for the tokenizer's own
    template = named_template(str(chat_template)) if chat_template else None if of_run is True else of_run
    return ChatEncoder(tokenizer_name(tokenizer, like), length, max_left_out, template, asks_trl)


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
        left_out, all_keys = LeftOut(), array.array("Q")

        def keyed(row: Row) -> Row:
            content = {name: value for name in FIELDS if (value := row.fields.get(name)) is not None}
            all_keys.append(key_of(json.dumps(content, sort_keys=True, default=str).encode()))
            return row

        with (
            (folder / TOKENS_FILE).open("wb") as file,
            (folder / _ENDS_FILE).open("wb") as ends,
            (folder / _NUMBERS_FILE).open("wb") as numbers,
            (folder / _KEYS_FILE).open("wb") as keys,
        ):
            ends.write(np.int64(0).tobytes())
            for tokens in encoder.encode(map(keyed, rows(advance)), left_out):
                count, length, targets = count + 1, length + len(tokens), targets + int((tokens[1:] >= 0).sum())
                file.write(tokens.data)
                ends.write(np.int64(length).tobytes())
                numbers.write(np.int64(left_out.rows - 1).tobytes())
                keys.write(np.uint64(all_keys[left_out.rows - 1]).tobytes())
                digest.update(b"%d %b" % (len(tokens), tokens.tobytes()))
        counts = {"rows": count, "tokens": length, "targets": targets, "left_out": dataclasses.asdict(left_out)}
        return counts | {"digest": digest.hexdigest(), "used_template": encoder.used_template}

    folder, facts = prepared(["keyed chat", *settings, *encoder.cache_key], files, prepare)
    LeftOut(**facts["left_out"]).check(source, encoder.block_size, encoder.max_left_out)
    entry = Prepared(folder.absolute(), facts)
    entry.file(TOKENS_FILE, 4 * facts["tokens"])
    entry.file(_ENDS_FILE, 8 * (facts["rows"] + 1))
    return entry


def chat_splits(
    name: str,
    train: Prepared,
    val: Prepared | None,
    encoder: ChatEncoder,
    val_fraction: float,
    split_seed: int | None,
    is_old: bool,
) -> Splits:
    """Without `val`, `val_fraction` of the rows are held out: a draw by `split_seed`, or without one the last."""
    count, parts = train.facts["rows"], [train, val] if val else [train]
    is_drawn = split_seed is not None and not val and val_fraction > 0
    if split_seed is not None and is_drawn and is_old:
        is_held = _drawn_by_number(train, val_fraction, split_seed)
    elif split_seed is not None and is_drawn:
        is_held = draw_held_out(np.fromfile(train.file(_KEYS_FILE, 8 * count), np.uint64), val_fraction, split_seed)
    else:
        is_held = np.arange(count) >= len(hold_out(range(count), 0 if val else val_fraction)[0])
    kept, held = np.flatnonzero(~is_held), np.arange(val.facts["rows"]) if val else np.flatnonzero(is_held)
    if not len(kept):
        raise UsageError(f"{name} has too few rows to hold some out. Set data.val_fraction=0, or add rows.")
    left_out = [LeftOut(**part.facts["left_out"]) for part in parts]
    rows = ChatRows(train.folder, kept, encoder.block_size)
    for part in parts:
        keep_for(rows, part.folder)
    identity = " ".join([str(len(kept)), *(part.facts["digest"] for part in parts)])
    identity += f" drawn by {split_seed}{'' if is_old else ' and content'}" if is_drawn else ""
    targets, tokens = (sum(part.facts[key] for part in parts) for key in ("targets", "tokens"))
    return Splits(
        train=rows,
        val=ChatRows(parts[-1].folder, held, encoder.block_size) if len(held) else None,
        sizes={"vocab_size": encoder.tokenizer.vocab_size},
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        description=f"{name} ({encoder.name}): {len(kept):,} + {len(held):,} held-out rows, "
        f"{tokens:,} tokens, of which {targets:,} in answers",
        details=[
            ("first row", marked(rows.tokens(0), encoder)),
            *(("left out", line) for part in left_out for line in part.lines(encoder.block_size)),
        ],
        decode=encoder.tokenizer.decode,
        inference=encoder.inference(any(part.facts["used_template"] for part in parts)),
        libraries=[*encoder.tokenizer.libraries, *(["trl"] if train.facts["used_template"] else [])],
        summary={"rows_left_out": sum(part.total for part in left_out)},
    )


def _drawn_by_number(rows: Prepared, fraction: float, split_seed: int) -> np.ndarray:
    """Whether each row is held out, in a run of version 0.2."""
    count = rows.facts["left_out"]["rows"]
    order = permute(np.arange(count), count, derive("validation", split_seed))
    numbers = np.fromfile(rows.file(_NUMBERS_FILE, 8 * rows.facts["rows"]), np.int64)
    return np.isin(numbers, order[len(hold_out(range(count), fraction)[0]) :])


def whole_chat(prepared_rows: Prepared, encoder: ChatEncoder) -> Splits:
    """All the rows as a test set."""
    folder, facts = prepared_rows
    keep_for(test := ChatRows(folder, np.arange(facts["rows"]), encoder.block_size), folder)
    summary = {"rows_left_out": LeftOut(**facts["left_out"]).total}
    return Splits(None, test=test, inference=encoder.inference(facts["used_template"]), summary=summary)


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
