"""LoRA (Hu et al., arXiv 2106.09685) by peft, in a model whose `state_dict` holds only what is trained."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.data.cache import cached, entry_name
from trainer.errors import UsageError, import_extra, suggest
from trainer.models._checks import check
from trainer.optim.checks import is_list, is_number

FINGERPRINT = "base_fingerprint"


@dataclass
class _Base:
    """The pretrained weights, which checkpoints leave out."""

    name: str
    fingerprint: bytes
    parameters: frozenset[str]
    prefix: str = ""  # of the model's keys in the state that is being loaded


def lora_config(rank: int, alpha: float | None, dropout: float | None, targets: Any) -> Any:
    """Checks the keys, and returns peft's config for them."""
    check.whole("lora_rank", rank)
    check.require("lora_alpha", alpha, alpha is None or (is_number(alpha) and alpha > 0), "a number above 0")
    names = [targets] if isinstance(targets, str) else targets
    are_names = names is None or (is_list(names) and len(names) > 0 and all(isinstance(name, str) for name in names))
    check.require("lora_target_modules", targets, are_names, "a list of names, such as [q_proj,v_proj]")
    return import_extra("peft", "lora", "model.lora_rank").LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=check.fraction("lora_dropout", dropout or 0),
        target_modules="all-linear" if names in (None, ["all-linear"]) else list(names),
    )


def add_lora(model: Any, config: Any, name: str, files: list[Path]) -> None:
    """Freezes the model, which was loaded from the `files` of `name`, and puts adapters into it. It keeps its class."""
    import peft
    from transformers.pytorch_utils import Conv1D

    if not isinstance(config.target_modules, str):
        _check_targets(model, config.target_modules, (nn.Linear, Conv1D))
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    is_fp32 = model.dtype == torch.float32
    peft.get_peft_model(model, config)
    for layer in _layers(model).values() if is_fp32 else ():
        layer.cast_input_dtype_enabled = False  # under autocast it would widen each input, only to narrow it again

    frozen = frozenset(key for key, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad)
    model._base = _Base(name, _fingerprint(files), frozen)
    model.register_state_dict_post_hook(_leave_base_out)
    model.register_load_state_dict_pre_hook(_check_base)
    model.register_load_state_dict_post_hook(_excuse_base)


def has_lora(model: nn.Module) -> bool:
    return getattr(model, "_base", None) is not None


def merge_lora(model: Any) -> None:
    """Adds the adapters to the weights, which leaves the plain model of transformers."""
    layers = _layers(model)
    for layer in layers.values():
        layer.merge()
    for name, layer in layers.items():
        if name.rpartition(".")[0] not in layers:  # the adapters of a mixture's experts wrap each other
            model.set_submodule(name, layer.get_base_layer())
    model._base = None
    del model.peft_config


def save_adapter(model: Any, folder: Path) -> None:
    """Writes the adapters alone, in peft's format."""
    import peft
    import safetensors.torch

    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    named = {f"base_model.model.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
    config, base = model.peft_config["default"], Path(model._base.name).expanduser()
    repository, _, revision = model._base.name.partition("@")
    config.inference_mode = True
    config.base_model_name_or_path = str(base.absolute()) if base.is_dir() else repository
    config.revision = revision if revision and not base.is_dir() else None
    config.save_pretrained(str(folder))


def _layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def _check_targets(model: Any, targets: set[str], kinds: tuple[type, ...]) -> None:
    """peft passes over a name that matches nothing. An adapter on a tied head could not be merged."""
    tied = model.get_input_embeddings().weight
    linear = [name for name, module in model.named_modules() if isinstance(module, kinds) and module.weight is not tied]  # type: ignore[attr-defined]
    known = sorted({name.rpartition(".")[2] for name in linear})
    for target in sorted(targets):
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise UsageError(
                f"model.lora_target_modules has {target}, which is no linear layer with weights of its own."
                f"{suggest(target, known)} This model has {', '.join(known)}."
            )


def _fingerprint(files: list[Path]) -> bytes:
    """A SHA-256 over the files' content. It is kept in the cache, so they are read for it only once."""

    def prepare(folder: Path) -> None:
        digest = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        (folder / "sha256").write_bytes(digest.digest())

    return (cached(f"fingerprints/{entry_name('weights', files)}", prepare) / "sha256").read_bytes()


def _leave_base_out(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    if has_lora(model):
        for key in model._base.parameters:
            state.pop(prefix + key, None)
        state[prefix + FINGERPRINT] = torch.tensor(list(model._base.fingerprint), dtype=torch.uint8, device="cpu")


def _check_base(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not has_lora(model):
        return
    base, saved = model._base, state.pop(prefix + FINGERPRINT, None)
    base.prefix = prefix
    if saved is None:
        raise UsageError(
            "These weights are not those of a run with model.lora_rank. To train adapters on top of them, "
            "write them with `trainer-export RUN FOLDER --hf`, and set model.name=FOLDER."
        )
    if (fingerprint := bytes(saved.tolist())) != base.fingerprint:
        raise UsageError(
            f"model.name={base.name} is not the base that these adapters were trained on: the fingerprint of its "
            f"weights was {fingerprint.hex()[:16]} and is {base.fingerprint.hex()[:16]}. Name the original one."
        )


def _excuse_base(model: Any, keys: Any) -> None:
    if has_lora(model):
        base = model._base
        keys.missing_keys[:] = [
            key for key in keys.missing_keys if key.removeprefix(base.prefix) not in base.parameters
        ]
