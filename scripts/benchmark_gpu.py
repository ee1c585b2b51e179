"""Five jobs on one GPU with default settings, beside a bare loop, Lightning, transformers' Trainer and TRL.

    python scripts/benchmark_gpu.py [JOB ...] [--no-peers]    # needs the peers and lora extras, and no network
    python scripts/benchmark_gpu.py --device cpu              # tries the script itself, at a tiny size

All train in bf16 on made-up data, each in a fresh process. Start-up, compiling and the first updates are not timed.
Ours gets the job's own keys and no other. A long job is planned at its real length, and ended early.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import statistics
import struct
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import _gpu_peers as peers
import numpy as np
import torch
from _bench import fit_quietly, in_turn, report, write_jpegs
from torch.utils.data import TensorDataset

from trainer.models.convnet import ConvNet
from trainer.models.gpt import GPT
from trainer.models.vision import resnet

LORA_RANK = 16


@dataclass
class Job:
    title: str
    unit: str
    figure: Callable[[float], float]  # in that unit, from samples a second
    ours: dict[str, list[str]]
    peers: dict[str, Callable[[], float]]
    clock: peers.Clock


class Finish:
    def after_evaluation(self, run: Any) -> None:
        run.stop()


def ours(clock: peers.Clock, overrides: list[str]) -> float:
    words = [f"hardware.device={clock.device}", f"train.effective_batch_size={clock.batch}", "log.sample_tokens=0"]
    words += [f"eval.every={clock.last}", "eval.max_samples=8", "hooks.finish._target_=benchmark_gpu.Finish"]
    words += [f"log.every={min(10, clock.warmup)}", "eval.at_start=false"]
    lines = [line for line in fit_quietly([*words, *overrides])[1] if line["step"] > clock.warmup]
    return statistics.harmonic_mean(line["samples_per_s"] for line in lines)


def default_gpt(folder: Path, device: str) -> Job:
    clock = peers.Clock(device, *((20, 200, 32, 32) if device == "cuda" else (2, 2, 4, 4)))
    arguments = clock, GPT(256), TensorDataset(*torch.randint(256, (2, 1024, 64)))
    others = {"bare loop, AdamW": partial(peers.bare, *arguments), "Lightning": partial(peers.lightning, *arguments)}
    variants = {name: [f"optimizer={name}"] for name in ("gmuon", "adamw")}
    return Job("The default GPT", "ms an update", lambda speed: 1000 * clock.batch / speed, variants, others, clock)


def convnet(folder: Path, device: str) -> Job:
    """The peers' images are augmented and normalised already."""
    clock = peers.Clock(device, *((20, 200, 128, 128) if device == "cuda" else (2, 2, 8, 8)))
    for split, count in (("train", 4000), ("t10k", 100)):
        for kind, shape, high in (("images-idx3", (count, 28, 28), 256), ("labels-idx1", (count,), 10)):
            header = bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)
            values = np.random.randint(high, size=shape, dtype=np.uint8)
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes(), 1))
    arguments = clock, ConvNet(10, 1, 28), TensorDataset(torch.randn(4000, 1, 28, 28), torch.randint(10, (4000,)))
    others = {"bare loop": partial(peers.bare, *arguments), "Lightning": partial(peers.lightning, *arguments)}
    words = ["data=fashion_mnist", f"data.path={folder}", "model=convnet"]
    return Job("convnet", "ms an update", lambda speed: 1000 * clock.batch / speed, {"": words}, others, clock)


def gpt_2(folder: Path, device: str) -> Job:
    clock = peers.Clock(device, *((10, 20, 64, 16) if device == "cuda" else (2, 2, 4, 2)))
    sizes = (
        {"n_layer": 12, "n_head": 12, "n_embd": 768} if device == "cuda" else {"n_layer": 2, "n_head": 2, "n_embd": 32}
    )
    length, sizes = 1024 if device == "cuda" else 16, sizes | {"vocab_size": 50_304}
    tokens = torch.randint(1, 50_257, (2048, length + 1)) * (torch.rand(2048, length + 1) > 1 / 700)  # 0 ends a text
    for name, rows in (("train", tokens[16:]), ("val", tokens[:16])):
        rows.numpy().astype(np.uint16).tofile(folder / f"{name}.bin")
    words = ["data=tokens", f"data.path={folder}", f"data.block_size={length}", "data.vocab_size=50304"]
    words += ["data.dtype=uint16", f"train.batch_size={clock.micro}", "train.max_tokens=1e10"]
    words += [f"model.{key}={value}" for key, value in sizes.items()]
    variants = {"": words, "masked documents": [*words, "data.mask_documents=true", "data.end_token=0"]}
    bare = partial(peers.bare, clock, GPT(**sizes), TensorDataset(tokens[:, :-1], tokens[:, 1:]))
    others = {"bare loop, compiled": partial(bare, compiled=True), "bare loop": bare}
    others["transformers' Trainer"] = partial(peers.transformers_trainer, clock, sizes, tokens[:, :-1])
    return Job("GPT-2's size", "thousand tokens/s", lambda speed: speed * length / 1000, variants, others, clock)


def resnet_50(folder: Path, device: str) -> Job:
    from torchvision import datasets, transforms

    clock = peers.Clock(device, *((30, 60, 256, 256) if device == "cuda" else (2, 2, 4, 4)))
    side, workers = 224 if device == "cuda" else 72, max(1, len(os.sched_getaffinity(0)) - 2)
    write_jpegs(folder, 16 * clock.batch)
    steps = [transforms.RandomResizedCrop(side, (0.35, 1.0)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.Normalize(0.45, 0.22)]))
    arguments = clock, resnet(50, 10, 3, side), images, workers
    others = {
        f"{loop.__name__}, {workers} workers": partial(loop, *arguments) for loop in (peers.bare, peers.lightning)
    }
    words = ["data=image_folder", f"data.path={folder}", f"data.image_size={side}", "model=resnet50"]
    return Job("ResNet-50 on JPEGs", "images/s", float, {"": [*words, "train.max_steps=100000"]}, others, clock)


def lora(folder: Path, device: str) -> Job:
    """Llama 3.2 1B's shape with random weights. A row has 335 tokens on average, and half of them are its answer."""
    import tokenizers
    import transformers

    clock = peers.Clock(device, *((10, 30, 16, 16) if device == "cuda" else (2, 2, 4, 4)))
    width, layers, vocabulary = (2048, 16, 128_256) if device == "cuda" else (64, 2, 4096)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(vocabulary)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder / "base")
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 256)}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
        **heads,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base")
    draws = np.random.default_rng(0)

    def text() -> str:
        return "".join(f" w{i}" for i in draws.integers(10**3, vocabulary, min(500, 1 + int(draws.gamma(3, 56)))))

    rows = [{"prompt": text(), "completion": text()} for _ in range(clock.last * clock.batch)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = ["model=hf_causal_lm", f"model.name={folder}/base", f"model.lora_rank={LORA_RANK}", "data=chat"]
    keys += [f"data.path={folder}/rows.jsonl", f"optimizer.lr={peers.RATE}", "train.max_steps=10000"]
    trl = partial(peers.trl, clock, str(folder / "base"), rows, LORA_RANK)
    others = {"TRL": trl, "TRL without checkpointing": partial(trl, gradient_checkpointing=False)}
    return Job("LoRA on a 1B Llama", "rows/s", float, {"": keys}, others, clock)


JOBS = {"gpt": default_gpt, "convnet": convnet, "gpt2": gpt_2, "resnet50": resnet_50, "lora": lora}


def measure(job: Job, speed: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return job.figure(pool.submit(speed).result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; the default is all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")
    for name in options.jobs or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TRAINER_CACHE"] = f"{folder}/cache"
            (inputs := Path(folder, "inputs")).mkdir()
            job = JOBS[name](inputs, options.device)
            speeds = {f"ours {key}".strip(): partial(ours, job.clock, words) for key, words in job.ours.items()}
            speeds |= {} if options.no_peers else job.peers
            results = in_turn({key: partial(measure, job, speed) for key, speed in speeds.items()}, options.rounds)
        report(job.title, job.unit, results, next(iter(results if options.no_peers else job.peers)))


if __name__ == "__main__":
    main()
