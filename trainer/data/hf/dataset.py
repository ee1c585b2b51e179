"""The data option: checks the keys, loads the splits, and tells which kind of rows they have."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trainer.data._checks import check
from trainer.data.hf.language import as_chat, as_text
from trainer.data.hf.loading import Source, Table
from trainer.data.hf.stream import Streaming
from trainer.data.text.chat import chat_encoder
from trainer.data.text.chat_samples import FIELDS
from trainer.data.text.left_out import MAX_LEFT_OUT
from trainer.data.text.tokenizers import named_tokenizer, stored_tokenizer, tokenizer_name
from trainer.errors import UsageError
from trainer.loading.datasets import Splits
from trainer.loading.further_sets import agreeing

_VAL_FRACTION = 0.1


def hf_dataset(
    path: str | Path | None = None,
    name: str | None = None,
    data_files: Any = None,
    options: Mapping[str, Any] | None = None,
    split: str = "train",
    val_split: str | None = None,
    val_path: str | Path | None = None,
    val_fraction: float | None = None,
    streaming: bool = False,
    shuffle_rows: int = 1000,
    kind: str = "auto",
    tokenizer: str | None = None,
    block_size: int | None = None,
    text_field: str = "text",
    image_field: str | None = None,
    label_field: str | None = None,
    image_size: int = 224,
    train_transform: Any = None,
    val_transform: Any = None,
    erase_probability: float | None = None,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    max_pixels: int = 80_000_000,
    split_seed: int | None = 0,
    max_left_out: float = MAX_LEFT_OUT,
    test_path: str | Path | None = None,
    all_files: bool = False,
    held_out: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
    _reads_csv_as_typed: bool = True,
    _asks_trl: bool = True,
    _old_split: bool = False,
) -> Splits:
    """`path`, `name`, `data_files`, `streaming` and `options` are the arguments of `datasets.load_dataset`."""
    keys = dict(locals())
    seed = torch.initial_seed() if like is None else None  # the run's: the engine sets it before it builds the data
    if not path or isinstance(path, list | dict):
        raise UsageError("data=hf_dataset needs data.path: a name on huggingface.co, a folder, a file or a 'GLOB'.")
    check.choice("kind", kind, ["auto", "text", "chat", "images"])
    check.require("options", options, isinstance(options, Mapping | None), "keys for datasets.load_dataset")
    check.require("tokenizer", tokenizer, tokenizer != "chars", "bytes or a Hugging Face name for data=hf_dataset")
    stream = Streaming(check.whole("shuffle_rows", shuffle_rows), seed) if check.flag("streaming", streaming) else None
    fraction = check.fraction("val_fraction", _VAL_FRACTION if val_fraction is None else val_fraction)

    arguments = {"name": name, "data_files": data_files, "streaming": streaming, **(options or {})}
    source = Source(arguments, (str(text_field), *FIELDS), _reads_csv_as_typed)
    if like is None:
        others = [test_path, *held_out]
        train, val = source.splits(
            str(path), str(split), str(val_path) if val_path else None, val_split, others, all_files
        )
    else:
        train, val, fraction = source.whole(str(path), val_split or (None if split == "train" else split)), None, 0
    if val_fraction and (val or streaming) and like is None:
        cause = (
            f"validation is on {val.name}" if val else "a stream has no known length. Use data.val_split or val_path"
        )
        raise UsageError(f"data.val_fraction={val_fraction} has no effect: {cause}. Leave it out.")
    tables = [train, val] if val and val_fraction != 0 else [train]
    for table in tables:
        if not table.fields() or not (streaming or len(table.dataset)):
            raise UsageError(f"{table.name} has no rows. Choose other data.")

    if (kind := _kind(train, keys) if kind == "auto" else kind) == "images":
        from trainer.data.hf.images import as_images

        splits = as_images(tables, keys, fraction, stream)
    elif kind == "chat":
        encoder = chat_encoder(tokenizer, block_size, max_left_out, chat_template, like, _asks_trl)
        splits = as_chat(tables, encoder, fraction, split_seed, stream, like is not None, _old_split)
    else:
        length = check.whole("block_size", (like or {}).get("block_size", 64) if block_size is None else block_size)
        chosen = tokenizer_name(tokenizer, like)
        known = stored_tokenizer(like) if like and "tokenizer" in like else named_tokenizer(chosen)
        splits = as_text(tables, str(text_field), chosen, known, length, fraction, stream, is_whole=like is not None)
    if test_path and like is None:
        same: dict[str, Any] = keys | {"path": test_path, "kind": kind, "like": splits.inference, "split": "train"}
        test = hf_dataset(**{**same, **dict.fromkeys(("test_path", "val_split", "data_files"))})
        splits.test = agreeing(test, "data.test", splits)
    splits.description += f"; validation on {tables[1].name}" if tables[1:] else ""
    splits.libraries.append("datasets")
    splits.val_is_test = val_split == "test"
    return splits


def _kind(table: Table, keys: Mapping[str, Any]) -> str:
    fields = table.fields()
    if keys["text_field"] != "text":
        return "text"
    if keys["image_field"] or any(type(feature).__name__ == "Image" for feature in fields.values()):
        return "images"
    return "chat" if "messages" in fields or {"prompt", "completion"} <= fields.keys() else "text"
