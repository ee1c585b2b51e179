"""The promise: every feature gives one process's run under every split. A new feature is one more row."""

import signal

import pytest
import torch
from helpers import GAN, POINTS, TESTS, assert_same_run, checkpoint, command, fit, hook, lines, outputs, summary

import trainer

# An epoch is 8 + 8 + 1 samples, so its last batch leaves two of three ranks empty.
COMMON = ["train.drop_last=false", "train.max_steps=10", "log.every=3", "train.ema_decay=0.7"]
CHAT = TESTS / "fixtures" / "chat.jsonl"  # 17 rows to train on, and 2 held out
GPT = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", "log.sample_tokens=4"]
FEATURES = {
    "muon and a task's own weights": ["optimizer=gmuon", "task=tempered", "data.train.noisy=true", "data.train.seed=2"],
    "context noise and hooks": [*POINTS, "task=denoising", hook("sampler", "Sampler"), "eval.metric=val/spread"],
    "phases": [
        *GAN,
        "optimizer=gmuon",
        "scheduler@phases.critic.scheduler=linear",
        "phases.critic.start_step=2",
        "phases.critic.every=2",
    ],
    "whole-set metrics, further sets and patience": [
        *POINTS,
        "model.outputs=3",
        "task=ranking",
        "eval.metrics.auroc={_target_:torchmetrics.AUROC,task:multiclass,num_classes:3,average:none}",
        "data.val_sets.tiny={_target_:toys.Points,size:7,seed:5}",
        "data.test={_target_:toys.Points,size:19,seed:6}",
        "eval.predictions=true",
        "eval.every=2",
        "eval.mode=max",
        "eval.patience=3",
    ],
    "averaging optimizers in two phases": [
        *GAN,
        "optimizer=schedule_free",
        "optimizer.eps=1e-3",
        "optimizer@phases.critic.optimizer=schedule_free",
        "data.test={_target_:toys.Points,size:19,seed:6}",
    ],
    "segmentation": ["data=masks", "model=pixelwise", "task=segmentation", "eval.predictions=true"],
    "multi-label": ["data=labels", "model=small", "task=multi_label", "optimizer=sgd"],
    "a stream with context noise": [
        *POINTS,
        "task=denoising",
        "data.train._target_=research.PointStream",
        "data.val._target_=research.PointStream",
    ],
    "chat": [*GPT, "data=chat", f"data.path={CHAT}", "data.block_size=48"],
    "a mixture of chat and text": [
        *GPT,
        "data=mixture",
        f"data.sources.chat={{weight:2,dataset:{{_target_:trainer.data.text.chat.chat,path:{CHAT},block_size:48}}}}",
        f"data.sources.text={{weight:1,dataset:{{_target_:trainer.data.text.text,path:{CHAT},text_field:prompt,"
        "block_size:8}}",
    ],
    "mixup and cutmix": [
        *POINTS,
        "task=classification",
        "data.train._target_=data_parts.Pictures",
        "data.val._target_=data_parts.Pictures",
        "model._target_=data_parts.picture_net",
        "data.mix_images={mixup_alpha:0.8,cutmix_alpha:1.0}",
    ],
}
THREE = ["hardware=ddp_cpu", "hardware.processes=3"]
HYBRID = ["hardware=fsdp_cpu", "hardware.processes=4", "hardware.shard_size=2"]
STOP = hook("stop", "At", step=4, action="SIGTERM")
# name: (the overrides of the first command, and of the resume if it is stopped)
SPLITS = {
    "accumulated": (["train.effective_batch_size=8", "train.batch_size=3"], None),
    "three ranks": (THREE, None),
    "FSDP": (["hardware=fsdp_cpu", "hardware.processes=3"], None),
    "HSDP and resumed on one process": ([STOP, *HYBRID], ["hardware=cpu"]),
    "stopped and resumed": ([STOP], []),
    "resumed on other ranks": ([STOP], ["hardware=ddp_cpu"]),
}


def run(folder, feature, first, then):
    size = [] if "model=gpt" in FEATURES[feature] else ["data.train.size=17"]
    overrides = [*FEATURES[feature], *size, *COMMON, *first]
    if then is None:
        fit(folder, *overrides)
    else:
        assert command(f"hydra.run.dir={folder}", *overrides) == 128 + signal.SIGTERM
        assert summary(folder)["step"] in (4, 5)
        trainer.fit([f"resume={folder}", *then])
    assert summary(folder)["status"] == "finished"


@pytest.mark.parametrize("feature", FEATURES)
def test_every_split_gives_the_run_of_one_process(feature):
    run("one", feature, [], None)
    expected = checkpoint("one")
    for split, (first, then) in SPLITS.items():
        run(split, feature, first, then)
        message = {"msg": lambda text, split=split: f"{split}: {text}"}
        for part in ("step", "model", "task", "ema", "task_ema"):
            torch.testing.assert_close(checkpoint(split)[part], expected[part], rtol=0, atol=1e-5, **message)
        torch.testing.assert_close(lines(split), lines("one"), rtol=1e-5, atol=1e-5, **message)
        torch.testing.assert_close(outputs(split)[0], outputs("one")[0], rtol=0, atol=1e-5, **message)
        assert outputs(split)[1].keys() == outputs("one")[1].keys()
    assert_same_run("one", "stopped and resumed")


def test_three_ranks_resume_bit_for_bit_and_on_one_process():
    stop = hook("stop", "At", step=4, action="SIGTERM", rank=0)
    run("unbroken", "phases", THREE, None)
    run("broken", "phases", [*THREE, stop], [])
    assert_same_run("unbroken", "broken")
    trainer.fit(["resume=broken/checkpoints/step_00000004.pt", "hardware=cpu", "~hooks.stop", "hydra.run.dir=one"])
    torch.testing.assert_close(lines("one")[-3:], lines("unbroken")[-3:], rtol=1e-5, atol=1e-5)
