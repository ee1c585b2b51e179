"""What a run gives back: the trained model, and what is needed to use it."""

import contextlib
import logging
import os
import random
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import nn

from trainer.config.environment import changed_variables
from trainer.config.instantiate import instantiate, without_pretrained
from trainer.config.lora_base import with_base
from trainer.config.secrets import map_texts, what_is_withheld
from trainer.config.stored import restored
from trainer.config.targets import unsafe_targets
from trainer.data.hub import from_pretrained
from trainer.errors import UsageError
from trainer.export.safetensors import model_weights, module_path, no_such_module
from trainer.storage.download import local_copy
from trainer.storage.run_folder import RunFolder
from trainer.storage.weights import inputs_of, load_unrounded, read_checkpoint
from trainer.torch_internals import unwrap_compiled_parts

if TYPE_CHECKING:
    from trainer.data.text.tokenizers import Tokenizer

_log = logging.getLogger(__name__)


class Info(dict[str, Any]):
    """What using a trained model takes, as plain data. Asking for a key that is not there raises `UsageError`."""

    def __init__(self, path: Path, state: Mapping[str, Any]) -> None:
        super().__init__(inputs_of(state))
        self._path = path

    def __missing__(self, key: str) -> NoReturn:
        what = "alphabet (the character table)" if key == "alphabet" else key
        raise UsageError(
            f"{self._path} has no {what}; it has {', '.join(self) or 'nothing about its data'}. Either the run's data "
            "gives none, or release 0.1 wrote the file: then resume the run for one more update, which saves it."
        )

    def tokenizer(self) -> "Tokenizer":
        """The run's tokenizer, with `encode_prompt(text)` and `decode(ids)`."""
        from trainer.data.text.tokenizers import stored_tokenizer

        return stored_tokenizer(self)

    def hugging_face_tokenizer(self) -> Any:
        """The run's tokenizer as transformers has it, with the run's chat template."""
        tokenizer = from_pretrained("AutoTokenizer", "data.tokenizer", self["tokenizer"])
        if self.get("chat_template", True) is not True:
            tokenizer.chat_template = self["chat_template"]
        return tokenizer


def read_run(source: str | Path, base: str | Path | None = None) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that `source` stands for, and its content. `base` is where the base of a LoRA run is now."""
    path, state = read_checkpoint(local_copy(source))
    if base is not None and not state["config"]["model"].get("lora_rank"):
        raise UsageError(f"{path} has all its weights, and needs no base. Leave that out.")
    if base is None and (home := RunFolder.containing(path)):  # a resume may have followed it since this was saved
        base = home.config().get("model", {}).get("name")
    stored = with_base({**state["config"], "inference": state["inference"]}, base)
    return path, state | {"inference": stored.pop("inference"), "config": stored}


def trained_model(path: Path, state: Mapping[str, Any], ema: bool, module: str | None = None) -> nn.Module:
    """Builds the model of the checkpoint `state`, which was read from `path`, or the module of that name."""
    part, inner = module_path(module)
    whole = (_task if part == "task" else _model)(path, state, ema)
    if (result := dict(whole.named_modules(remove_duplicate=False)).get(inner)) is None:
        raise no_such_module(module, state, path)
    if not hasattr(result, "pretrained"):  # so that `trainer.fit` gives it no learning rate for scratch
        result.pretrained = True
    result.trained_inputs = inputs_of(state)  # for the data of an extra run
    return result.eval()


def _task(path: Path, state: Mapping[str, Any], ema: bool) -> nn.Module:
    from trainer.build.model import build_task, takes_model
    from trainer.engine.frozen_parts import fingerprint
    from trainer.engine.learner import as_module

    node, weights = restored(state["config"])["task"], model_weights(state, path, ema, "task")
    by_hand = "Build the module yourself, and load what `trainer-export --module` writes."
    if "_target_" not in node:
        raise UsageError(f"This run's task was given to trainer.fit as an object. {by_hand}")
    with _own_random_state(), torch.device("cpu"):
        for target in unsafe_targets(node):
            raise UsageError(f"The config in {path} would call {target}. {by_hand}")
        model = _model(path, state, ema) if takes_model(node) else None
        task = as_module(build_task(map_texts(_none_if_withheld, node, "task"), model))
    unwrap_compiled_parts(task)
    for name, expected in state["frozen_parts"].items():
        if fingerprint(task.get_submodule(name)) != expected:
            raise UsageError(
                f"task.{name} is not built with the pretrained weights that {path} leaves out. Restore them."
            )
    absent = [key for key in task.state_dict() if key.startswith(tuple(f"{name}." for name in state["frozen_parts"]))]
    load_unrounded(task, weights, str(path), absent=absent)
    return task


def _model(path: Path, state: Mapping[str, Any], ema: bool) -> nn.Module:
    node, weights = restored(state["config"])["model"], model_weights(state, path, ema)
    by_hand = f"model.load_state_dict(torch.load({str(path)!r})[{'ema' if ema else 'model'!r}])"
    if path.is_dir():  # torch.load reads no folder
        export = f"trainer-export {shlex.quote(str(path))} weights.safetensors{' --ema' if ema else ''}"
        by_hand = f"model.load_state_dict(safetensors.torch.load_file('weights.safetensors')), after `{export}`"
    if "_target_" not in node:
        raise UsageError(
            f"This run's model, a {node.get('given')}, was given to trainer.fit as an object, so only its weights "
            f"are saved. Build it as you did then, and call {by_hand}."
        )
    _require_settings(path, state["config"]["from_env"])
    with _own_random_state():  # importing the model's code may draw too
        for target in unsafe_targets(node):
            raise UsageError(f"The config in {path} would call {target}. Build the model yourself, and call {by_hand}.")
        with torch.device("cpu"):
            model = instantiate(map_texts(_none_if_withheld, without_pretrained(node, True), "model"), "model")
        unwrap_compiled_parts(model)
        load_unrounded(model.cpu(), weights, str(path))
    return model


def _require_settings(path: Path, from_env: Mapping[str, Any]) -> None:
    """Without a value that is not known as a credential, it might be another model."""
    for name, entry in from_env.items():
        keys = [key for key in entry["keys"] if key.startswith("model.")]
        if keys and entry["digest"] and (not os.environ.get(name) or name in changed_variables(from_env)):
            raise UsageError(f"In {path}, {keys[0]} is read from the environment. Set {name} as it was for the run.")


def _none_if_withheld(key: str, text: str) -> str | None:
    """A credential has mostly served to fetch weights, which are here now."""
    if what_is_withheld(text) is None:
        return text
    _log.warning("%s is a credential that is not at hand, so the model is built with None for it", key)
    return None


@contextlib.contextmanager
def _own_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
