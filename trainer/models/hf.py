"""Causal language models from Hugging Face."""

import torch
from torch import nn

from trainer.errors import UsageError
from trainer.hugging_face import from_pretrained
from trainer.models._checks import check_pretrained


def hf_causal_lm(
    name: str = "distilbert/distilgpt2",
    pretrained: bool = True,
    vocab_size: int | None = None,
    block_size: int | None = None,
) -> nn.Module:
    """The transformers model itself. Without `pretrained`, its shape alone, with the data's vocabulary."""
    check_pretrained(pretrained)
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
        model = from_pretrained("AutoModelForCausalLM", "model.name", name, config=config, dtype=torch.float32)
        return model.train()
    if vocab_size is not None and vocab_size != text_config.vocab_size:
        text_config.vocab_size = vocab_size
        # These ids belong to the model's own tokenizer, and a padding id would freeze a real token's row.
        text_config.bos_token_id = text_config.eos_token_id = text_config.pad_token_id = None
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def _check_vocabulary(name: str, vocab_size: int, embeddings: int) -> None:
    if vocab_size == embeddings:
        return
    # Many models pad their embedding beyond their tokenizer.
    if vocab_size < embeddings and vocab_size == len(from_pretrained("AutoTokenizer", "model.name", name)):
        return
    raise UsageError(
        f"The data has a vocabulary of {vocab_size} tokens, but model.name={name} was trained with "
        f"{embeddings}. Set data.tokenizer={name} (with data=text or data=tokens), "
        "or model.pretrained=false to start from random weights."
    )
