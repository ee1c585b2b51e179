"""Packed chat rows give the padded rows' run, at the cost of their own lengths."""

import numpy as np
import pytest
import torch
from features import CHAT, GPT
from helpers import assert_close_runs, fit
from language_parts import save_model
from torch import nn

import trainer
from trainer.loading import PaddedRows
from trainer.parallel.strategy import Strategy
from trainer.tasks.attention import attend_within

ROWS = ["data=chat", f"data.path={CHAT}", "data.block_size=48", "log.sample_tokens=0", "train.max_steps=4"]
TUNING = ["model=hf_causal_lm", "optimizer=sgd", "optimizer.lr=0.01"]


def padded(lengths):
    places = torch.arange(max(lengths))
    inputs = torch.randint(1, 99, (len(lengths), len(places)))
    return PaddedRows(inputs, torch.where((places >= 2) & (places < torch.tensor(lengths)[:, None]), inputs, -100))


@pytest.mark.parametrize("rows", [4, 16, 64])
def test_few_shapes_and_under_a_tenth_more_than_the_real_tokens(rows):
    draws, shapes = np.random.default_rng(0), set()
    for _ in range(100):
        lengths = draws.integers(40, 600, rows).tolist()
        joined = (batch := padded(lengths)).joined(1024)
        assert sum(lengths) <= joined.inputs.shape[1] <= 1.07 * sum(lengths)
        assert joined.targets[joined.targets >= 0].tolist() == batch.targets[batch.targets >= 0].tolist()
        assert joined.positions.max() < max(lengths)
        shapes.add((joined.documents.starts.shape, joined.documents.longest))
    assert len(shapes) == 1


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("window", [None, 5])
def test_attention_equals_that_under_a_dense_mask(device, window):
    joined = padded([9, 3, 17]).joined(32)
    rows, places = (joined.positions[0] == 0).cumsum(0), torch.arange(32)
    distances = places[:, None] - places
    visible = (rows[:, None] == rows) & (distances >= 0) & (distances < (window or 99))
    q, k, v = (torch.randn(1, heads, 32, 16).bfloat16().requires_grad_() for heads in (4, 2, 2))
    wide = (t.double().repeat_interleave(4 // t.shape[1], 1) for t in (q, k, v))
    expected = nn.functional.scaled_dot_product_attention(*wide, visible)
    documents = joined.documents._replace(starts=joined.documents.starts.to(device))
    found = attend_within(documents, *(t.to(device) for t in (q, k, v)), window=window).cpu().double()
    results = ([out, *torch.autograd.grad(out.square().sum(), (q, k, v))] for out in (found, expected))
    torch.testing.assert_close(*results, atol=0.1, rtol=0.03)


@pytest.mark.parametrize(
    ("kind", "keys", "overrides"),
    [
        ("llama", {"num_key_value_heads": 1}, ["model.lora_rank=2", "hardware.recompute=true"]),
        ("llama", {"vocab_size": 4096}, []),
        ("gpt2", {}, []),
        ("mixtral", {"sliding_window": 4}, []),
    ],
    ids=["LoRA", "a large vocabulary", "learned positions", "a window and experts"],
)
def test_a_model_of_transformers_gives_the_padded_run(kind, keys, overrides, capsys):
    words = [*ROWS, *TUNING, f"model.name={save_model('base', kind, **keys)}", *overrides]
    fit("padded", *words)
    assert "packed rows" not in capsys.readouterr().out
    fit("packed", *words, "data.pack=true")
    assert "packed rows" in capsys.readouterr().out
    assert_close_runs("padded", "packed")


def test_the_gpt_gives_the_padded_run_and_computes_no_padding():
    words, shapes = [*ROWS, *GPT, "model.lookback=2", "model.token_shift=2", "model.n_kv_head=1"], []
    fit("padded", *words)

    def note(layer, inputs):
        if type(layer) is nn.Embedding and layer.training:
            shapes.append(inputs[0].shape)

    with nn.modules.module.register_module_forward_pre_hook(note):
        fit("packed", *words, "data.pack=true")
    assert_close_runs("padded", "packed")
    assert {shape[0] for shape in shapes} == {1}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell, self.head = nn.Embedding(257, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 257)

    def forward(self, tokens, position_ids=None):
        return self.head(self.cell(self.embedding(tokens))[0])


def own_task(model, batch):
    return model(batch[0]).square().sum(), batch[0].numel(), {}


@pytest.mark.parametrize(
    ("overrides", "objects", "cause"),
    [
        ([], {"model": Recurrent()}, "this Recurrent lets one document see another"),
        (["model=mlp"], {}, "this MLP takes no position_ids"),
        (GPT, {"task": own_task}, "the task does not take packed rows"),
    ],
    ids=["recurrent", "no positions", "another task"],
)
def test_what_cannot_be_packed_stays_padded_or_is_refused(overrides, objects, cause, monkeypatch, capsys):
    words = [*ROWS, *overrides, "hardware.cuda_graph=false", "train.batch_size=8"]
    words += ["train.effective_batch_size=8"]
    with pytest.raises(trainer.UsageError, match=f"data.pack=true cannot be used, since {cause}"):
        fit("refused", *words, "data.pack=true", **objects)
    monkeypatch.setattr(Strategy, "is_on_cuda", property(lambda _: True, lambda *_: None), raising=False)
    assert fit("auto", *words, **objects)["status"] == "finished"
    assert f"padded and not packed, since {cause}" in capsys.readouterr().out


@pytest.mark.parametrize(("overrides", "message"), [(["data.pack=true"], "several lengths"), (["data.pack=y"], "auto")])
def test_a_wrong_setting_is_refused(overrides, message):
    with pytest.raises(trainer.UsageError, match=message):
        fit("run", *overrides)
