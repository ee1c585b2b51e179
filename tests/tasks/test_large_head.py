"""The loss in chunks, against torch's cross-entropy of the model's own whole logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close_runs, fit
from torch import nn

from trainer.models.gpt import GPT
from trainer.tasks import LanguageModel, chunked_loss, large_head
from trainer.tasks.batches import predict

VOCABULARY = 4096
SMALL_GPT = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", f"model.vocab_size={VOCABULARY}"]


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """Chunks of 8 rows. The list gets the number of tokens that each call of the head took."""
    calls, in_chunks = [], chunked_loss._in_chunks
    monkeypatch.setattr(chunked_loss, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunked_loss, "_in_chunks", lambda x, *rest: calls.append(len(x)) or in_chunks(x, *rest))
    torch.manual_seed(0)
    return calls


def gpt(**keys):
    return GPT(VOCABULARY, n_layer=1, n_head=2, n_embd=8, **keys)


def hugging_face(kind, **keys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 4, "vocab_size": VOCABULARY, "initializer_range": 1.0}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **keys))


def tokens():
    inputs, targets = torch.randint(VOCABULARY, (2, 3, 11))
    targets[0, :4] = targets[2, 9:] = -100
    return inputs, targets


def examined(model, batch, **keys):
    task = LanguageModel(**keys)
    task.check_model(model.eval(), batch, VOCABULARY)
    model.train()
    return task


def whole_loss(model, batch, smoothing=0.0):
    logits = predict(model, batch).flatten(0, 1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, batch[1].flatten(), reduction="sum", label_smoothing=smoothing)


def gradients(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)])


MODELS = {
    "gpt": gpt,
    "tied": lambda: gpt(tie_embeddings=True),
    "soft cap": lambda: hugging_face("gemma2", final_logit_softcapping=2.0),
    "a cap that small logits do not show": lambda: hugging_face("gemma2", final_logit_softcapping=3000.0),
    "multiplied": lambda: hugging_face("cohere", logit_scale=0.3),
    "divided": lambda: hugging_face("granite", logits_scaling=6.0),
    "bias": lambda: hugging_face("phi"),
}


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_gradient_are_those_of_the_whole_logits(name, smoothing, chunks):
    model, batch = MODELS[name]().double(), tokens()
    task = examined(model, batch, label_smoothing=smoothing)
    (loss, count, _), expected = task(model, batch), whole_loss(model, batch, smoothing)
    assert chunks == [27] and count == 27  # of 33
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    for _ in range(2):  # a kept graph serves again
        torch.testing.assert_close(gradients(0.3 * loss, model), gradients(0.3 * expected, model), rtol=1e-6, atol=1e-6)

    batch[1][1] = predict(model.eval(), batch)[1].argmax(1)
    loss, _, metrics = task(model, batch)
    torch.testing.assert_close(loss, whole_loss(model, batch), rtol=1e-12, atol=0)
    assert metrics["accuracy"] == 11


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 512.0)])
def test_autocast_is_as_close_to_float64_as_with_whole_logits(dtype, scale):
    model, batch = gpt(), tokens()
    task, exact = examined(model, batch), copy.deepcopy(model).double()
    with torch.autocast("cpu", dtype):
        losses = task(model, batch)[0], whole_loss(model, batch)
    expected = gradients(whole_loss(exact, batch), exact)
    ours, torchs = ((gradients(scale * loss, model) / scale - expected).norm() for loss in losses)
    assert 0 < ours < 1.2 * torchs
    torch.testing.assert_close(*losses)


def test_a_batch_without_targets_has_no_loss_and_no_gradient():
    model, batch = gpt(), tokens()
    loss, count, _ = examined(model, batch)(model, (batch[0], torch.full_like(batch[1], -100)))
    assert loss == count == gradients(loss, model).norm() == 0


def test_a_dict_batch_with_a_mask_gives_the_loss_of_transformers(chunks):
    model, (inputs, _) = hugging_face("llama"), tokens()
    mask = torch.ones_like(inputs).index_fill(1, torch.tensor([2]), 0)
    batch = {"input_ids": inputs, "attention_mask": mask, "labels": inputs.masked_fill(mask == 0, -100)}
    loss, count, _ = examined(model, batch, shift_labels=True)(model, batch)
    torch.testing.assert_close(loss / count, model(**batch).loss)
    assert chunks


class Warmer(GPT):
    def forward(self, input_ids):
        return super().forward(input_ids) * (0.5 if self.training else 1)


def clipped():
    """As a model of transformers would be that does something new to its logits."""
    model = hugging_face("llama")

    def forward(self, input_ids):
        return self.lm_head(self.model(input_ids)[0]).clamp(min=-3)

    forward.__module__ = type(model).__module__
    model.__class__ = type("Clipped", (type(model),), {"forward": forward})
    return model


def with_two_layers_in_its_head():
    model = gpt()
    model.head = nn.Sequential(nn.Linear(8, 8), model.head)
    return model


@pytest.mark.parametrize("build", [lambda: Warmer(VOCABULARY, 1, 2, 8), clipped, with_two_layers_in_its_head])
def test_a_model_that_does_something_else_keeps_its_whole_logits(build, chunks):
    model, batch = build(), tokens()
    assert examined(model, batch)(model, batch)[0] == whole_loss(model, batch) and not chunks


def test_so_does_one_whose_head_gets_a_hook_later(chunks):
    model, batch = gpt(), tokens()
    task = examined(model, batch)
    model.head.register_forward_hook(lambda _, inputs, logits: 2 * logits)
    assert task(model, batch)[0] == whole_loss(model, batch) and not chunks


@pytest.mark.slow
def test_a_run_is_the_same_in_chunks_and_on_ranks(chunks, monkeypatch):
    fit("chunks", *SMALL_GPT, "train.batch_size=3", "train.effective_batch_size=8")
    fit("ranks", *SMALL_GPT, "hardware=ddp_cpu")
    chunks.clear()
    fit("given", "train.max_steps=1", model=gpt())
    assert len(chunks) > 1

    chunks.clear()
    monkeypatch.setattr(large_head, "_LARGE_VOCABULARY", VOCABULARY + 1)
    fit("whole", *SMALL_GPT)
    assert not chunks
    for run in ("chunks", "ranks"):
        assert_close_runs(run, "whole")
