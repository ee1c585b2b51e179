"""The examples of reinforcement learning, detection and speech, against plain loops and against TRL."""

import copy
import importlib
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, checkpoint, lines
from language_parts import save_model, save_tokenizer
from test_examples import garments  # noqa: F401

import trainer
from trainer.engine.context import Context
from trainer.parallel.device import Device

QUIET = ["hardware.precision=fp32", "wandb.mode=disabled"]
PLAIN = ["optimizer=sgd", "optimizer.lr=0.01", "optimizer.momentum=0", "optimizer.weight_decay=0", "scheduler=noop"]
PLAIN += ["train.clip_grad_norm=null", "train.max_steps=3", "train.effective_batch_size=4", "data.train.size=4"]
HARDWARE = ["cpu", "ddp_cpu"]


@pytest.fixture
def example(monkeypatch):
    """Goes into an example's folder, and returns its module."""

    def enter(folder, module):
        shutil.copytree(ROOT / "examples" / folder, ".", dirs_exist_ok=True)
        monkeypatch.setattr(sys, "path", [str(ROOT / "examples" / folder), *sys.path])
        return importlib.import_module(module)

    return enter


def run(folder, experiment, *overrides):
    return trainer.fit(
        ["--config-dir", "conf", f"experiment={experiment}", *QUIET, f"hydra.run.dir={folder}", *overrides]
    )


def descend(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model.eval()


def test_ppo_learns_and_is_the_same_run_on_two_ranks(example):
    pytest.importorskip("gymnasium"), example("ppo", "ppo")
    short = ["train.max_steps=12", "train.rollout.updates=6", "optimizer.eps=1e-3", "data.val.count=9", "log.every=6"]
    for hardware in HARDWARE:
        run(hardware, "cartpole", *short, f"hardware={hardware}")
    torch.testing.assert_close(checkpoint("ddp_cpu")["model"], checkpoint("cpu")["model"], rtol=0, atol=1e-5)
    torch.testing.assert_close(lines("ddp_cpu"), lines("cpu"), rtol=1e-4, atol=1e-4)
    assert run("longer", "cartpole", "train.max_steps=500", "scheduler=constant")["best"]["val/return"] > 150


@pytest.mark.slow
def test_grpo_has_trls_advantages_loss_and_gradient_on_the_same_completions(example, monkeypatch):
    trl, datasets, transformers = map(pytest.importorskip, ("trl", "datasets", "transformers"))
    grpo, base = example("grpo", "grpo"), save_model("base", eos_token_id=0)
    (tokenizer := save_tokenizer("base")).pad_token = "<|end|>"
    tokenizer.save_pretrained("base")
    monkeypatch.setattr(grpo, "reward", lambda completion, answer: float(len(completion)))
    model, rows = transformers.AutoModelForCausalLM.from_pretrained(base), grpo.sums(20, 0, 3)
    task, context = (
        grpo.Grpo(str(base), 4, 5, 0.2),
        Context(0, 1, True, "rollout", 0, np.arange(3), Device(torch.device("cpu"), "fp32", 1)),
    )
    task.ends = list(range(0, 280, 4))  # so that the completions differ in length
    with torch.no_grad():
        samples, _ = task.rollout(model, torch.utils.data.default_collate(rows), context)
    prompts = [sample["tokens"][: -int(sample["is_new"].sum())].tolist() for sample in samples]
    completions = [sample["tokens"][len(prompt) :].tolist() for sample, prompt in zip(samples, prompts, strict=True)]
    assert len(set(map(len, completions))) > 1

    settings = {"num_generations": 4, "per_device_train_batch_size": 12, "num_iterations": 2, "use_cpu": True}
    peer = trl.GRPOTrainer(
        copy.deepcopy(model),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig("trl", **settings, bf16=False, report_to=[], gradient_checkpointing=False),
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=lambda *_: {"prompt_ids": prompts, "completion_ids": completions, "logprobs": None},
    )
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    inputs = peer._generate_and_score_completions([row for row in rows for _ in range(4)])
    torch.testing.assert_close(torch.cat([sample["advantage"] for sample in samples]), inputs["advantages"])

    for each in (model, peer.model):  # as after an update, so that some ratios are clipped
        each.model.norm.weight.data *= 1.3
    total, count, metrics = task(model, task.collate(samples))
    ours, theirs = total / count, peer._compute_loss(peer.model, inputs)
    assert metrics["clipped"] > 0 and ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    gradients = (
        torch.autograd.grad(ours, [*model.parameters()]),
        torch.autograd.grad(theirs, [*peer.model.parameters()]),
    )
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)
    assert run("run", "sums", f"model.name={base}", "train.max_steps=2", "hardware=cpu")["val/reward"] > 0


@pytest.mark.parametrize("hardware", HARDWARE)
def test_detection_is_a_plain_loop(example, garments, hardware):  # noqa: F811
    pytest.importorskip("pycocotools")
    from torchmetrics.detection import MeanAveragePrecision

    detect, keys = example("detection", "detect"), [f"data.path={garments}", "data.val.size=9"]
    torch.manual_seed(0)
    model = detect.retinanet(32)
    model.score_thresh = 0.0  # so that it finds something
    result = trainer.fit(
        [
            "--config-dir",
            "conf",
            "experiment=garments",
            *QUIET,
            *PLAIN,
            *keys,
            f"hardware={hardware}",
            "hydra.run.dir=run",
        ],
        model=copy.deepcopy(model),
    )
    train, val = (
        detect.collate([detect.Scenes(garments, split, size)[i] for i in range(size)])
        for split, size in (("train", 4), ("val", 9))
    )
    descend(model, lambda: sum(model(*train).values()))
    torch.testing.assert_close(checkpoint("run")["model"], model.state_dict(), rtol=0, atol=1e-5)
    expected = MeanAveragePrecision()(model(val[0]), val[1])
    assert 0 < expected["map"] == pytest.approx(result["val/boxes/map"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_speech_is_a_plain_loop(example):
    from torchmetrics.functional.text import word_error_rate

    pytest.importorskip("transformers")
    speech, name = example("speech", "speech"), "openai/whisper-tiny"
    try:
        model, collate = speech.whisper(name), speech.Collate(name)
    except OSError:
        pytest.skip(f"cannot download {name}")
    train, val = (
        collate([speech.CallSigns(first, size)[i] for i in range(size)]) for first, size in ((1000, 4), (0, 3))
    )
    heard = model.get_encoder()(train["features"])
    descend(model.train(), lambda: model(encoder_outputs=heard, labels=train["labels"]).loss)
    tokens = model.generate(val["features"], language="en", task="transcribe", max_length=24)
    expected = word_error_rate(collate.processor.batch_decode(tokens, skip_special_tokens=True), val["texts"])
    for hardware in HARDWARE:
        keys = [*PLAIN, "data.val.size=3", "eval.at_start=false", "eval.batch_size=2", f"hardware={hardware}"]
        assert run(hardware, "call_signs", *keys)["val/wer"] == pytest.approx(expected.item())
        torch.testing.assert_close(checkpoint(hardware)["model"], model.state_dict(), rtol=0, atol=1e-5)
