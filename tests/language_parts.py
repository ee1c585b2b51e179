"""A tiny pretrained chat model with its tokenizer, saved as transformers saves one."""

import json
from pathlib import Path

import pytest
import torch

CHAT = Path(__file__).parent / "fixtures" / "chat.jsonl"
ROWS = [json.loads(line) for line in CHAT.read_text().splitlines()]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path).absolute()


def save_tokenizer(folder, template=TEMPLATE, texts=None):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|end|>", "<|stop|>", "<|user|>", "<|assistant|>", "<|system|>"]
    texts = texts or [row["prompt"] + row["completion"] for row in ROWS]
    backend.train_from_iterator(texts, vocab_size=280, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, kind="llama", seed=0, **more):
    transformers, size = pytest.importorskip("transformers"), len(save_tokenizer(folder))
    keys = {"vocab_size": size, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    keys |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": 0} | more
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=22, tie_word_embeddings=True, **keys)
    elif kind in ("mixtral", "qwen3_moe"):
        keys |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "intermediate_size": 16}
        keys |= {"num_local_experts": 4} if kind == "mixtral" else {"num_experts": 4, "moe_intermediate_size": 16}
        config = transformers.AutoConfig.for_model(kind, **keys)
    else:
        config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **keys)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return Path(folder).absolute()


def answer_loss(model, tokenizer, rows):
    """The mean over the answers' tokens, by transformers' own loss, one unpadded row at a time."""
    total = count = 0
    for row in rows:
        prompt, answer = (tokenizer(row[key])["input_ids"] for key in ("prompt", "completion"))
        answer.append(tokenizer.eos_token_id)
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss * len(answer), count + len(answer)
    return total / count
