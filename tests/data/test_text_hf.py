import functools
import json
import random
import sys

import numpy as np
import pytest
import torch

from trainer.data.text import text
from trainer.data.text.hf_tokenizer import HuggingFaceTokenizer
from trainer.data.text.tokenizers import stored_tokenizer
from trainer.errors import UsageError
from trainer.models.hf import hf_causal_lm

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def gpt2():
    try:
        return transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")


@functools.cache
def awkward_text():
    rng = random.Random(0)
    words = ["the", "cat's", " ", " ", "  ", "\n", "\n\n", "世界", "😀", "e\u0301", "1234", "<|endoftext|>"]
    runs = ["a" * 20_001, " " * 9_000, "-" * 17_003, "".join(rng.choices("0123456789", k=20_000)), ""]
    return "".join("".join(rng.choices(words, k=6_000)) + run for run in runs)


def assert_parts_give_the_tokens_of_the_whole(name, whole):
    content = awkward_text()
    pieces = (content[start : start + 5_000] for start in range(0, len(content), 5_000))
    found = np.concatenate(list(HuggingFaceTokenizer(name).encode([pieces])))
    assert found.tolist() == whole(content, add_special_tokens=False, verbose=False)["input_ids"]


def test_a_long_document_gets_the_tokens_of_one_call(gpt2):
    assert_parts_give_the_tokens_of_the_whole(NAME, gpt2)


@pytest.mark.parametrize("kind", ["space put in front, no word boundaries", "digits in threes"])
def test_so_it_does_with_other_kinds_of_tokenizer(tmp_path, kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "digits in threes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}|\s+"), "isolated")
    else:
        backend.normalizer = tokenizers.normalizers.Prepend(" ")
    content = awkward_text()
    samples = [content[start : start + 40] for start in range(0, len(content), 40)]
    backend.train_from_iterator(samples, tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False))
    whole = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    whole.save_pretrained(tmp_path)
    assert_parts_give_the_tokens_of_the_whole(str(tmp_path), whole)


def test_the_pretrained_model_computes_what_transformers_does_on_our_windows(gpt2, tmp_path):
    documents = [
        "The quick brown fox jumps over the lazy dog.",
        "",
        "To be, or not to be, that is the question.",
    ]
    file = tmp_path / "a.jsonl"
    file.write_text("\n".join(json.dumps({"text": document}) for document in documents))
    ids = torch.tensor([gpt2(documents[0] + gpt2.eos_token + documents[2])["input_ids"]])
    splits = text(file, NAME, block_size=ids.shape[1] - 1, val_fraction=0)
    inputs, targets = splits.train[0]
    assert splits.decode(inputs.tolist()) == gpt2.decode(ids[0, :-1])
    assert stored_tokenizer(splits.inference).encode_prompt(documents[0]) == gpt2(documents[0])["input_ids"]

    model = hf_causal_lm(NAME, **splits.sizes)
    assert all(module.training for module in model.modules())
    with torch.no_grad():
        output = model.eval()(inputs[None])
        expected = transformers.AutoModelForCausalLM.from_pretrained(NAME)(ids, labels=ids).loss
    assert output.past_key_values is None
    torch.testing.assert_close(torch.nn.functional.cross_entropy(output.logits[0], targets), expected)
    with pytest.raises(UsageError, match=f"data.tokenizer={NAME}"):
        hf_causal_lm(NAME, vocab_size=256)


@pytest.fixture
def tiny(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=16)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize(("pretrained", "vocab_size"), [(True, 50257), (False, 256)])
def test_a_model_saved_in_16_bits_trains_in_fp32(tiny, pretrained, vocab_size):
    model = hf_causal_lm(tiny, pretrained, vocab_size, block_size=16)
    logits = model(torch.zeros(2, 16, dtype=torch.int64)).logits
    assert model.training and logits.dtype == torch.float32 and logits.shape == (2, 16, vocab_size)


def test_mistakes_are_named(tiny, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"data\.block_size=17 .* 16 or less"):
        hf_causal_lm(tiny, block_size=17)
    with pytest.raises(UsageError, match=r"data\.tokenizer="):
        HuggingFaceTokenizer(tiny)  # weights alone
    with pytest.raises(UsageError, match=r"Cannot load model\.name="):
        hf_causal_lm(str(tmp_path / "missing"))
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(UsageError, match="not a causal language model"):
        hf_causal_lm(str(tmp_path / "bert"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install transformers"):
        hf_causal_lm(tiny)
