"""Gives the shipped text data the tokenizer of a Hugging Face model, and follows that model to another path."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainer.hugging_face import CAUSAL_LM, DEFAULT_MODEL, at_revision, lacks_tokenizer
from trainer.secrets import map_texts

_CHAT = "trainer.data.text.chat.chat"
_HF_DATASET = "trainer.data.hf.dataset.hf_dataset"
_TEXT = "trainer.data.text.text"
_TOKENISING = (_CHAT, _HF_DATASET, _TEXT)


def use_own_tokenizer(values: dict[str, Any], is_chosen: bool) -> None:
    """Sets `tokenizer` in `data`, its sources and its further sets. `is_chosen` says that `data.tokenizer` stands."""
    model = values["model"]
    if not isinstance(model, dict) or model.get("_target_") != CAUSAL_LM:
        return
    name = str(model.get("name", DEFAULT_MODEL))
    if model.get("lora_rank") and (folder := Path(name).expanduser()).is_dir():
        name = model["name"] = str(folder.absolute())  # the checkpoints need their base, from any directory
    if not lacks_tokenizer(name):
        keeps_bytes = not model.get("pretrained", True)  # random weights leave text its default
        _set(
            values["data"],
            "data",
            at_revision(name, model.get("revision")),
            [_CHAT, _HF_DATASET] if keeps_bytes else _TOKENISING,
            is_chosen,
        )


def with_base(config: Mapping[str, Any], name: Any) -> dict[str, Any]:
    """A stored config whose LoRA base, with its tokenizer, is at `name`. The base's SHA-256 shows if it is the same."""
    model = config.get("model")
    if name is None or not (
        isinstance(model, Mapping) and model.get("_target_") == CAUSAL_LM and model.get("lora_rank")
    ):
        return dict(config)
    old, folder = str(model.get("name", DEFAULT_MODEL)), Path(str(name)).expanduser()
    new = str(folder.absolute()) if folder.is_dir() else str(name)

    def moved(key: str, text: str) -> str:
        return new if key.endswith(".tokenizer") and old != new and old in (text, text.partition("@")[0]) else text

    return map_texts(moved, dict(config)) | {"model": {**model, "name": new}}


def _set(node: Any, key: str, name: str, targets: Collection[str], is_chosen: bool) -> None:
    if not isinstance(node, dict):
        return
    for part, value in node.items():
        _set(value, f"{key}.{part}", name, targets, is_chosen)
    if node.get("_target_") in targets:
        # The option's file says `bytes` where nobody has chosen, and a nested node says nothing.
        is_default = key == "data" and node.get("tokenizer") == "bytes" and node["_target_"] == _TEXT
        if node.get("tokenizer") is None or (is_default and not is_chosen):
            node["tokenizer"] = name
