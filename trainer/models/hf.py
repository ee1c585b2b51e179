"""Causal language models from Hugging Face."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.data.hub import (
    DEFAULT_MODEL,
    at_revision,
    from_pretrained,
    lacks_tokenizer,
    local_folder,
    weight_files,
)
from trainer.errors import UsageError
from trainer.models._checks import check, check_pretrained
from trainer.models.lora import add_lora, lora_config
from trainer.optim.dtypes import DTYPES

_DTYPES: dict[str, Any] = {
    "auto": "auto",
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_DTYPES |= DTYPES
_FLASH_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}


def hf_causal_lm(
    name: str = DEFAULT_MODEL,
    pretrained: bool = True,
    vocab_size: int | None = None,
    block_size: int | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float | None = None,
    lora_target_modules: Sequence[str] | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    attn_implementation: str | None = None,
    frozen_dtype: torch.dtype = torch.float32,
    _reads_weights: bool = True,
) -> nn.Module:
    """The transformers model itself. Without `pretrained`, its shape alone, with the data's vocabulary."""
    check_pretrained(pretrained)
    lora_keys = {"lora_alpha": lora_alpha, "lora_dropout": lora_dropout, "lora_target_modules": lora_target_modules}
    if lora_rank is None:
        for key in filter(lora_keys.get, lora_keys):
            raise UsageError(f"model.{key} has no effect without model.lora_rank. Set that too, such as to 8.")
    elif not pretrained:
        raise UsageError("model.lora_rank with model.pretrained=false would freeze random weights. Drop one of them.")
    lora = None if lora_rank is None else lora_config(lora_rank, lora_alpha, lora_dropout, lora_target_modules)
    weights = _weights_dtype(dtype, frozen_dtype if lora else torch.float32, is_trained=lora is None)
    options = {"dtype": weights, "attn_implementation": _attention(attn_implementation)}
    name = at_revision(str(name), None if revision is None else str(revision))
    config = from_pretrained("AutoConfig", "model.name", name)
    import transformers

    # transformers also builds BERT and its kin as "causal" models, with attention that sees the target.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"model.name={name} is a {config.model_type} model, not a causal language model. "
            "Choose one that predicts the next token, such as distilbert/distilgpt2."
        )
    text_config = config.get_text_config()
    context = getattr(text_config, "max_position_embeddings", None) or 0
    if block_size and 0 < context < block_size:
        raise UsageError(
            f"data.block_size={block_size} is longer than the context of model.name={name}. "
            f"Set it to {context} or less."
        )
    text_config.use_cache = False

    if pretrained:
        if vocab_size is not None:
            _check_vocabulary(name, vocab_size, text_config.vocab_size)
    elif vocab_size is not None and vocab_size != text_config.vocab_size:
        text_config.vocab_size = vocab_size
        # These ids belong to the model's own tokenizer, and a padding id would freeze a real token's row.
        text_config.bos_token_id = text_config.eos_token_id = text_config.pad_token_id = None
    if pretrained and _reads_weights:
        # Unless it is told, transformers fetches kernels from the Hub and runs them.
        model = from_pretrained("AutoModelForCausalLM", "model.name", name, config=config, use_kernels=False, **options)
    else:
        if options["dtype"] == "auto":
            options["dtype"] = config.dtype or torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    _fuse_gelu(model)
    if lora is not None:
        add_lora(model, lora, name, weight_files(name) if _reads_weights else [])
    return model.train()


def _weights_dtype(dtype: str | None, default: torch.dtype, is_trained: bool) -> Any:
    check.choice("dtype", dtype, [None, *_DTYPES])
    if is_trained and _DTYPES.get(str(dtype)) == torch.float16:
        raise UsageError("Weights in model.dtype=float16 cannot be trained. Use hardware.precision=fp16, or LoRA.")
    return default if dtype is None else _DTYPES[dtype]


def _attention(name: str | None) -> str | None:
    """For any other name, and for a flash attention that is not installed, transformers runs a kernel from the Hub."""
    check.choice("attn_implementation", name, [None, "eager", "sdpa", "flex_attention", *_FLASH_PACKAGES])
    if name in _FLASH_PACKAGES and importlib.util.find_spec(_FLASH_PACKAGES[name]) is None:
        raise UsageError(f"model.attn_implementation={name} needs the {_FLASH_PACKAGES[name]} package. Install it.")
    return name


def _pinned(node: Mapping[str, Any]) -> dict[str, Any]:
    """The commit that a name on the Hub stands for now, so that the run outlives a change there."""
    name = str(node.get("name", DEFAULT_MODEL))
    if node.get("revision") is not None or Path(name).expanduser().is_dir():
        return {}
    from_pretrained("AutoConfig", "model.name", name)
    return {"revision": local_folder(name).name}


def _own_tokenizer(node: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """For data that is still text. Random weights leave an option's default tokenizer as it is."""
    name = str(node.get("name", DEFAULT_MODEL))
    keeps_default = data.get("tokenizer") is not None and not node.get("pretrained", True)
    if "tokenizer" not in data or "dtype" in data or keeps_default or lacks_tokenizer(name):
        return {}
    return {"tokenizer": at_revision(name, node.get("revision"))}


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2 and its kin write GELU out as eight operations, which torch's one kernel equals up to rounding."""
    from transformers.activations import NewGELUActivation

    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:
            model.set_submodule(name, nn.GELU(approximate="tanh"))


def _check_tokenizer(node: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """Refuses a tokenizer whose ids mean other text than they do to the pretrained model of the config `node`.

    Added tokens may differ, as they do between a base model and the one that was tuned from it to chat.
    """
    if not node.get("pretrained", True):
        return
    name, tokenizer = str(node.get("name", DEFAULT_MODEL)), info.get("tokenizer")
    name = at_revision(name, node.get("revision"))
    if tokenizer in ("bytes", "chars"):  # the sizes tell
        embeddings = from_pretrained("AutoConfig", "model.name", name).get_text_config().vocab_size
        if info["vocab_size"] != embeddings:
            raise _other_vocabulary(name, info["vocab_size"], embeddings)
    if tokenizer in (None, "bytes", "chars", name, name.partition("@")[0]) or lacks_tokenizer(name):
        return
    own = from_pretrained("AutoTokenizer", "model.name", name)
    other = from_pretrained("AutoTokenizer", "data.tokenizer", str(tokenizer))
    added = own.added_tokens_decoder.keys() | other.added_tokens_decoder.keys()
    known, given = ({i: text for text, i in each.get_vocab().items() if i not in added} for each in (own, other))
    for token in sorted(token for token in given if given[token] != known.get(token)):
        raise UsageError(
            f"data.tokenizer={tokenizer} is not the tokenizer of model.name={name}: token {token} is "
            f"{given[token]!r} to it, and {known.get(token)!r} to the model. Leave data.tokenizer out."
        )


def _check_vocabulary(name: str, vocab_size: int, embeddings: int) -> None:
    # Many models pad their embedding beyond their tokenizer, which leaves rows for added tokens.
    is_padded = vocab_size < embeddings and (
        lacks_tokenizer(name) or vocab_size >= from_pretrained("AutoTokenizer", "model.name", name).vocab_size
    )
    if vocab_size != embeddings and not is_padded:
        raise _other_vocabulary(name, vocab_size, embeddings)


def _other_vocabulary(name: str, vocab_size: int, embeddings: int) -> UsageError:
    return UsageError(
        f"The data has a vocabulary of {vocab_size} tokens, but model.name={name} was trained with "
        f"{embeddings}. Set data.tokenizer={name} (with data=text, chat or tokens), "
        "or model.pretrained=false to start from random weights."
    )


def _without_pretrained(node: Mapping[str, Any], for_checkpoint: bool) -> dict[str, Any]:
    needs_base = for_checkpoint and node.get("lora_rank")  # LoRA's checkpoints leave the pretrained weights out
    return {} if needs_base or node.get("pretrained", True) is not True else {"_reads_weights": False}


vars(hf_causal_lm).update(
    checks_base=True,
    data_defaults=_own_tokenizer,
    supports_sharded_init=True,
    pinned=_pinned,
    check_data=_check_tokenizer,
    without_pretrained=_without_pretrained,
)
