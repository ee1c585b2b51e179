"""The pretrained base of an adapter, which checkpoints leave out. It is the one part of a model that may move."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.instantiate import locate
from trainer.config.secrets import map_texts
from trainer.config.targets import unsafe_targets


def with_base(config: Mapping[str, Any], name: Any) -> dict[str, Any]:
    """A config whose base, with its tokenizer, is at `name`. The model's target checks that it is the same base."""
    model = config.get("model")
    is_adapter = isinstance(model, Mapping) and "_target_" in model and model.get("lora_rank")
    if name is None or not is_adapter or unsafe_targets(model) or not hasattr(locate(model, "model"), "checks_base"):
        return dict(config)
    old, folder = str(config["model"].get("name")), Path(str(name)).expanduser()
    new = str(folder.absolute()) if folder.is_dir() else str(name)

    def moved(key: str, text: str) -> str:
        return new if key.endswith(".tokenizer") and old != new and old in (text, text.partition("@")[0]) else text

    return map_texts(moved, dict(config)) | {"model": {**config["model"], "name": new}}
