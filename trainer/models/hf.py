"""Causal language models from Hugging Face."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainer.errors import UsageError
from trainer.hugging_face import DEFAULT_MODEL, from_pretrained, lacks_tokenizer, weight_files
from trainer.models._checks import check_pretrained
from trainer.models.lora import add_lora, lora_config


def hf_causal_lm(
    name: str = DEFAULT_MODEL,
    pretrained: bool = True,
    vocab_size: int | None = None,
    block_size: int | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float | None = None,
    lora_target_modules: Sequence[str] | None = None,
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
    name = str(name)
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
        model = from_pretrained("AutoModelForCausalLM", "model.name", name, config=config, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _fuse_gelu(model)
    if lora is not None:
        add_lora(model, lora, name, weight_files(name) if _reads_weights else [])
    return model.train()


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
    if tokenizer in (None, "bytes", "chars", name) or lacks_tokenizer(name):  # for ours, the sizes tell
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
    if vocab_size == embeddings:
        return
    # Many models pad their embedding beyond their tokenizer.
    if vocab_size < embeddings and vocab_size == len(from_pretrained("AutoTokenizer", "model.name", name)):
        return
    raise UsageError(
        f"The data has a vocabulary of {vocab_size} tokens, but model.name={name} was trained with "
        f"{embeddings}. Set data.tokenizer={name} (with data=text, chat or tokens), "
        "or model.pretrained=false to start from random weights."
    )


def _without_pretrained(node: Mapping[str, Any], for_checkpoint: bool) -> dict[str, Any]:
    needs_base = for_checkpoint and node.get("lora_rank")  # LoRA's checkpoints leave the pretrained weights out
    return {} if needs_base or node.get("pretrained", True) is not True else {"_reads_weights": False}


vars(hf_causal_lm).update(
    supports_sharded_init=True, check_data=_check_tokenizer, without_pretrained=_without_pretrained
)
